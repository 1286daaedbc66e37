"""A local folder with whole copies of remote files, which any number of processes may share."""

import fcntl
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ...common.messages import log
from ...errors import PylatentError, cause
from ...io.atomic import PARTIAL_FILES, open_atomic
from ...io.locations import Parts
from ..files import shard_file

# Left free for others, such as the training job's checkpoints.
RESERVED_BYTES = 1 << 30
_ABANDONED_SECONDS = 3600


class Cache:
    """Files that are named by their checksums. None is ever evicted, and any may be deleted."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.is_full = self._is_swept = False

    def file(self, name: str) -> Path:
        """Return where the file with that checksum is kept."""
        return Path(str(shard_file(self.folder, name, "")))

    def add(self, name: str, download: Callable[[], Parts]) -> bool:
        """Keep what `download` has checked, unless it is here. Return False if there is no room."""
        file = self.file(name)
        if not file.is_file() and self._has_room():
            with _one_at_a_time(file.with_suffix(".lock")):
                if not file.is_file():
                    self._write(file, download())
        return file.is_file()

    def drop(self, name: str) -> None:
        """Delete a damaged copy."""
        with suppress(OSError):
            self.file(name).unlink()

    def _has_room(self) -> bool:
        try:
            if not self._is_swept:
                self._is_swept = True
                self._sweep()
            self.folder.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(self.folder).free < RESERVED_BYTES:
                self._stop("its disk is nearly full")
        except OSError as error:
            self._stop(cause(error))
        return not self.is_full

    def _sweep(self) -> None:
        """Delete what killed processes were writing."""
        for file in self.folder.glob(PARTIAL_FILES):
            with suppress(OSError):
                if time.time() - file.stat().st_mtime > _ABANDONED_SECONDS:
                    file.unlink()

    def _write(self, file: Path, parts: Parts) -> None:
        try:
            with open_atomic(file) as opened:
                opened.writelines(parts)
        except PylatentError as error:
            self._stop(cause(error.__cause__ or error))

    def _stop(self, reason: str) -> None:
        was_full, self.is_full = self.is_full, True
        if not was_full:
            log.warning(
                "%s: can cache no more (%s), so other rows are downloaded each time they are read. "
                "Give `cache` a folder with more room.",
                self.folder,
                reason,
            )


@contextmanager
def _one_at_a_time(lock: Path) -> Iterator[None]:
    """Where locks do not work, the only harm is that several processes download one file."""
    with ExitStack() as stack:
        with suppress(OSError):
            opened = stack.enter_context(lock.open("ab"))
            stack.callback(_remove, lock)
            fcntl.flock(opened, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, opened, fcntl.LOCK_UN)  # a fork may hold the file open
        yield


def _remove(lock: Path) -> None:
    with suppress(OSError):
        lock.unlink()
