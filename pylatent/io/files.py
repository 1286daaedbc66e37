"""Telling whether a file is still the one that was read."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash

from ..errors import PylatentError

# For a stamp from format version 1, or from another machine, whose inode numbers may differ.
UNKNOWN = 0


class Stamp(NamedTuple):
    """Cheap to take. If it has not changed, the content is taken not to have either."""

    size: int
    mtime_ns: int
    # A hash of both. Programs can set the mtime and keep it through a rename, but not these.
    ctime_inode: int

    @property
    def portable(self) -> "Stamp":
        """The part that every machine sees alike."""
        return self._replace(ctime_inode=UNKNOWN)

    def salted(self, data: bytes) -> "Stamp":
        """Return the stamp of the same file, read in the way that `data` describes."""
        return self._replace(ctime_inode=_known(data, self.ctime_inode))


def stamp(*files: Path) -> Stamp:
    return stamp_of([file.stat() for file in files])


def stamp_of(statuses: Sequence[os.stat_result]) -> Stamp:
    size = time = identity = 0
    for status in statuses:
        size, time = size + status.st_size, time + status.st_mtime_ns
        identity = _known(b"%d %d" % (status.st_ctime_ns, status.st_ino), identity)
    return Stamp(size, time % 2**63, identity)


def _known(data: bytes, seed: int) -> int:
    return xxhash.xxh3_64_intdigest(data, seed) >> 1 | 1


def content_hash(*files: Path) -> int:
    """XXH3-64 of the files' bytes, as the signed integer that a store keeps."""
    digest = xxhash.xxh3_64()
    for file in files:
        with file.open("rb", buffering=0) as opened:
            while block := opened.read(1 << 18):
                digest.update(block)
    return int.from_bytes(digest.digest(), signed=True)


# pathlib has often folded the two slashes into one already.
_URL = re.compile(r"((?:[a-z]+::)*[a-z][a-z0-9+.-]+):/+", re.IGNORECASE)


def local_path(name: str | os.PathLike[str]) -> Path:
    """Return the path with `~` expanded. A URL is an error, since it would pass for a folder."""
    text = os.fspath(name)
    if url := _URL.match(text):
        raise PylatentError(
            f"{url[1]}://{text[url.end() :]}: is a URL, and only local paths are supported. "
            "Use a local or mounted folder."
        )
    return Path(text).expanduser()
