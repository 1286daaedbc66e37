"""The files of a store's folder."""

import re
from pathlib import Path

from ..errors import PylatentError

MANIFEST = "manifest.json"
INDEX = "index.safetensors"
SHARDS = "shards"
LOCK = ".lock"
TURN = ".turn"
LITTER = frozenset({".DS_Store", "lost+found"})  # a folder with only these counts as empty
# A shard is named by its checksum. Nothing that is named otherwise is ever deleted.
SHARD_FILE = re.compile(r"[0-9a-f]{32}\.safetensors")


def shard_file(folder: Path, name: str) -> Path:
    return folder / SHARDS / f"{name}.safetensors"


def shard_names(folder: Path) -> list[str]:
    files = (folder / SHARDS).glob("*")
    return sorted(file.stem for file in files if SHARD_FILE.fullmatch(file.name))


def damaged(file: Path, reason: str) -> PylatentError:
    return PylatentError(
        f"{file}: is missing or damaged ({reason}). Run the extraction again: it redoes only that."
    )
