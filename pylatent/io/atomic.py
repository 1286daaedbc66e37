"""Writing a file so that it is either whole or absent."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ..errors import PylatentError, cause

# What a killed writer leaves behind.
PARTIAL_FILES = ".pylatent-*.partial"


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PylatentError(
            f"{path}: cannot be written ({cause(error)}). Fix that and run the same command again."
        ) from error


@contextmanager
def replacing(file: Path) -> Iterator[IO[bytes]]:
    """What is written takes the place of `file` if the block ends without an error."""
    partial = file.with_name(PARTIAL_FILES.replace("*", secrets.token_hex(8)))
    with writing_to(file):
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


def publish(file: Path, data: bytes) -> None:
    with replacing(file) as opened:
        opened.write(data)
