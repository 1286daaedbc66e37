"""The progress bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich import progress
from rich.console import Console


@contextmanager
def progress_bar(
    title: str, total: int | None, unit: str, quiet: bool = False
) -> Iterator[Callable[[int], None]]:
    """Gives a function that counts. Drawn on standard error, if that is a terminal."""
    console = Console(stderr=True)
    counts = [progress.MofNCompleteColumn(), progress.TextColumn(unit)]
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        *([progress.DownloadColumn()] if unit == "bytes" else counts),
        progress.TimeRemainingColumn(),
        console=console,
        refresh_per_second=4,
        transient=True,
        disable=quiet or not (console.is_terminal or console.is_jupyter),
    )
    with bar:
        yield partial(bar.advance, bar.add_task(title, total=total))


@contextmanager
def status(text: str, quiet: bool = False) -> Iterator[None]:
    """Show what is going on during a step whose length is unknown."""
    with progress_bar(text, None, "", quiet):
        yield
