from pathlib import Path
from typing import Annotated

import typer

from ..common.messages import printable
from ..store import exporting, open_store


def export(
    store: Annotated[Path, typer.Argument(help="A finished store.")],
    to: Annotated[str, typer.Option(help=f"The format: {', '.join(exporting.FORMATS)}.")],
    out: Annotated[Path, typer.Option(help="A new or empty folder; for parquet, a new file.")],
) -> None:
    """Write a store in a layout that other tools read."""
    opened = open_store(store)
    exporting.export(opened, to, out)
    typer.echo(f"Exported {len(opened):,} frames to {printable(out)}")
