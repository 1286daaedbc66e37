"""Saving weights during training, every so many steps or seconds."""

import operator
import re
from collections.abc import Mapping
from time import monotonic
from typing import Any, Protocol

import torch

from ...errors import PylatentError, cause
from ...io.atomic import publish
from ...io.files import local_path
from ..names import regular_file
from .detect import ARCHITECTURES
from .folders import numbered_files, save_state
from .specs import SPECS_FILE, Folder, specs_with


class Stateful(Protocol):
    """A module, an optimiser or a scheduler."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class Snapshots:
    """Writes <name>-<step>.pt for each module. One that is given without a name is `model`."""

    def __init__(
        self,
        folder: Folder,
        modules: Stateful | Mapping[str, Stateful],
        *,
        every_steps: int | None = None,
        every_seconds: float | None = None,
    ) -> None:
        self.folder = local_path(folder)
        self.modules = dict(modules) if isinstance(modules, Mapping) else {"model": modules}
        self.every_steps, self.every_seconds = every_steps, every_seconds
        self._last_saved = monotonic()
        if not self.modules or not all(re.fullmatch(r"\w[\w. -]*", name) for name in self.modules):
            raise ValueError(f"Snapshots: names must suit a file, got {list(self.modules)}")
        if not all(every is None or every > 0 for every in (every_steps, every_seconds)):
            raise ValueError("Snapshots: every_steps and every_seconds must be above 0")

    def step(self, step: int) -> bool:
        """Save if it is due, which is always if no interval was given. Returns whether it was."""
        due = []
        if self.every_steps is not None:
            due.append(step % self.every_steps == 0)
        if self.every_seconds is not None:
            due.append(monotonic() - self._last_saved >= self.every_seconds)
        if due and not any(due):
            return False
        self.save(step)
        return True

    def save(self, step: int) -> None:
        if (step := operator.index(step)) < 0:
            raise ValueError(f"Snapshots: step must be 0 or more, got {step}")
        self.folder.mkdir(parents=True, exist_ok=True)
        for name, module in self.modules.items():
            file = self.folder / f"{name}-{step}.pt"
            # The model may be inside a wrapper, such as DistributedDataParallel or AveragedModel.
            layers = module.modules() if isinstance(module, torch.nn.Module) else ()
            models = [layer for layer in layers if isinstance(layer, ARCHITECTURES)]
            if len(models) == 1:
                publish(self.folder / SPECS_FILE, specs_with(models[0], file, {}))
            save_state(module, file)
        self._last_saved = monotonic()

    def restore(self, step: int | None = None) -> int | None:
        """Load that step, or else the last that every module was saved at, if any. Returns it."""
        files = {name: numbered_files(self.folder, name) for name in self.modules}
        steps = set.intersection(*map(set, files.values()))
        if step is None and (step := max(steps, default=None)) is None:
            # A kill during the first save leaves at most one file of each name.
            if any(len(saved) > 1 for saved in files.values()):
                raise PylatentError(
                    f"{self.folder}: holds snapshots, but no step that has all of "
                    f"{', '.join(files)}. Give the names that they were saved under, or start "
                    "afresh in another folder."
                )
            return None
        if step not in steps:
            raise PylatentError(
                f"{self.folder}: has no whole snapshot of step {step}. Name another."
            )
        for name, module in self.modules.items():
            file = regular_file(files[name][step])
            try:
                module.load_state_dict(torch.load(file, "cpu", weights_only=True))
            except Exception as error:  # A damaged pickle can raise anything.
                raise PylatentError(
                    f"{file}: cannot be restored ({cause(error)}). "
                    "Name another step, or the modules that it was saved from."
                ) from error
        return step
