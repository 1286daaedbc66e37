from typing import Annotated

import typer

from ..common.messages import counted, say
from .sources import option


def export(
    store: Annotated[str, typer.Argument(metavar="STORE", help="A finished store, or its URL.")],
    to: Annotated[str, option("FORMAT", "The format to write: npz, npy, parquet.")],
    out: Annotated[
        str, option("PATH", "A new or empty folder; for parquet, a new file. It may be a URL.")
    ],
) -> None:
    """Write a store's latents as files that other tools read."""
    from ..store import exporting, open_store, summary

    opened = open_store(store)
    exporting.export(opened, to, out)
    say(f"Exported {counted(len(opened), summary.row_noun(opened))} to {out}")
