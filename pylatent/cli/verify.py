from typing import Annotated

import typer

from ..common.messages import say
from .sources import option
from .startup import long_job


def verify(
    store: Annotated[str, typer.Argument(metavar="STORE", help="The store to check.")],
    source: Annotated[
        str | None, option("PATH", "Where its source is now.", "where it was")
    ] = None,
    model: Annotated[str | None, option("NAME", "Where its model is now.", "where it was")] = None,
    sample: Annotated[
        int, typer.Option(min=0, metavar="N", help="Number of rows to encode again and compare.")
    ] = 32,
    quiet: Annotated[bool, typer.Option("--quiet", help="Show no progress.")] = False,
) -> None:
    """Check that a store is undamaged, and has one row for each image of its source."""
    with long_job(quiet):
        from ..extraction import verify

        say(*verify(store, source, model, sample=sample))
