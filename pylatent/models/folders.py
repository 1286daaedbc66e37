"""Model folders as disvae has them: model.pt, specs.json, and snapshots named model-<n>.pt."""

import io
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from ..atomic import publish
from ..errors import PylatentError, cause
from ..paths import local_path
from .base import Model
from .loading import Device, load_model
from .matching import ARCHITECTURES
from .specs import (
    MODEL_FILE,
    SPECS_FILE,
    Folder,
    json_bytes,
    load_metadata,
    save_metadata,
    specs_of,
)


def save_model(model: Model, folder: Folder, metadata: Mapping[str, Any] | None = None) -> Path:
    """Write model.pt and specs.json, each atomically. Other keys of specs.json are kept."""
    if not isinstance(model, ARCHITECTURES):
        known = ", ".join(kind.architecture for kind in ARCHITECTURES)
        raise PylatentError(
            f"save_model: load_model could not rebuild a {type(model).__name__} from a folder; "
            f"it can {known}. Use its own library's format, or Snapshots."
        )
    folder = local_path(folder)
    specs = dict(metadata or {}) | specs_of(model)
    json_bytes(load_metadata(folder) | specs, folder / SPECS_FILE)  # before anything is replaced
    save_state(model, folder / MODEL_FILE)
    save_metadata(specs, folder)
    return folder


def save_state(owner: Any, file: Path) -> None:
    """A module's weights go to the CPU, so that any machine reads them."""
    state = owner.state_dict()
    if isinstance(owner, torch.nn.Module):
        for key, value in state.items():
            state[key] = value.cpu().contiguous() if torch.is_tensor(value) else value
    else:
        state = _without_numpy_scalars(state)
    data = io.BytesIO()
    torch.save(state, data)
    file.parent.mkdir(parents=True, exist_ok=True)
    publish(file, data.getvalue())


def _without_numpy_scalars(value: Any) -> Any:
    """A schedule that uses np.cos leaves them in the optimiser, and torch.load refuses them."""
    if type(value) is dict:
        return {key: _without_numpy_scalars(member) for key, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy_scalars, value))
    return value.item() if isinstance(value, np.generic) else value


def numbered_files(folder: Path, name: str) -> dict[int, Path]:
    """Exactly <name>-<n>.pt, in numeric order."""
    pattern = re.compile(rf"{re.escape(name)}-([0-9]+)\.pt")
    matches = ((pattern.fullmatch(file.name), file) for file in folder.glob("*.pt"))
    return dict(sorted((int(match[1]), file) for match, file in matches if match))


def load_checkpoints(
    folder: Folder, device: Device = "cpu", name: str = "model"
) -> list[tuple[int, Model]]:
    """The folder's snapshots as (epoch or step, model), oldest first."""
    folder = local_path(folder)
    if not folder.is_dir():
        raise PylatentError(f"{folder}: no such folder. Name the model's folder.")
    return [(n, load_model(file, device)) for n, file in numbered_files(folder, name).items()]


def save_arrays(arrays: Mapping[str, npt.ArrayLike], file: Folder) -> None:
    """As one JSON object of nested lists, which is how disvae keeps them."""
    file = local_path(file)
    text = json_bytes(dict(arrays), file)
    file.parent.mkdir(parents=True, exist_ok=True)
    publish(file, text)


def load_arrays(file: Folder) -> dict[str, npt.NDArray[Any]]:
    """The values come back exactly, in NumPy's widest type of their kind."""
    file = local_path(file)
    try:
        return {name: np.array(lists) for name, lists in json.loads(file.read_bytes()).items()}
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        raise PylatentError(
            f"{file}: cannot be read as a JSON object of arrays ({cause(error)}). "
            "Name a file from save_arrays."
        ) from error
