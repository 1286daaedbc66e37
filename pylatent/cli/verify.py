from pathlib import Path
from typing import Annotated

import typer

from .. import extraction
from ..common.messages import say


def verify(
    store: Annotated[Path, typer.Argument(help="A store.")],
    source: Annotated[
        Path | None, typer.Option(help="Its source.", show_default="where it was")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Its model.", show_default="the same")] = None,
    sample: Annotated[int, typer.Option(min=0, help="How many rows to encode again.")] = 32,
) -> None:
    """Prove that a store is sound, and holds every input of its source exactly once."""
    for line in extraction.verify(store, source, model, sample=sample):
        say(line)
