"""Telling whether a file is still the one that was read."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import xxhash


class Stamp(NamedTuple):
    """Cheap to take. If it has not changed, the content is taken not to have either."""

    size: int
    mtime_ns: int


def stamp(file: Path) -> Stamp:
    status = file.stat()
    return Stamp(status.st_size, status.st_mtime_ns)


def content_hash(file: Path) -> int:
    """XXH3-64 of the file's bytes, as the signed integer that a store keeps."""
    with file.open("rb") as opened:
        digest = hashlib.file_digest(opened, xxhash.xxh3_64).digest()
    return int.from_bytes(digest, signed=True)
