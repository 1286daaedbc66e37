"""The names of models: FILE, FOLDER, either with #MEMBER, or HUB:NAME."""

import os
from collections.abc import Container
from pathlib import Path

from ..errors import PylatentError
from ..io.locations import locate
from ..io.remote import RemotePath, as_path
from .base import Model
from .checkpoints.read import MODEL_FILE, Checkpoint
from .zoo import HUBS
from .zoo.hubs import HubModel

Name = str | os.PathLike[str]

_SUFFIXES = (".pt", ".pth", ".ckpt", ".dat", ".tar", ".safetensors", ".json")


def split_hub(name: Name) -> tuple[str, str]:
    """Return the hub's prefix, which is empty for a path, and the rest of the name."""
    prefix, colon, rest = os.fspath(name).partition(":")
    return (prefix, rest.strip()) if colon and prefix in HUBS else ("", os.fspath(name))


def hub_names(prefixes: Container[str] = HUBS) -> str:
    """List the forms of these hubs' names, for a message."""
    return " or ".join(f"{key}:{hub.argument}" for key, hub in HUBS.items() if key in prefixes)


def find_checkpoint(name: Name) -> Checkpoint:
    """Find the checkpoint that a path names, or raise."""
    path, member = _split_member(name)
    if not path.exists():
        raise PylatentError(
            f"{path}: no such file or folder. Check the model's path, or name {hub_names()}."
        )
    if path.is_dir() and not (path / MODEL_FILE).exists():
        raise PylatentError(
            f"{path}: holds no {MODEL_FILE}. Name the checkpoint file itself, or put a library's "
            "prefix, such as timm: or diffusers:, before a folder that it saved."
        )
    return Checkpoint(path / MODEL_FILE if path.is_dir() else path, member)


def is_model(path: Name) -> bool:
    """Tell whether this looks like a name for `load_model`, rather than like data."""
    if split_hub(path)[0]:
        return True
    file, _ = _split_member(path)
    if file.is_dir():
        return (file / MODEL_FILE).exists()
    return file.exists() and file.suffix.lower() in _SUFFIXES


def absolute_name(model: Model, name: Name | None = None) -> str | None:
    """Return a name that loads `model` again in any working folder. `name` is what loaded it."""
    prefix, rest = split_hub(name or "")
    if name and not prefix:
        return str(Checkpoint(_split_member(name).file.resolve(), model.member))
    if model.file and isinstance(model, HubModel):
        folder = Path(rest.removeprefix("local-dir:")).expanduser().resolve()
        if not name or isinstance(model.file, RemotePath) or model.file.is_relative_to(folder):
            return f"{model.architecture}:{model.file if model.is_one_file else model.file.parent}"
    if name:
        return os.fspath(name)
    return str(Checkpoint(model.file, model.member)) if model.file else None


def _split_member(name: Name) -> Checkpoint:
    whole = as_path(locate(name))
    path, _, member = os.fspath(name).rpartition("#")
    if path and not whole.exists() and (file := as_path(locate(path))).exists():
        return Checkpoint(file, member)
    return Checkpoint(whole)
