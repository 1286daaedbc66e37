"""Model folders as disvae has them: model.pt, specs.json, and snapshots named model-<n>.pt."""

import io
import json
import operator
import re
from collections.abc import Mapping
from pathlib import Path
from time import monotonic
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt
import torch
from torch.utils._pytree import tree_map_only

from ..common.messages import log
from ..common.tensors import CPU
from ..common.threads import serial_if_forked
from ..errors import PylatentError, cause
from ..io.atomic import open_atomic, write_atomic
from ..io.files import local_path
from .base import Device, Latents, Model
from .checkpoints.detect import build_network
from .checkpoints.read import MODEL_FILE, regular_file
from .checkpoints.specs import SPECS_FILE, Folder, specs_with, write_json
from .inference.copies import cpu_copy
from .inference.encodable import agree_on_noise
from .inference.identity import is_stock
from .loading import load_model
from .zoo import ARCHITECTURES


def save_model(model: Model, folder: Folder, metadata: Mapping[str, Any] | None = None) -> Path:
    """Write model.pt and specs.json, each atomically. Other keys of specs.json are kept."""
    if not isinstance(model, tuple(ARCHITECTURES)):
        known = ", ".join(kind.architecture for kind in ARCHITECTURES)
        raise PylatentError(
            f"save_model: load_model could not rebuild a {type(model).__name__} from a folder; "
            f"it can {known}. Use its own library's format, or Snapshots."
        )
    if model.outputs.recipe():
        raise PylatentError(
            "save_model: a folder keeps neither `fields` nor `normalize`. Save the model without "
            "them, and give them to load_model."
        )
    folder = local_path(folder)
    specs = specs_with(model, folder / MODEL_FILE, metadata or {})
    if not is_stock(model) and _loads_differently(model, folder / MODEL_FILE):
        raise PylatentError(
            f"{folder}: would load with other latents than this model gives, since a folder keeps "
            "no hook, subclass or replaced layer. Save it with torch.save(model.state_dict(), "
            "file), and load that into your own module."
        )
    folder.mkdir(parents=True, exist_ok=True)
    # Written first and renamed last, so that a full disk never leaves weights with an old rule.
    with open_atomic(folder / SPECS_FILE) as opened:
        opened.write(specs)
        opened.flush()
        _save_state(model, folder / MODEL_FILE)
    return folder


def _loads_differently(model: Model, file: Path) -> bool:
    """Tell whether a hook, subclass or replaced layer is seen to change the model's latents."""
    kind = next(kind for kind in type(model).__mro__ if kind in ARCHITECTURES)
    try:
        with torch.random.fork_rng(devices=[]), serial_if_forked():
            changed = cpu_copy(model)
            rebuilt = build_network(kind, file, changed.state_dict(), CPU).eval()
            vars(rebuilt).update(model.options())

            def shared_fields(x: torch.Tensor) -> Latents:  # a subclass may return more
                return {name: changed(x)[name] for name in rebuilt(x)}

            return not agree_on_noise(shared_fields, rebuilt, model.input, CPU, tolerance=1e-4)
    except Exception as error:  # a subclass's forward may take and return anything
        log.info("save_model: could not compare the saved latents with the model's: %r", error)
        return False


def _save_state(owner: Any, file: Path) -> None:
    """Write a state dict. A module's weights go to the CPU, so that any machine reads them."""
    state = owner.state_dict()
    if isinstance(owner, torch.nn.Module):
        for key, value in state.items():
            state[key] = value.cpu().contiguous() if torch.is_tensor(value) else value
    else:  # a schedule that uses np.cos leaves NumPy scalars, which torch.load refuses
        state = tree_map_only(np.generic, np.generic.item, state)
    data = io.BytesIO()
    torch.save(state, data)
    write_atomic(file, data.getvalue())


def _numbered_files(folder: Path, name: str) -> dict[int, Path]:
    """Return the files named exactly <name>-<n>.pt, in numeric order."""
    pattern = re.compile(rf"{re.escape(name)}-([0-9]+)\.pt")
    matches = ((pattern.fullmatch(file.name), file) for file in folder.glob("*.pt"))
    return dict(sorted((int(match[1]), file) for match, file in matches if match))


class _Stateful(Protocol):
    """A module, an optimiser or a scheduler."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class Snapshots:
    """Saves <name>-<step>.pt for each module during training. A lone module is named `model`."""

    def __init__(
        self,
        folder: Folder,
        modules: _Stateful | Mapping[str, _Stateful],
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
        """Save if it is due, which is always if no interval was given. Return whether it was."""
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
        """Save every module now."""
        if (step := operator.index(step)) < 0:
            raise ValueError(f"Snapshots: step must be 0 or more, got {step}")
        self.folder.mkdir(parents=True, exist_ok=True)
        for name, module in self.modules.items():
            file = self.folder / f"{name}-{step}.pt"
            # The model may be inside a wrapper, such as DistributedDataParallel or AveragedModel.
            layers = module.modules() if isinstance(module, torch.nn.Module) else ()
            models: Any = [layer for layer in layers if isinstance(layer, tuple(ARCHITECTURES))]
            if len(models) == 1:
                write_atomic(self.folder / SPECS_FILE, specs_with(models[0], file, {}))
            _save_state(module, file)
        self._last_saved = monotonic()

    def restore(self, step: int | None = None) -> int | None:
        """Load that step, or else the last that every module was saved at, if any. Return it."""
        files = {name: _numbered_files(self.folder, name) for name in self.modules}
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


def load_checkpoints(
    folder: Folder, device: Device = "cpu", name: str = "model"
) -> list[tuple[int, Model]]:
    """Load the folder's snapshots as (epoch or step, model), oldest first."""
    folder = local_path(folder)
    if not folder.is_dir():
        raise PylatentError(f"{folder}: no such folder. Name the model's folder.")
    return [(n, load_model(file, device)) for n, file in _numbered_files(folder, name).items()]


def save_arrays(arrays: Mapping[str, npt.ArrayLike], file: Folder) -> None:
    """Write arrays as one JSON object of nested lists, which is how disvae keeps them."""
    write_json(dict(arrays), local_path(file))


def load_arrays(file: Folder) -> dict[str, npt.NDArray[Any]]:
    """Read what `save_arrays` wrote. Values come back exactly, in their widest NumPy type."""
    file = regular_file(local_path(file))
    try:
        return {name: _as_array(lists) for name, lists in json.loads(file.read_bytes()).items()}
    except (OSError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise PylatentError(
            f"{file}: cannot be read as a JSON object of arrays ({cause(error)}). "
            "Name a file from save_arrays."
        ) from error


def _as_array(lists: Any) -> npt.NDArray[Any]:
    array = np.array(lists)
    # NumPy rounds a mix of small integers and those past int64 to floats.
    is_rounded = array.dtype == float and all(type(x) is int for x in np.array(lists, object).flat)
    return np.array(lists, np.uint64) if is_rounded and array.size else array
