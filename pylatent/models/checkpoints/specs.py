"""specs.json: disvae's description of a model, and our own under the key `pylatent`.

`pylatent` describes model.pt and model-<n>.pt, and `pylatent-<name>` describes <name>-<n>.pt. When
such a key changes, the files that are already there keep their description under `pylatent_files`.
`pylatent_copies` does the same, by name and content, for checkpoints such as best.pt.
"""

import dataclasses
import filecmp
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...errors import PylatentError, cause
from ...io.atomic import write_atomic
from ...io.files import content_hash, local_path
from ...io.locations import locate
from ...io.remote import AnyPath, as_path
from ..base import VAE, InputSpec, Model
from ..inference.copies import shallow_copy
from .read import MODEL_FILE, regular_file

Folder = str | os.PathLike[str]

SPECS_FILE = "specs.json"
_OWN, _EARLIER, _COPIES = "pylatent", "pylatent_files", "pylatent_copies"


def load_metadata(folder: Folder) -> dict[str, Any]:
    """Return all of the folder's specs.json, or an empty dict if there is none."""
    file = regular_file(as_path(locate(folder)) / SPECS_FILE)
    if not file.exists():
        return {}
    data = file.read_bytes()
    try:
        metadata = json.loads(data)
        if not isinstance(metadata, dict):
            raise ValueError(f"it holds a {type(metadata).__name__}")
    except (ValueError, RecursionError) as error:
        raise PylatentError(
            f"{file}: is not a JSON object ({cause(error)}). Fix it or remove it."
        ) from error
    return metadata


def save_metadata(metadata: Mapping[str, Any], folder: Folder) -> None:
    """Add to the folder's specs.json. Its other keys are kept."""
    file = local_path(folder) / SPECS_FILE
    write_json(load_metadata(folder) | dict(metadata), file, indent=4)


def write_json(value: object, file: Path, indent: int | None = None) -> None:
    """Write `json_bytes` atomically, and create the folder if need be."""
    text = json_bytes(value, file, indent)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(file, text)


def json_bytes(value: object, file: Path, indent: int | None = None) -> bytes:
    """Serialise a value that may hold arrays and paths. `file` is named if that fails."""
    try:
        return json.dumps(value, indent=indent, default=_jsonable).encode() + b"\n"
    except (TypeError, ValueError) as error:
        raise PylatentError(
            f"{file}: cannot be written as JSON ({cause(error)}). Give numbers, text and lists."
        ) from error


def _jsonable(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    if isinstance(value, os.PathLike | torch.device):
        return str(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def specs_with(model: Model, file: Path, metadata: Mapping[str, Any]) -> bytes:
    """Return the specs.json for saving `model` as `file`. No other file's input rule changes."""
    key, old = _key_of(file), load_metadata(file.parent)
    new = old | dict(metadata)
    if key == _OWN and (file.name == MODEL_FILE or not file.with_name(MODEL_FILE).exists()):
        new["model_type"] = model.disvae_type or model.architecture
        new["img_size"] = [model.input.channels, model.input.height, model.input.width]
        new |= {"latent_dim": model.latent_size} if isinstance(model, VAE) else {}
    ours = {"architecture": model.architecture, "input": model.input.to_json()}
    # Through JSON, so that its tuples compare equal to the old one's lists.
    new[str(key)] = json.loads(json_bytes(ours | model.options(), file))

    earlier = {}
    for other in sorted(set(file.parent.glob("*.pt")) - {file}):
        if _key_of(other) and (was := _specs_for(other, old)) != _current(other, new):
            earlier[other.name] = was
    for name, files in (_EARLIER, earlier), (_COPIES, _copies_in(file.parent, old, model)):
        new.pop(name, None)
        new |= {name: files} if files else {}
    return json_bytes(new, file.with_name(SPECS_FILE), indent=4)


def record_copies(folder: Path, saved: Model) -> None:
    """Describe checkpoints such as best.pt by content, before `saved` replaces their originals."""
    copies = {}
    with suppress(PylatentError):  # a damaged file describes nothing
        copies = _copies_in(folder, load_metadata(folder), saved)
    if copies:
        save_metadata({_COPIES: copies}, folder)


def remove_model_specs(folder: Path) -> None:
    """Remove all of specs.json but what describes checkpoints of other names than `model`."""
    kept = {}
    with suppress(PylatentError):  # a damaged file describes nothing
        specs = load_metadata(folder)
        kept = {key: value for key, value in specs.items() if key.startswith(f"{_OWN}-")}
        kept |= {_EARLIER: specs[_EARLIER]} if kept and _EARLIER in specs else {}
        kept |= {_COPIES: specs[_COPIES]} if _COPIES in specs else {}
    if kept:
        write_json(kept, folder / SPECS_FILE, indent=4)
    else:
        (folder / SPECS_FILE).unlink(missing_ok=True)


def apply_specs(model: Model, file: AnyPath) -> None:
    """Restore what the weights do not show, if a specs.json describes their file."""
    if path := _described(file):
        _restore(model, _specs_for(path, load_metadata(path.parent)), path)
        return
    twin, own = shallow_copy(model), file.with_name(MODEL_FILE)
    with suppress(PylatentError):  # a damaged specs.json is no concern of this file
        beside = load_metadata(file.parent)
        if beside and (specs := _specs_of_copy(file, beside, _originals(file.parent, beside))):
            _restore(model, specs, file)
            return
        # The file may have been renamed by an owner who expects the folder's rule.
        _restore(twin, _specs_for(own, beside), own)
    if (twin.input, twin.options()) != (model.input, model.options()):
        model.notes += (
            f"{file}: was loaded with the default settings, since the {SPECS_FILE} beside it "
            f"was written for {MODEL_FILE}. If it is the same model, copy it as {MODEL_FILE} into "
            f"a new folder, with that {SPECS_FILE}.",
        )


def _described(file: AnyPath) -> AnyPath | None:
    """Return the file, or what it links to, if the specs.json beside that describes it by name."""
    named = filter(_key_of, (file, file.resolve()))
    return next((path for path in named if _specs_for(path, load_metadata(path.parent))), None)


def _copies_in(folder: Path, specs: Mapping[str, Any], saved: Model) -> dict[str, Any]:
    """Return the description of each other checkpoint that is a copy, or may soon pass for one."""
    size = sum(values.nbytes for values in saved.state_dict().values())
    copies, originals = {}, _originals(folder, specs)
    for file in sorted([*folder.glob("*.pt"), *folder.glob("*.pth")]):
        if file.is_file() and _key_of(file) != _OWN and not _described(file):
            own = _specs_of_copy(file, specs, originals)
            if own or size <= file.stat().st_size < 1.5 * size:
                copies[_copy_key(file)] = own
    return copies


def _copy_key(file: AnyPath) -> str:
    return f"{file.name} {content_hash(file) % 2**64:016x}"


def _originals(folder: AnyPath, specs: Mapping[str, Any]) -> dict[int, list[AnyPath]]:
    """Return the checkpoints that `specs` describes by name, by their size."""
    by_size: dict[int, list[AnyPath]] = {}
    files: list[AnyPath] = sorted(folder.glob("*.pt"), key=str)
    for file in files:
        if _key_of(file) and _specs_for(file, specs) and file.is_file():
            by_size.setdefault(file.stat().st_size, []).append(file)
    return by_size


def _specs_of_copy(
    file: AnyPath, specs: Mapping[str, Any], originals: dict[int, list[AnyPath]]
) -> Any:
    """Return what was recorded for a file of another name, or else for the one that it equals."""
    copies = specs.get(_COPIES)
    is_listed = isinstance(copies, dict) and any(key.startswith(file.name) for key in copies)
    if is_listed and (key := _copy_key(file)) in specs[_COPIES]:
        return specs[_COPIES][key]
    for other in originals.get(file.stat().st_size, ()):
        if filecmp.cmp(file, other, shallow=False):
            return _specs_for(other, specs)
    return {}


def _key_of(file: AnyPath) -> str | None:
    """Return the key of specs.json that describes files of this name, if one does."""
    if re.fullmatch(r"model(-[0-9]+)?\.pt", file.name):
        return _OWN
    snapshot = re.fullmatch(r"(.+)-[0-9]+\.pt", file.name)
    return f"{_OWN}-{snapshot[1]}" if snapshot else None


def _specs_for(file: AnyPath, specs: Mapping[str, Any]) -> Any:
    earlier = specs.get(_EARLIER, {})
    if not isinstance(earlier, dict):
        raise PylatentError(
            f"{file.with_name(SPECS_FILE)}: its `{_EARLIER}` member is not a JSON object. "
            "Fix it or remove it."
        )
    return earlier.get(file.name, _current(file, specs))


def _current(file: AnyPath, specs: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the key for such files says: our description, or else disvae's dataset."""
    if (key := _key_of(file)) and key in specs:
        return {_OWN: specs[key]}
    return {"dataset": specs["dataset"]} if key == _OWN and "dataset" in specs else {}


def _restore(model: Model, specs: Any, file: AnyPath) -> None:
    try:
        ours = specs.get(_OWN, {})
        if ours.get("architecture") != model.architecture:
            if resize := model.disvae_filters.get(str(specs.get("dataset")).strip().lower()):
                model.input = dataclasses.replace(model.input, resize=resize)
            return
        saved, own = InputSpec(**ours["input"]), model.input.shape
        if saved.shape != own and (saved.channels != own[2] or model.size_problem(saved)):
            raise ValueError(f"its input is {saved.shape}, but the weights take {own}")
        for name, default in model.options().items():
            if type(ours[name]) is not type(default):
                raise ValueError(f"{name} must be a {type(default).__name__}")
            setattr(model, name, ours[name])
        model.input = saved
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise PylatentError(
            f"{file.with_name(SPECS_FILE)}: does not describe {file.name} ({cause(error)}). "
            f"Fix its `{_OWN}` member or remove it."
        ) from error
