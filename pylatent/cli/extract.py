import os
from pathlib import Path
from typing import Annotated

import typer

from .. import extraction
from ..models.precision import PRECISIONS
from ..store import Store


def extract(
    source: Annotated[Path, typer.Argument(help="A folder of rollouts, or one .npz file.")],
    model: Annotated[Path, typer.Option(help="A checkpoint, or a folder with a model.pt.")],
    out: Annotated[Path, typer.Option(help="The store: a new or empty folder, or one to update.")],
    devices: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="a GPU if there is one")
    ] = None,
    precision: Annotated[str, typer.Option(help=f"{', '.join(PRECISIONS)}.")] = "fp32",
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
    try:
        store = extraction.extract(
            source,
            model,
            out,
            devices=devices,
            precision=precision,
            batch_size=batch_size,
            overwrite=overwrite,
            allow_skips=allow_skips,
            quiet=quiet,
        )
    except KeyboardInterrupt:
        typer.echo("Interrupted. Run it again, without --overwrite, to resume.", err=True)
        os._exit(130)  # a normal exit aborts if a thread is still inside torch
    if dropped := store.manifest["runs"][-1]["inputs_dropped"]:
        typer.echo(
            f"Dropped the rows of {_count(dropped, 'input')} that the source has lost.", err=True
        )
    for failure in store.manifest["failures"].values():
        typer.echo(f"skipped: {failure}", err=True)
    if not quiet:
        typer.echo(summary(store, typer.format_filename(out)))


def summary(store: Store, name: str) -> str:
    run = store.manifest["runs"][-1]
    frames, seconds = run["frames_encoded"], run["seconds"]
    fields = ", ".join(f"{field} {store[field].shape}" for field in store.fields)
    episodes = _count(store.manifest["episodes"], "episode")
    holds = f"{name} holds {len(store):,} frames of {episodes}: {fields}"
    if not frames:
        return f"{holds}\nNothing needed encoding."
    stages = ", ".join(f"{stage} {time:.2f} s" for stage, time in run["stage_seconds"].items())
    check = f"On {run['settings']['device']} in {run['settings']['precision']}"
    if "error_from_float32" in run:
        check += f", within {run['error_from_float32']:.1e} of the plain float32 model"
    return (
        f"{holds}\n"
        f"Encoded {frames:,} frames in {seconds:.2f} s: {frames / seconds:,.0f} frames/s\n"
        f"{check}\n"
        f"Time by stage (they overlap): {stages}"
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
