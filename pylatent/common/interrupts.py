"""Stopping a long job on SIGINT or SIGTERM, in time for it to store its work."""

import _thread
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

# Slurm and Kubernetes kill a job 30 s after its SIGTERM, and a process is to be gone in 20.
STORING_SECONDS = 12.0
EXIT_SECONDS = 18.0

# What must be done even by an exit that skips Python's own clean-up. None may wait for a lock.
BEFORE_EXIT: list[Callable[[], None]] = []


class Terminated(SystemExit, KeyboardInterrupt):
    """SIGTERM has come. It cleans up as Ctrl-C does, and then exits with status 143."""


def exit_now(status: int) -> NoReturn:
    """End the process without waiting for its threads. A signal handler may do this."""
    try:
        for clean_up in BEFORE_EXIT:
            clean_up()
    finally:
        os._exit(status)


def exit_later(end: Callable[[], object]) -> None:
    """Call `end` if the process is still there after EXIT_SECONDS. A signal handler may do this."""

    def wait() -> None:
        time.sleep(EXIT_SECONDS)
        end()

    _thread.start_new_thread(wait, ())  # `threading` takes locks that the caller may be holding


@contextmanager
def raising_on_sigterm() -> Iterator[None]:
    """Let SIGTERM raise `Terminated` within the block, if it would otherwise kill the process."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _terminate)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is _terminate:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _terminate(number: int, _: object) -> NoReturn:
    signal.signal(number, signal.SIG_DFL)
    exit_later(lambda: exit_now(128 + number))  # a normal exit waits for the batches under way
    raise Terminated(128 + number)
