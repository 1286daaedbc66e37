"""Ctrl-C in the `pylatent` command: status 130 and no traceback, from the first import on.

Both forms of the command import the package, and so torch, before any code of `cli` runs. The
package cannot put that off, since `import pylatent` must register its operators with torch.
"""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn


def exit_on_interrupt() -> None:
    """Make Ctrl-C end this process at once, if it is the command. Other programs are untouched."""
    # A shell starts background jobs with SIGINT ignored.
    if _is_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _exit)


@contextmanager
def unwind_on_interrupt() -> Iterator[None]:
    """Let the first Ctrl-C raise KeyboardInterrupt, so that the block cleans up, and then exit."""
    if signal.getsignal(signal.SIGINT) is not _exit:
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


def _is_command() -> bool:
    if sys.argv[:1] == ["-m"]:  # as it is while Python imports the module's package
        return sys.orig_argv[-len(sys.argv)] in ("pylatent", "-mpylatent")
    return bool(sys.argv) and Path(sys.argv[0]).name == "pylatent"


def _interrupt(*_: object) -> NoReturn:
    signal.signal(signal.SIGINT, _exit)
    raise KeyboardInterrupt


def _exit(*_: object) -> NoReturn:
    os._exit(130)  # a normal exit aborts if a thread is still inside torch
