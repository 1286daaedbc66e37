"""Choosing between a local folder and a model of the same name on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from ...io.files import local_path
from ..names import regular_file

CONFIG = "config.json"


class Location(NamedTuple):
    name: str  # without hf-hub: or local-dir:
    folder: Path | None  # None for the hub
    notes: tuple[str, ...] = ()


def locate(library: str, name: str, is_registered: bool = False) -> Location:
    """Find where `name` is. A name that the library knows comes first, and then a folder."""
    bare = without_source(name)
    folder = local_path(bare)
    on_hub = is_registered or (bare.count("/") == 1 and not bare.startswith((".", "/", "~")))
    if name.startswith(("hf-hub:", "hf_hub:")):
        if not on_hub:
            raise ValueError("there is no such repository")
        return Location(bare, None)
    if name.startswith("local-dir:") or not on_hub:
        if not folder.is_dir():
            raise ValueError("there is no such model or folder")
        return Location(bare, folder)
    if is_registered and (folder / CONFIG).exists():
        note = (
            f"{library}:{name}: {library}'s own model was loaded, not the local folder of that "
            f"name. For the folder, name {library}:./{name}."
        )
        return Location(name, None, (note,))
    if not is_registered and folder.is_dir():
        note = (
            f"{library}:{name}: the local folder was loaded, as by {library}:./{name}. For a "
            f"repository of that name on the hub, name {library}:hf-hub:{name}."
        )
        return Location(name, folder, (note,))
    return Location(name, None)


def without_source(name: str) -> str:
    return name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("local-dir:")


def read_config(folder: Path) -> Any:
    return json.loads(regular_file(folder / CONFIG).read_bytes())
