"""Ctrl-C in the `pylatent` command: status 130 and no traceback, at any moment."""

import atexit
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn


@contextmanager
def quiet_interrupts() -> Iterator[None]:
    """Let the first Ctrl-C raise KeyboardInterrupt, so that the block cleans up, and then exit."""
    # A shell starts background jobs with SIGINT ignored.
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    report = sys.unraisablehook
    # Python prints and then drops an exception that is raised in a finalizer.
    sys.unraisablehook = lambda event: (
        _exit() if event.exc_type is KeyboardInterrupt else report(event)
    )
    signal.signal(signal.SIGINT, _interrupt)
    try:
        yield
    finally:
        # Not by the exception's type: libraries turn KeyboardInterrupt into errors of their own.
        if signal.signal(signal.SIGINT, _exit) is _exit:
            _exit()
        atexit.register(signal.signal, signal.SIGINT, _exit)  # the last to register runs first
        signal.signal(signal.SIGINT, signal.default_int_handler)


@contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """Make Ctrl-C exit at once within the block, which has nothing to clean up."""
    is_command = signal.getsignal(signal.SIGINT) is _interrupt
    if is_command:
        signal.signal(signal.SIGINT, _exit)
    try:
        yield
    finally:
        if is_command:
            signal.signal(signal.SIGINT, _interrupt)


def _interrupt(*_: object) -> NoReturn:
    signal.signal(signal.SIGINT, _exit)
    raise KeyboardInterrupt


def _exit(*_: object) -> NoReturn:
    os._exit(130)  # a normal exit aborts if a thread is still inside torch
