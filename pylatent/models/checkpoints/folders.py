"""Model folders as disvae has them: model.pt, specs.json, and snapshots named model-<n>.pt."""

import io
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from ...common.tensors import CPU
from ...common.threads import serial_if_forked
from ...errors import PylatentError, cause
from ...io.atomic import publish, replacing
from ...io.files import local_path
from ..base import Model
from ..inference.copies import plain_copy
from ..inference.identity import is_self_contained
from ..inference.prepare import encode_with
from ..loading import Device, load_model
from ..names import MODEL_FILE, regular_file
from ..zoo.taskonomy.midlevel import MidLevelEncoder
from .detect import ARCHITECTURES, filled
from .specs import SPECS_FILE, Folder, json_bytes, specs_with


def save_model(model: Model, folder: Folder, metadata: Mapping[str, Any] | None = None) -> Path:
    """Write model.pt and specs.json, each atomically. Other keys of specs.json are kept."""
    if not isinstance(model, ARCHITECTURES):
        known = ", ".join(kind.architecture for kind in ARCHITECTURES)
        raise PylatentError(
            f"save_model: load_model could not rebuild a {type(model).__name__} from a folder; "
            f"it can {known}. Use its own library's format, or Snapshots."
        )
    folder = local_path(folder)
    specs = specs_with(model, folder / MODEL_FILE, metadata or {})
    if _loads_differently(model, folder / MODEL_FILE):
        raise PylatentError(
            f"{folder}: would load with other latents than this model gives, since a folder keeps "
            "no hook, subclass or replaced layer. Save it with torch.save(model.state_dict(), "
            "file), and load that into your own module."
        )
    folder.mkdir(parents=True, exist_ok=True)
    # Written first and renamed last, so that a full disk never leaves weights with an old rule.
    with replacing(folder / SPECS_FILE) as opened:
        opened.write(specs)
        opened.flush()
        save_state(model, folder / MODEL_FILE)
    return folder


def _loads_differently(model: Model, file: Path) -> bool:
    """Return whether a hook, subclass or replaced layer is seen to change the model's latents."""
    if is_self_contained(model) and repr(model) == model.stock_layers:
        return False
    kind = next(kind for kind in type(model).__mro__ if kind in ARCHITECTURES)
    frames = np.random.default_rng(0).integers(0, 256, (2, *model.input.shape), np.uint8)
    # A subclass's forward may take and return anything, and then there is nothing to compare.
    with suppress(Exception), torch.random.fork_rng(devices=[]), serial_if_forked():
        changed = plain_copy(model)
        rebuilt = filled(kind, file, changed.state_dict(), CPU).eval()
        if isinstance(model, MidLevelEncoder):
            rebuilt.group_norm = model.group_norm
        ours, loaded = (
            encode_with(network, model.input, CPU, torch.float32, frames, 255)
            for network in (changed, rebuilt)
        )
        return any((ours[name] - x).norm() > 1e-4 * x.norm() for name, x in loaded.items())
    return False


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
