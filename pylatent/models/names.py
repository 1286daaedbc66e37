"""The names of models: FILE, FOLDER, either with #MEMBER, or HUB:NAME."""

import os
from collections.abc import Container, Mapping
from typing import Any

from ..errors import PylatentError
from .base import Model
from .checkpoints.read import MODEL_FILE, Checkpoint, split_member
from .zoo import HUBS
from .zoo.hubs import HubModel, split_revision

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
    path, member = split_member(name)
    if not path.exists():
        raise PylatentError(
            f"{path}: no such file or folder. Check the model's path, or name {hub_names()}."
        )
    if path.is_dir() and not (path / MODEL_FILE).exists():
        raise PylatentError(
            f"{path}: holds no {MODEL_FILE}. Name the checkpoint file itself, or put a library's "
            "prefix, such as timm:, transformers: or diffusers:, before a folder that it saved."
        )
    return Checkpoint(path / MODEL_FILE if path.is_dir() else path, member)


def is_model(path: Name) -> bool:
    """Tell whether this looks like a name for `load_model`, rather than like data."""
    if split_hub(path)[0]:
        return True
    file, _ = split_member(path)
    if file.is_dir():
        return (file / MODEL_FILE).exists()
    return file.exists() and file.suffix.lower() in _SUFFIXES


def absolute_name(model: Model, name: Name | None = None) -> str | None:
    """Return a name that loads `model` again in any working folder. `name` is what loaded it."""
    if isinstance(model, HubModel):
        return f"{model.architecture}:{model.origin}"
    if name and split_hub(name)[0]:
        return os.fspath(name)
    file = split_member(name).file.resolve() if name else model.file
    return str(Checkpoint(file, model.member)) if file else None


def at_commit(name: Name, origin: Mapping[str, Any]) -> str | None:
    """Return `name` at the commit that a store recorded, unless it names something else.

    `origin` is the manifest's `model`.
    """
    (prefix, rest), (stored_prefix, stored) = split_hub(name), split_hub(origin["name"] or "")
    (bare, revision), (stored_bare, stored_revision) = split_revision(rest), split_revision(stored)
    is_same = (prefix, bare) == (stored_prefix, stored_bare) and revision in (None, stored_revision)
    if is_same and origin.get("commit") and not rest.startswith("local-dir:"):
        return f"{prefix}:{bare}@{origin['commit']}"
    return None
