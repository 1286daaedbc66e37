"""The files of a store's folder."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

import xxhash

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
    """Return the path of the shard `name` in the store `folder`."""
    return folder / SHARDS / f"{name}.safetensors"


def shard_names(folder: Path) -> list[str]:
    """Return the names of all shard files in the store, whether or not its index lists them."""
    files = (folder / SHARDS).glob("*")
    return sorted(file.stem for file in files if SHARD_FILE.fullmatch(file.name))


def checksum(file: Path) -> str | None:
    """Return the file's XXH3-128 in hex, or None if there is no such file."""
    if not file.is_file():
        return None
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, xxhash.xxh3_128).hexdigest()


def checksum_of(parts: Iterable[bytes | memoryview]) -> str:
    """Return the `checksum` that a file of these parts would have."""
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def damaged(file: Path, reason: str) -> PylatentError:
    """Return the error for a store's file that cannot be used."""
    return PylatentError(
        f"{file}: is missing or damaged ({reason}). Run the extraction again: it redoes only that."
    )
