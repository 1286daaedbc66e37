"""Kills, full disks and pauses at a process's storage operations. They cannot be undone."""

import asyncio
import errno
import os
import random
import signal
import stat
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import fsspec

_PAUSE_CHANCE = 0.12
_WRITES = {"os.rename": "rename", "os.remove": "delete", "os.rmdir": "delete", "os.mkdir": "mkdir"}
_S3_WRITES = "put_", "copy_", "delete_", "complete_"


class Sabotage(NamedTuple):
    """What happens to one process. Its writes, renames and deletes are counted from 0."""

    kill_at: int | None = None
    full_from: int | None = None
    pause_seconds: float = 0.0  # the mean length of a pause
    seed: int = 0


def inject(sabotage: Sabotage, store: str, report: Callable[[], object]) -> None:
    """Watch what this process does to a store. `report` is called when a fault strikes."""
    injector = _Injector(sabotage, report)
    if "://" in store:
        _watch_s3(injector)
    else:
        _watch_disk(injector, store)


class _Injector:
    def __init__(self, sabotage: Sabotage, report: Callable[[], object]) -> None:
        self._sabotage, self._report = sabotage, report
        self._draws, self._writes, self._lock = random.Random(sabotage.seed), -1, threading.Lock()

    def write(self, needs_space: bool, tear: Callable[[], None] = lambda: None) -> None:
        kill_at, full_from, *_ = self._sabotage
        with self._lock:
            self._writes += 1
            is_killed = self._writes == kill_at
            if is_killed or (needs_space and full_from is not None and self._writes >= full_from):
                self._report()
                tear()
                if is_killed:
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def pause(self) -> float:
        is_paused = self._draws.random() < _PAUSE_CHANCE
        # Mostly short, and now and then as long as another job's whole run.
        return is_paused * self._sabotage.pause_seconds * self._draws.expovariate(1) ** 2 / 2


def _watch_disk(injector: _Injector, store: str) -> None:
    """Python's audit events show each operation, whichever code makes it."""

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        is_watched = event in _WRITES or event in ("open", "os.scandir", "os.listdir")
        if not (is_watched and str(arguments[0]).startswith(store)):
            return
        time.sleep(injector.pause())
        if event == "open" and arguments[2] & os.O_CREAT:
            injector.write(needs_space=True)
        elif event in _WRITES and not (event == "os.mkdir" and Path(arguments[0]).exists()):
            injector.write(needs_space=_WRITES[event] != "delete")

    def on_sync(descriptor: int) -> None:
        """The disk itself is not waited for, since a process's death does not lose its cache."""
        if stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
            injector.write(True, tear=lambda: os.ftruncate(descriptor, status.st_size // 2))
        else:
            injector.write(needs_space=False)  # just after a rename

    sys.addaudithook(on_event)
    os.fsync = on_sync  # type: ignore[assignment]


def _watch_s3(injector: _Injector) -> None:
    driver = fsspec.get_filesystem_class("s3")
    call = driver._call_s3

    async def watched(self: Any, method: str, *arguments: Any, **options: Any) -> Any:
        await asyncio.sleep(injector.pause())
        if is_write := method.startswith(_S3_WRITES):
            injector.write(needs_space=False)
        result = await call(self, method, *arguments, **options)
        if is_write:
            injector.write(needs_space=False)
        return result

    driver._call_s3 = watched
