from pathlib import Path
from typing import Annotated

import typer

from .. import extraction
from ..store import Store


def extract(
    source: Annotated[Path, typer.Argument(help="A folder of rollouts, or one .npz file.")],
    model: Annotated[Path, typer.Option(help="A checkpoint, or a folder with a model.pt.")],
    out: Annotated[Path, typer.Option(help="The store: a new or empty folder, or one to update.")],
    batch_size: Annotated[
        int | None, typer.Option(help="Frames encoded at once.", show_default="the model's")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Start an existing store afresh.")
    ] = False,
    allow_skips: Annotated[
        bool, typer.Option("--allow-skips", help="Finish without the inputs that cannot be read.")
    ] = False,
    quiet: Annotated[bool, typer.Option("--quiet", help="No progress bar or summary.")] = False,
) -> None:
    """Encode every frame of SOURCE into a store. Run it again to resume or update."""
    store = extraction.extract(
        source,
        model,
        out,
        batch_size=batch_size,
        overwrite=overwrite,
        allow_skips=allow_skips,
        quiet=quiet,
    )
    for failure in store.manifest["failures"].values():
        typer.echo(f"skipped: {failure}", err=True)
    if not quiet:
        typer.echo(summary(store, typer.format_filename(out)))


def summary(store: Store, name: str) -> str:
    run = store.manifest["runs"][-1]
    frames, seconds = run["frames_encoded"], run["seconds"]
    fields = ", ".join(f"{field} {store[field].shape}" for field in store.fields)
    episodes = f"{len(store.episodes):,} episode{'s' * (len(store.episodes) != 1)}"
    holds = f"{name} holds {len(store):,} frames of {episodes}: {fields}"
    if not frames:
        return f"{holds}\nNothing needed encoding."
    stages = ", ".join(f"{stage} {time:.2f} s" for stage, time in run["stage_seconds"].items())
    return (
        f"{holds}\n"
        f"Encoded {frames:,} frames in {seconds:.2f} s: {frames / seconds:,.0f} frames/s\n"
        f"Time by stage (they overlap): {stages}"
    )
