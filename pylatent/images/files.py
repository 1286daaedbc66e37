"""Reading an image file, with the version of it that was read."""

import errno
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xxhash

from .. import _cpu
from ..common.rows import Int64s
from ..errors import PylatentError
from ..io.concurrency import concurrently
from ..io.files import File
from ..io.remote import RemotePath
from ..io.urls import is_outage

MAX_FILE_BYTES = _cpu.MAX_FILE_BYTES
_TOO_LARGE = "is over the limit of 1 GiB. Save it smaller."

Version = tuple[int, int, int, int]  # a `Stamp`, and then the content hash


def read_file(
    path: str, most: int = MAX_FILE_BYTES, too_large: str = _TOO_LARGE
) -> tuple[bytes, Version]:
    """Return a file's bytes and version. Raise PylatentError if it cannot be read."""
    try:
        return _cpu.read_file(os.fsencode(path), most)
    except (OSError, ValueError) as error:  # the second from a name that no file can have
        file, code = File(Path(path)), getattr(error, "errno", None)
        if code == errno.ENXIO:
            file.check_regular()
        if code == errno.EFBIG:
            raise file.error(too_large) from None
        if code == errno.ESTALE:
            raise file.changed("during the run. Run the command again.") from error
        raise file.unreadable(error) from error


def fetch_file(
    path: RemotePath, most: int = MAX_FILE_BYTES, too_large: str = _TOO_LARGE
) -> tuple[bytes, Version]:
    """Do as `read_file` does, for a file in object storage."""
    with (file := File(path)).wrap_errors():
        if (stamp := file.stamp()).size > most:
            raise file.error(too_large)
        data = path.read_bytes()
    return data, (*stamp, int.from_bytes(xxhash.xxh3_64_digest(data), signed=True))


def fetch_files(paths: Sequence[RemotePath]) -> tuple[list[bytes | Exception], Int64s]:
    """Return each file's bytes or error, and its version. An outage raises, to end the wait."""

    def attempt(path: RemotePath) -> tuple[bytes | Exception, Version]:
        try:
            return fetch_file(path)
        except PylatentError as error:
            if is_outage(error):
                raise
            return error, (0, 0, 0, 0)

    fetched = concurrently(attempt, paths)
    return [data for data, _ in fetched], np.array([version for _, version in fetched], np.int64)
