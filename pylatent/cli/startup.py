"""Starting a command so that Ctrl-C gives status 130 and no traceback, at any moment."""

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


def load_torch() -> None:
    """Import torch, and show that it is under way, since it takes seconds."""
    from ..common.progress import status

    with status("Loading PyTorch"):
        # A KeyboardInterrupt inside torch's import can be swallowed, or abort the process.
        is_command = signal.getsignal(signal.SIGINT) is _interrupt
        if is_command:
            signal.signal(signal.SIGINT, _exit)
        try:
            import torch  # noqa: F401
        finally:
            if is_command:
                signal.signal(signal.SIGINT, _interrupt)


@contextmanager
def long_job(quiet: bool, resumable: bool = False) -> Iterator[None]:
    """Import torch, and report progress within the block even without a terminal."""
    from ..common.progress import reporting_progress

    with reporting_progress(quiet):
        load_torch()
        try:
            yield
        except KeyboardInterrupt:
            if resumable:
                print("Interrupted. Run it again, without --overwrite, to resume.", file=sys.stderr)
            raise


def _interrupt(*_: object) -> NoReturn:
    signal.signal(signal.SIGINT, _exit)
    raise KeyboardInterrupt


def _exit(*_: object) -> NoReturn:
    os._exit(130)  # a normal exit aborts if a thread is still inside torch
