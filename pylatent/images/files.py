"""Reading an image file, with the version of it that was read."""

import os
import stat
from pathlib import Path

import xxhash

from ..errors import PylatentError
from ..io.files import File, Stamp
from .decode import MAX_FILE_BYTES

Version = tuple[int, int, int, int]  # a `Stamp`, and then the content hash


def read_file(path: str) -> tuple[bytes, Version]:
    """Return a file's bytes and version. Raise PylatentError if it cannot be read."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                File(Path(path)).check_regular()
            if status.st_size > MAX_FILE_BYTES:
                raise File(Path(path)).error("is over the limit of 1 GiB. Save it smaller.")
            data = os.read(descriptor, status.st_size)
            after = os.fstat(descriptor)
        finally:
            os.close(descriptor)
    except PylatentError:
        raise
    except (OSError, ValueError) as error:  # the second from a listed name with a NUL in it
        raise File(Path(path)).unreadable(error) from error
    if (after.st_size, after.st_mtime_ns) != (status.st_size, status.st_mtime_ns):
        raise File(Path(path)).changed("during the run. Run the command again.")
    return data, (*Stamp.of([status]), int.from_bytes(xxhash.xxh3_64_digest(data), signed=True))
