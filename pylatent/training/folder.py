"""The folder of a training run. Its state is written first, and the other files follow from it."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import torch

from ..errors import PylatentError, cause
from ..io.atomic import PARTIAL_FILES, open_atomic, write_atomic
from ..models import Snapshots, load_model, save_model
from ..models.checkpoints.read import MODEL_FILE, regular_file
from ..models.checkpoints.specs import SPECS_FILE, record_copies, remove_model_specs
from .steps import Trainer

STATE = "training.pt"
LOSSES = "losses.csv"
_RUN_FILES = re.compile(r"model(-[0-9]+)?\.pt|specs\.json|losses\.csv")
_REMEDY = "Give `out` another folder, or replace it with `overwrite=True`."


class RunFolder:
    """A run's files. `identity` is all that must be the same for another run to continue it."""

    def __init__(self, path: Path, trainer: Trainer, identity: dict[str, Any]) -> None:
        self.path, self.trainer, self.identity = path, trainer, identity
        self.losses: list[dict[str, float]] = []  # of each finished epoch
        self._hashes: list[str] = []  # of the weights after each

    def resume(self) -> None:
        """Load the last finished epoch, if there is one. Raise if the folder holds other work."""
        file = regular_file(self.path / STATE)
        if not file.exists():
            if found := self._model_files():
                raise PylatentError(
                    f"{self.path}: already holds {found[0].name}, with no {STATE} to resume from. "
                    f"{_REMEDY}"
                )
            return
        try:
            state = torch.load(file, "cpu", weights_only=True)
            saved = state["identity"]
            changes = [
                "other images" if name == "images" else f"{name} {saved[name]}, not {value}"
                for name, value in self.identity.items()
                if saved[name] != value
            ]
            if not changes:
                self.trainer.load_state_dict(state["weights"])
                self.trainer.optimizer.load_state_dict(state["optimizer"])
                self.losses, self._hashes = state["losses"], state["hashes"]
        except Exception as error:  # A damaged pickle can raise anything.
            raise PylatentError(f"{file}: cannot be resumed ({cause(error)}). {_REMEDY}") from error
        if changes == ["other images"]:
            raise PylatentError(
                f"{self.path}: was trained with other images, or another `background` (release "
                f"0.1.0 used none). {_REMEDY}"
            )
        if changes:
            raise PylatentError(f"{self.path}: was trained with {changes[0]}. {_REMEDY}")
        model = self.path / MODEL_FILE
        if model.exists() and load_model(model).weights_hash() not in self._hashes:
            raise PylatentError(f"{model}: is not from the run in {STATE}. {_REMEDY}")

    def add_epoch(self, losses: dict[str, float]) -> None:
        """Save the trainer's state. The first epoch also removes the folder's earlier model."""
        self.losses.append(losses)
        self._hashes.append(self.trainer.average.weights_hash())
        state = {
            "identity": self.identity,
            "weights": self.trainer.state_dict(),
            "optimizer": self.trainer.optimizer.state_dict(),
            "losses": self.losses,
            "hashes": self._hashes,
        }
        data = io.BytesIO()  # torch would turn a full disk's OSError into one of its own
        torch.save(state, data)
        with open_atomic(self.path / STATE) as opened:
            opened.write(data.getbuffer())
            if len(self.losses) == 1:  # only now, so that a run that fails sooner replaces nothing
                record_copies(self.path, self.trainer.average)
                for file in set(self._model_files()) - {self.path / SPECS_FILE}:
                    file.unlink()
                remove_model_specs(self.path)

    def write_model(self, source_name: str, snapshot_every: int) -> None:
        """Write the model, its snapshot if one is due, and the table of losses."""
        epochs, model = len(self.losses), self.trainer.average
        specs = {"dataset": source_name, "epochs": epochs, **self.trainer.settings._asdict()}
        save_model(model, self.path, specs)
        if snapshot_every and epochs % snapshot_every == 0:
            Snapshots(self.path, model).save(epochs)
        rows = [["epoch", *self.losses[0]]]
        for epoch, losses in enumerate(self.losses, 1):
            rows.append([str(epoch), *(f"{value:.4f}" for value in losses.values())])
        write_atomic(self.path / LOSSES, "".join(",".join(row) + "\n" for row in rows).encode())

    def _model_files(self) -> list[Path]:
        return sorted(file for file in self.path.iterdir() if _RUN_FILES.fullmatch(file.name))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create the folder, keep other runs out of it, and remove what a killed one left."""
    if folder.exists() and not folder.is_dir():
        raise PylatentError(f"{folder}: is a file. Give `out` a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise PylatentError(
            f"{folder}: another process is writing to it. Wait for that one, or stop it."
        ) from None
    with held:
        for file in folder.glob(PARTIAL_FILES):
            file.unlink()
        yield
