"""Who may write to a store. The kernel holds the locks, so none outlives its process."""

import fcntl
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from ..errors import PylatentError
from ..io.atomic import wrap_write_errors
from .files import LOCK, TURN

_POLL_SECONDS = 0.5


class StoreLock(ExitStack):
    """Gives a store to one process, or to the ranks of one job.

    A rank that is `alone` may delete files. Any rank may replace the manifest during its turn.
    """

    def __init__(self, folder: Path, shared: bool = False) -> None:
        super().__init__()
        self._folder, self._shared = folder, shared

    def __enter__(self) -> Self:
        with ExitStack() as files, wrap_write_errors(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            # Open for writing, which NFS asks of an exclusive lock.
            self._lock = files.enter_context((self._folder / LOCK).open("a+b"))
            files.callback(fcntl.flock, self._lock, fcntl.LOCK_UN)  # a fork may share the file
            if self._shared:
                self._turn = files.enter_context((self._folder / TURN).open("a+b"))
                files.callback(fcntl.flock, self._turn, fcntl.LOCK_UN)
            self.take_turn()
            if not self.alone:
                self._join()
            self.push(files.pop_all())
        return self

    def take_turn(self) -> None:
        """Wait for the other ranks' turns, and learn whether any of them is still at work."""
        if self._shared:
            fcntl.flock(self._turn, fcntl.LOCK_EX)
            fcntl.flock(self._lock, fcntl.LOCK_UN)
        self.alone = self._try(fcntl.LOCK_EX)

    def admit_ranks(self) -> None:
        """End the first rank's turn, once it has prepared the store."""
        if self._shared and self.alone:
            self.alone = False
            self._join()

    def wait_for_other_ranks(self) -> None:
        """Wait until no other rank is at work."""
        while not self.alone:
            fcntl.flock(self._turn, fcntl.LOCK_UN)
            time.sleep(_POLL_SECONDS)
            self.take_turn()

    def _join(self) -> None:
        if not (self._shared and self._try(fcntl.LOCK_SH)):
            raise in_use(self._folder)
        fcntl.flock(self._turn, fcntl.LOCK_UN)

    def _try(self, kind: int) -> bool:
        try:
            fcntl.flock(self._lock, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True


def in_use(folder: Path) -> PylatentError:
    """Return the error for a store that another job holds."""
    return PylatentError(
        f"{folder}: another extraction is writing to it. Wait for that one, or stop it."
    )
