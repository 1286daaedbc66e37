"""Telling whether a file is still the one that was read."""

from pathlib import Path
from typing import NamedTuple

import xxhash


class Stamp(NamedTuple):
    """Cheap to take. If it has not changed, the content is taken not to have either."""

    size: int
    mtime_ns: int


def stamp(*files: Path) -> Stamp:
    statuses = [file.stat() for file in files]
    size, time = sum(s.st_size for s in statuses), sum(s.st_mtime_ns for s in statuses)
    return Stamp(size, time % 2**63)


def content_hash(*files: Path) -> int:
    """XXH3-64 of the files' bytes, as the signed integer that a store keeps."""
    digest = xxhash.xxh3_64()
    for file in files:
        with file.open("rb", buffering=0) as opened:
            while block := opened.read(1 << 18):
                digest.update(block)
    return int.from_bytes(digest.digest(), signed=True)
