"""The temporary folder that holds a process's copies of remote files, within a size limit."""

import errno
import fcntl
import math
import os
import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.util import Finalize
from pathlib import Path

from ..common.interrupts import BEFORE_EXIT
from ..common.messages import log
from ..errors import PylatentError

LIMIT_VARIABLE = "PYLATENT_SPOOL_GB"
_DEFAULT_LIMIT = 8 << 30
# This many files may be fetched ahead of their turn. Only a full disk evicts them.
FILES_AHEAD = 16
_SPARE_BYTES = 64 << 20
_PREFIX = "pylatent-spool-"


@dataclass
class _Copy:
    size: int
    is_whole: bool = False
    is_spent: bool = False  # read to its end, so it is not waiting for its turn
    fetching: threading.Lock = field(default_factory=threading.Lock)


class Spool:
    """Copies of files, by a name that stands for their content. The least recently used go first.

    A file that is held is never evicted, so one that is over the limit still works.
    """

    def __init__(self) -> None:
        # The garbage collector may close a reader on a thread that has the lock already.
        self._lock = threading.RLock()
        self._copies: dict[str, _Copy] = {}  # the least recently used first
        self._holds = Counter[str]()
        self._folder: Path | None = None
        self._evicted = set[str]()
        self._repeats = 0

    def __contains__(self, name: str) -> bool:
        return bool((copy := self._copies.get(name)) and copy.is_whole)

    @contextmanager
    def held(self, name: str) -> Iterator[None]:
        """Keep a file from being evicted. That does not fetch it."""
        lock, holds = self._lock, self._holds  # a fork within the block starts with others
        with lock:
            holds[name] += 1
        try:
            yield
        finally:
            with lock:
                holds[name] -= 1

    def mark_spent(self, name: str) -> None:
        """Note that a file has been read to its end."""
        if copy := self._copies.get(name):
            copy.is_spent = True

    def discard(self, name: str) -> None:
        """Delete a copy now, unless it is held."""
        with self._lock:
            if self._folder and not self._holds[name] and self._copies.pop(name, None):
                (self._folder / name).unlink(missing_ok=True)

    def fetch(self, name: str, size: int, download: Callable[[Path], None]) -> Path:
        """Return the copy, which `download` makes if there is none. A full disk raises OSError."""
        with self.held(name):
            with self._lock:
                file = self._own_folder() / name
                if (copy := self._copies.pop(name, None)) is None:
                    self._make_room(file.parent, size, is_shared=_share(file))
                    self._count_repeat(name)
                copy = self._copies[name] = copy or _Copy(size)
            with copy.fetching:
                if not file.exists():
                    _fill(file, download)
                copy.is_whole = True
        return file

    def remove(self) -> None:
        """Delete the folder, as the process ends."""
        if self._folder:
            _remove(self._folder)

    def _make_room(self, folder: Path, size: int, is_shared: bool) -> None:
        under_way = (x.size for name, x in self._copies.items() if self._is_under_way(name))
        free = shutil.disk_usage(folder.parent).free - sum(under_way) - _SPARE_BYTES
        used = sum(copy.size for copy in self._copies.values() if copy.is_whole)
        limit = _limit(free + used)
        free = max(free, size) if is_shared else free
        if used + size <= limit and size <= free:
            return
        ahead = [name for name, x in self._copies.items() if not x.is_spent][-FILES_AHEAD:]
        for name in sorted(self._copies, key=ahead.__contains__):
            if size <= free and (used + size <= limit or name in ahead):
                break
            if not self._holds[name] and (copy := self._copies.pop(name)).is_whole:
                (folder / name).unlink(missing_ok=True)
                used, free = used - copy.size, free + copy.size
                self._evicted.add(name)
        if size > free:
            raise OSError(errno.ENOSPC, f"only {max(free, 0) / 1e6:,.0f} MB are free")

    def _is_under_way(self, name: str) -> bool:
        return not self._copies[name].is_whole and self._holds[name] > 0

    def _count_repeat(self, name: str) -> None:
        self._repeats += name in self._evicted
        if self._repeats == 2 * FILES_AHEAD and name in self._evicted:
            log.warning(
                "The source's files are being downloaded again, since the temporary folder may not "
                "keep them all. Set %s to the source's size, or copy it to a local disk.",
                LIMIT_VARIABLE,
            )

    def _own_folder(self) -> Path:
        """Make the folder. It is locked for as long as the process lives, however that ends."""
        if self._folder is None:
            _remove_abandoned()
            made = Path(tempfile.mkdtemp(prefix=f".{_PREFIX}"))
            with suppress(OSError):  # without locks, it is never taken for abandoned either
                fcntl.flock(os.open(made, os.O_RDONLY), fcntl.LOCK_EX)
            self._folder = made.rename(made.with_name(made.name[1:]))
            # Unlike atexit, this also runs in multiprocessing's children, and only for their own.
            Finalize(None, _remove, (self._folder,), exitpriority=-1)
        return self._folder


def _share(file: Path) -> bool:
    """Link to another process's copy, such as one that a worker's parent opened the source with."""
    for folder in _spools():
        with suppress(OSError):
            os.link(folder / file.name, file)
            return True
    return False


def _fill(file: Path, download: Callable[[Path], None]) -> None:
    partial = file.with_suffix(".partial")
    try:
        file.parent.mkdir(0o700, exist_ok=True)  # a cleaner of old files may have been here
        download(partial)
        partial.rename(file)
    finally:
        partial.unlink(missing_ok=True)


def _limit(available: int) -> float:
    if not (text := os.environ.get(LIMIT_VARIABLE)):
        return min(_DEFAULT_LIMIT, available // 4)
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text) * 1e9
    raise PylatentError(f"{LIMIT_VARIABLE} is {text!r}. Set it to a number of gigabytes.")


def _spools() -> Iterator[Path]:
    """Yield the folders of this user's processes."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.getuid():
                yield folder


def _remove_abandoned() -> None:
    for folder in _spools():
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
            finally:
                os.close(descriptor)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    _remove_abandoned()  # those of workers that were killed


SPOOL = Spool()
BEFORE_EXIT.append(SPOOL.remove)
os.register_at_fork(after_in_child=lambda: Spool.__init__(SPOOL))
