"""The files of a store's folder. docs/store.md describes them."""

import hashlib
import re
from collections.abc import Iterable
from contextlib import suppress

import xxhash

from ..errors import PylatentError
from ..io.locations import Location, list_files, read_file
from ..io.urls import Entry, Url

MANIFEST = "manifest.json"
INDEX = "index.safetensors"
PENDING = "pending.json"
VERSIONS = "versions"
SHARDS = "shards"
RETIRED = "retired"
CHECKS = "checks"
REPORTS = "reports"
LOCK = ".lock"
LITTER = frozenset({".DS_Store", "lost+found"})  # a folder with only these counts as empty
# A shard is named by its checksum. Nothing that is named otherwise is ever deleted.
_SHARD_FILE = re.compile(r"[0-9a-f]{32}\.safetensors")


def shard_file(folder: Location, name: str, subfolder: str = SHARDS) -> Location:
    """Return the location of the shard `name` in the store `folder`."""
    return folder / subfolder / f"{name}.safetensors"


def list_shards(folder: Location, subfolder: str = SHARDS) -> dict[str, Entry]:
    """Describe all shard files in the store, by name, whether or not a version uses them."""
    files = sorted(list_files(folder / subfolder).items())
    return {name.partition(".")[0]: x for name, x in files if _SHARD_FILE.fullmatch(name)}


def checksum(file: Location) -> str | None:
    """Return the file's XXH3-128 in hex, or None if there is no such file."""
    if isinstance(file, Url):
        return None if (data := read_file(file)) is None else checksum_of([data])
    if file.is_file():
        with suppress(FileNotFoundError), file.open("rb") as opened:
            return hashlib.file_digest(opened, xxhash.xxh3_128).hexdigest()
    return None


def checksum_of(parts: Iterable[bytes | memoryview]) -> str:
    """Return the `checksum` that a file of these parts would have."""
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def damaged(file: Location, reason: str) -> PylatentError:
    """Return the error for a store's file that cannot be used."""
    return PylatentError(
        f"{file}: is missing or damaged ({reason}). Run the extraction again: it redoes only that."
    )
