"""A file's version, and the error for a file that is no longer the version that was read."""

import errno
import os
from collections.abc import Sequence
from typing import NamedTuple

import xxhash

from ..errors import PylatentError

# For a stamp from format version 1, or from another machine, whose inode numbers may differ.
UNKNOWN = 0


class Status(NamedTuple):
    """What a remote file has in the place of `os.stat`'s result."""

    st_size: int
    st_mtime_ns: int  # a hash of the ETag
    st_ctime_ns: int = 0
    st_ino: int = 0


class Stamp(NamedTuple):
    """A file's version. If it has not changed, the content is assumed not to have either."""

    size: int
    mtime_ns: int
    # A hash of both. Programs can set the mtime and keep it through a rename, but not these.
    ctime_inode: int

    @classmethod
    def of(cls, statuses: Sequence[os.stat_result | Status]) -> "Stamp":
        """Return one stamp for several files."""
        size = time = identity = 0
        for status in statuses:
            size, time = size + status.st_size, time + status.st_mtime_ns
            identity = _nonzero_hash(b"%d %d" % (status.st_ctime_ns, status.st_ino), identity)
        return cls(size, time % 2**63, identity)

    @property
    def portable(self) -> "Stamp":
        """The part that every machine sees alike."""
        return self._replace(ctime_inode=UNKNOWN)

    def salted(self, data: bytes) -> "Stamp":
        """Return the stamp of the same file, read in the way that `data` describes."""
        return self._replace(ctime_inode=_nonzero_hash(data, self.ctime_inode))


def _nonzero_hash(data: bytes, seed: int) -> int:
    return xxhash.xxh3_64_intdigest(data, seed) >> 1 | 1


def changed(file: object, when: str) -> PylatentError:
    """Return the error for a file that changed, which is transient and not damage."""
    error = PylatentError(f"{file}: changed {when}")
    error.__cause__ = OSError(errno.ESTALE, "changed")
    return error
