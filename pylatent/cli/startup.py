"""Running a command so that Ctrl-C or SIGTERM ends it soon and with no traceback, at any moment."""

import atexit
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from ..common.collector import collector_paused
from ..common.interrupts import exit_later, exit_now

_USUAL_HANDLERS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
# A launcher may pass on a signal that the command has just had from the system too.
_ECHO_SECONDS = 0.25

_first: tuple[int, float] | None = None  # the signal that came, and when
_can_clean_up = True
_parting_words = ""


@contextmanager
def quiet_interrupts() -> Iterator[None]:
    """Let the first signal raise KeyboardInterrupt, so that the block cleans up, and then exit."""
    # A shell starts background jobs with SIGINT ignored.
    usual = {n: handler for n, handler in _USUAL_HANDLERS.items() if signal.getsignal(n) is handler}
    report = sys.unraisablehook
    # Python prints and then drops an exception that is raised in a finalizer.
    sys.unraisablehook = lambda event: (
        _exit() if event.exc_type is KeyboardInterrupt else report(event)
    )
    for number in usual:
        signal.signal(number, _interrupt)
    try:
        yield
    finally:
        for number in usual:
            signal.signal(number, _exit)
        # Not by the exception's type: libraries turn KeyboardInterrupt into errors of their own.
        if _first:
            _exit()
        for number, handler in usual.items():
            atexit.register(signal.signal, number, _exit)  # the last to register runs first
            signal.signal(number, handler)


def load_torch() -> None:
    """Import torch, and show that it is under way, since it takes seconds."""
    global _can_clean_up
    from ..common.progress import status

    with status("Loading PyTorch"), collector_paused():
        # A KeyboardInterrupt inside torch's import can be swallowed, or abort the process.
        _can_clean_up = False
        try:
            import torch  # noqa: F401
        finally:
            _can_clean_up = True


@contextmanager
def long_job(
    quiet: bool, resumable: bool = False, rerun: str = "the same command again"
) -> Iterator[None]:
    """Import torch, and report progress within the block even without a terminal.

    If a signal ends a `resumable` job, the user is told to run `rerun`.
    """
    global _parting_words
    from ..common.progress import reporting_progress

    _parting_words = f"Interrupted. Run {rerun} to resume.\n" if resumable else ""
    try:
        with reporting_progress(quiet):
            load_torch()
            yield
    finally:
        if not _first:
            _parting_words = ""


def _interrupt(number: int, _: object) -> None:
    global _first
    if _first:
        if time.monotonic() - _first[1] > _ECHO_SECONDS:
            _exit()
        return
    _first = number, time.monotonic()
    if not _can_clean_up:
        _exit()
    exit_later(_exit)
    raise KeyboardInterrupt


def _exit(number: int = signal.SIGINT, _: object = None) -> NoReturn:
    with suppress(OSError):
        os.write(2, _parting_words.encode())
    # A normal exit waits for the encoder's threads, or aborts if one is still inside torch.
    exit_now(128 + (_first[0] if _first else number))
