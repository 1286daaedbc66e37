"""Writing a file so that it is either complete or absent."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ..errors import PylatentError, cause

PARTIAL_FILES = ".pylatent-*.partial"  # what a killed writer leaves behind


@contextmanager
def wrap_write_errors(path: object) -> Iterator[None]:
    """Turn an OSError in the block into a PylatentError that names `path`."""
    try:
        yield
    except OSError as error:
        raise PylatentError(
            f"{path}: cannot be written ({cause(error)}). Fix that and run the same command again."
        ) from error


@contextmanager
def open_atomic(file: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file that atomically replaces `file` if the block succeeds."""
    partial = file.with_name(partial_name())
    with wrap_write_errors(file):
        try:
            with partial.open("xb") as opened:
                yield opened
                opened.flush()
                os.fsync(opened.fileno())
            partial.replace(file)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise
        # The rename must reach the disk before anything that relies on it does.
        sync_folder(file.parent)


def sync_folder(folder: Path) -> None:
    """Write a folder's entries to disk, on a file system that can."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EBADF):
            raise
    finally:
        os.close(descriptor)


def partial_name() -> str:
    """Return a new name for a file or folder that is being written."""
    return PARTIAL_FILES.replace("*", secrets.token_hex(8))


def write_atomic(file: Path, data: bytes) -> None:
    """Write `data` to `file` atomically."""
    with open_atomic(file) as opened:
        opened.write(data)
