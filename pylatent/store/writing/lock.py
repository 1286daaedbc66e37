"""A lock that stops a second job early, where there are locks. Correctness never rests on it."""

import fcntl
import time
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Self

from ...errors import PylatentError
from ...io.atomic import wrap_write_errors
from ...io.locations import Location
from ..files import LOCK

_POLL_SECONDS = 0.1
_ATTEMPTS = 5  # a rank that waits for the others holds the whole lock for an instant


class StoreLock(ExitStack):
    """Gives a local store to one process, or to ranks, as far as its file system can."""

    def __init__(self, folder: Location, shared: bool = False) -> None:
        super().__init__()
        self._folder, self._shared = folder, shared
        self._file: IO[bytes] | None = None

    def __enter__(self) -> Self:
        if isinstance(folder := self._folder, Path):
            with wrap_write_errors(folder):
                folder.mkdir(parents=True, exist_ok=True)
                # Open for writing, which NFS asks of an exclusive lock.
                self._file = self.enter_context((folder / LOCK).open("a+b"))
            self.callback(self._try, fcntl.LOCK_UN)  # a fork may share the file
        for _ in range(_ATTEMPTS):
            if self._try(fcntl.LOCK_SH if self._shared else fcntl.LOCK_EX):
                return self
            time.sleep(_POLL_SECONDS)
        self.close()
        raise PylatentError(
            f"{folder}: another extraction is writing to it. Wait for that one, or stop it."
        )

    def wait_for_other_ranks(self) -> None:
        """Let go of the lock, and wait until no other rank holds it."""
        while self._try(fcntl.LOCK_UN) and not self._try(fcntl.LOCK_EX):
            time.sleep(_POLL_SECONDS)
        self._try(fcntl.LOCK_UN)

    def _try(self, kind: int) -> bool:
        try:
            if self._file:
                fcntl.flock(self._file, kind | fcntl.LOCK_NB)
        except OSError as error:  # any other error is from a file system without locks
            return not isinstance(error, BlockingIOError)
        return True
