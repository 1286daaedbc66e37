"""The progress bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich import progress
from rich.console import Console


@contextmanager
def progress_bar(frames: int, quiet: bool) -> Iterator[Callable[[int], None]]:
    """Gives a function that counts frames. Drawn on standard error, if that is a terminal."""
    console = Console(stderr=True)
    bar = progress.Progress(
        progress.TextColumn("Encoding"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("frames"),
        progress.TimeRemainingColumn(),
        console=console,
        refresh_per_second=4,
        transient=True,
        disable=quiet or not (console.is_terminal or console.is_jupyter),
    )
    with bar:
        yield partial(bar.advance, bar.add_task("", total=frames))
