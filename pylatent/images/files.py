"""Reading an image file, with the version of it that was read."""

import errno
import os
from pathlib import Path

from .. import _cpu
from ..io.files import File

MAX_FILE_BYTES = _cpu.MAX_FILE_BYTES

Version = tuple[int, int, int, int]  # a `Stamp`, and then the content hash


def read_file(path: str) -> tuple[bytes, Version]:
    """Return a file's bytes and version. Raise PylatentError if it cannot be read."""
    try:
        return _cpu.read_file(os.fsencode(path), MAX_FILE_BYTES)
    except (OSError, ValueError) as error:  # the second from a name that no file can have
        file, code = File(Path(path)), getattr(error, "errno", None)
        if code == errno.ENXIO:
            file.check_regular()
        if code == errno.EFBIG:
            raise file.error("is over the limit of 1 GiB. Save it smaller.") from None
        if code == errno.ESTALE:
            raise file.changed("during the run. Run the command again.") from error
        raise file.unreadable(error) from error
