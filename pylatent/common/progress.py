"""Progress on standard error: a spinner for a step of unknown length, or a bar.

A terminal or notebook shows all the steps under way in one display, whichever threads run them.
Anywhere else nothing is shown, unless the command line asks for plain lines.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from ..errors import printable
from .messages import say

_SECONDS_BETWEEN_LINES = 30

# A number, None if it is unknown, or a function that gives the latest estimate.
Total = int | Callable[[], int | None] | None

_lock = threading.RLock()
_steps: list["_Step"] = []  # those on display
_display: Live | None = None
_quiet_command: bool | None = None  # None, unless a command reports its progress


class _Step:
    """Something under way, and how far it has got. Without a unit, nothing is counted."""

    def __init__(self, title: str, total: Total, unit: str) -> None:
        self.title, self._total, self.unit, self.done = printable(title), total, unit, 0
        self.started = self.last_line = time.monotonic()
        self._spinner = Spinner("dots", Text(self.title))

    @property
    def total(self) -> int | None:
        return self._total() if callable(self._total) else self._total

    def counts(self) -> str:
        """Return how much is done, the rate and the time left."""
        scale, unit, digits = (1e6, "MB", 1) if self.unit == "bytes" else (1, self.unit, 0)
        amounts = [f"{n / scale:,.{digits}f}" for n in (self.done, self.total) if n is not None]
        text = f"{'/'.join(amounts)} {unit}"
        if self.done:
            rate = self.done / max(time.monotonic() - self.started, 1e-6)
            text += f", {rate / scale:,.{0 if rate >= 100 * scale else 2}f} {unit}/s"
            if self.total:
                text += f", {timedelta(seconds=round(max(self.total - self.done, 0) / rate))} left"
        return text

    def __str__(self) -> str:
        return f"{self.title}: {self.counts()}" if self.unit else self.title

    def __rich__(self) -> Spinner | Table:
        if not self.unit:
            return self._spinner
        row = Table.grid(padding=(0, 1))
        row.add_row(Text(self.title), ProgressBar(self.total, self.done, 12), Text(self.counts()))
        return row


@contextmanager
def reporting_progress(quiet: bool) -> Iterator[None]:
    """Print plain lines within the block if there is no terminal; or if `quiet`, show nothing."""
    global _quiet_command
    before, _quiet_command = _quiet_command, quiet
    try:
        yield
    finally:
        _quiet_command = before


@contextmanager
def progress_bar(
    title: str, total: Total, unit: str, quiet: bool = False
) -> Iterator[Callable[[int], None]]:
    """Show a bar within the block. Yield a function that adds to the count of what is done."""
    step, quiet = _Step(title, total, unit), quiet or bool(_quiet_command)
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    is_drawn = not quiet and (console.is_interactive or console.is_jupyter)
    is_logged = not quiet and not is_drawn and _quiet_command is not None

    def advance(count: int) -> None:
        with _lock:
            step.done += count
            if is_logged and time.monotonic() - step.last_line >= _SECONDS_BETWEEN_LINES:
                step.last_line = time.monotonic()
                say(step, err=True)

    if is_drawn:
        with _drawn(step, console):
            yield advance
    else:
        if is_logged:
            with _lock:
                say(step, err=True)
        yield advance


def status(text: str, quiet: bool = False) -> AbstractContextManager[object]:
    """Show a spinner and `text` within the block, for a step of unknown length."""
    return progress_bar(text, None, "", quiet)


@contextmanager
def _drawn(step: _Step, console: Console) -> Iterator[None]:
    global _display
    with _lock:
        _steps.append(step)
        display = _display = _display or Live(
            console=console,
            get_renderable=lambda: Group(*_steps),
            refresh_per_second=8,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),  # or what is piped would go to standard error
        )
    try:
        with _lock:
            display.start()
            console.show_cursor(True)  # a process that is killed could not restore it
            display.refresh()
        yield
    finally:
        with _lock:
            if _steps == [step]:
                _display = None
                display.stop()
            _steps.remove(step)
