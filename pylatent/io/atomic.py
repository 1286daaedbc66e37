"""Writing a file so that it is either complete or absent."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ..errors import PylatentError, cause

PARTIAL_FILES = ".pylatent-*.partial"  # what a killed writer leaves behind


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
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
    partial = file.with_name(PARTIAL_FILES.replace("*", secrets.token_hex(8)))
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
        folder = os.open(file.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_atomic(file: Path, data: bytes) -> None:
    """Write `data` to `file` atomically."""
    with open_atomic(file) as opened:
        opened.write(data)
