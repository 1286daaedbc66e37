"""The names of models: FILE, FOLDER, either with #MEMBER, or LIBRARY:NAME."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from ..errors import PylatentError
from ..io.files import local_path
from .base import Model

Name = str | os.PathLike[str]

MODEL_FILE = "model.pt"
_PREFIXED = re.compile(r"(taskonomy|timm|diffusers):(.*)", re.DOTALL)
_SUFFIXES = (".pt", ".pth", ".ckpt", ".dat", ".tar", ".safetensors", ".json")


class Checkpoint(NamedTuple):
    file: Path
    member: str | None = None  # which of its networks, if the user chose one


def split_library(name: Name) -> tuple[str, str]:
    """Return the library, which is empty for a path, and the rest of the name."""
    match = _PREFIXED.fullmatch(os.fspath(name))
    return (match[1], match[2].strip()) if match else ("", os.fspath(name))


def find_checkpoint(name: Name) -> Checkpoint:
    path, member = _split_member(name)
    if not path.exists():
        raise PylatentError(
            f"{path}: no such file or folder. Check the model's path, or name taskonomy:TASK, "
            "timm:NAME or diffusers:NAME."
        )
    if path.is_dir() and not (path / MODEL_FILE).exists():
        raise PylatentError(
            f"{path}: holds no {MODEL_FILE}. Name the checkpoint file itself, or put timm: or "
            "diffusers: before a folder of theirs."
        )
    return Checkpoint(path / MODEL_FILE if path.is_dir() else path, member)


def is_model(path: Name) -> bool:
    """Return whether this looks like a name for `load_model`, rather than like data."""
    if split_library(path)[0]:
        return True
    file, _ = _split_member(path)
    if file.is_dir():
        return (file / MODEL_FILE).exists()
    return file.exists() and file.suffix.lower() in _SUFFIXES


def absolute_name(model: Model, name: Name | None = None) -> str | None:
    """Return a name that loads `model` again in any working folder. `name` is what loaded it."""
    library, rest = split_library(name or "")
    if name and not library:
        return _with_member(_split_member(name)[0].resolve(), model.member)
    if model.file and model.architecture in ("timm", "diffusers"):
        folder = Path(rest.removeprefix("local-dir:")).expanduser().resolve()
        if not name or model.file.is_relative_to(folder):
            return f"{model.architecture}:{model.file.parent}"
    if name:
        return os.fspath(name)
    return _with_member(model.file, model.member) if model.file else None


def regular_file(file: Path) -> Path:
    """Return `file`, unless it is something else, such as a FIFO that could block its reader."""
    if file.exists() and not file.is_file():
        raise PylatentError(
            f"{file}: is a pipe, device or folder, not a regular file. Put the file itself there."
        )
    return file


def _split_member(name: Name) -> tuple[Path, str | None]:
    whole = local_path(name)
    path, _, member = os.fspath(name).rpartition("#")
    if path and not whole.exists() and local_path(path).exists():
        return local_path(path), member
    return whole, None


def _with_member(path: Path, member: str | None) -> str:
    return str(path) if member is None else f"{path}#{member}"
