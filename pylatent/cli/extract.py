import os
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import extraction
from ..common.messages import counted, notes_in_summary, say
from ..extraction.distributed.shares import find_share
from ..models.inference.precision import PRECISIONS
from ..store import Store
from ..store.summary import findings
from .sources import with_source_options

_SKIPS_SHOWN = 20


def _option(panel: str, help: str, default: str | bool = True) -> object:
    return typer.Option(help=help, show_default=default, rich_help_panel=panel)


@with_source_options
def extract(
    context: typer.Context,
    source: Annotated[Path, typer.Argument(help="A folder or file of images or rollouts.")],
    model: Annotated[
        str,
        typer.Option(
            help="A checkpoint, a model's folder, taskonomy:TASK, timm:NAME or diffusers:NAME."
        ),
    ],
    out: Annotated[Path, typer.Option(help="The store: a new or empty folder, or one to update.")],
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Start an existing store afresh.")
    ] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Drop the stored rows of files that have gone.")
    ] = False,
    allow_skips: Annotated[
        bool, typer.Option("--allow-skips", help="Finish without the inputs that cannot be read.")
    ] = False,
    quiet: Annotated[bool, typer.Option("--quiet", help="No progress bar or summary.")] = False,
    devices: Annotated[
        str | None, _option("Hardware", "cpu, cuda or cuda:N, with commas.", "all GPUs, or cpu")
    ] = None,
    ray: Annotated[str | None, _option("Hardware", "Run on the Ray cluster at HOST:PORT.")] = None,
    share: Annotated[
        str | None, _option("Hardware", "This process's RANK/RANKS.", "torchrun's or Slurm's")
    ] = None,
    batch_size: Annotated[
        int | None, _option("Hardware", "Frames encoded at once.", "the model's")
    ] = None,
    precision: Annotated[str, _option("Latents", f"{', '.join(PRECISIONS)}.")] = "fp32",
    store_dtype: Annotated[str, _option("Latents", "float32 or float16.")] = "float32",
    weights: Annotated[
        str | None, _option("Latents", "A folder or base URL with Taskonomy's files.")
    ] = None,
    group_norm: Annotated[
        bool | None, _option("Latents", "Taskonomy's and FCN5's last layer.", "on")
    ] = None,
    views: Annotated[
        str | None,
        _option("Latents", "Views to add (mirror, cutout, mirror+cutout, random), or a count."),
    ] = None,
    cutout: Annotated[
        int | None, _option("Latents", "The side of the views' square.", "a quarter of the image's")
    ] = None,
    seed: Annotated[int, _option("Latents", "For the views.")] = 0,
    action_order: Annotated[
        str | None,
        _option(
            "Reading the source",
            "frame-first or action-first: which of frame t and action t came first.",
            "by the layout",
        ),
    ] = None,
    *,
    source_options: dict[str, Any],
) -> None:
    """Encode every image of SOURCE into a store. Run it again to resume or update."""
    if not quiet:
        context.with_resource(notes_in_summary())
    try:
        store = extraction.extract(**context.params)  # whose keywords are the options
    except KeyboardInterrupt:
        typer.echo("Interrupted. Run it again, without --overwrite, to resume.", err=True)
        os._exit(130)  # a normal exit aborts if a thread is still inside torch
    own_share = str(find_share(share))
    run = [run for run in store.manifest["runs"] if run["settings"]["share"] == own_share][-1]
    if dropped := run["inputs_dropped"]:
        typer.echo(
            f"Dropped the rows of {counted(dropped, 'input')} that the source has lost.", err=True
        )
    skips = list(store.manifest["failures"].values())
    if len(skips) > _SKIPS_SHOWN:
        skips[_SKIPS_SHOWN:] = [f"{len(skips) - _SKIPS_SHOWN:,} more, listed in manifest.json"]
    for skip in skips:
        title = "skipped" if allow_skips else "failed in another share"
        say(f"{title}: {skip}", err=True)
    if not quiet:
        lines = [_contents(store, str(out), own_share), *findings(store)]
        say(*lines, *_work(run).splitlines())


def _contents(store: Store, name: str, share: str) -> str:
    if not store.manifest["complete"]:
        return f"Share {share} is stored. {name} stays unfinished until all the others are too."
    fields = ", ".join(
        f"{field} {store[field].shape}" for field in store.fields + store.label_fields
    )
    rows = counted(len(store), "image")
    if store.has_episodes:
        rows = f"{counted(len(store), 'frame')} of {counted(store.manifest['episodes'], 'episode')}"
    return f"{name} holds {rows}: {fields}"


def _work(run: dict[str, Any]) -> str:
    frames, seconds, settings = run["frames_encoded"], run["seconds"], run["settings"]
    if not frames:
        return "Nothing needed encoding."
    stages = ", ".join(f"{stage} {time:.2f} s" for stage, time in run["stage_seconds"].items())
    rate = f"{frames / seconds:,.{0 if frames > 100 * seconds else 2}f}"
    where = ",".join(settings["devices"]) + (" under Ray" if settings["ray"] else "")
    return (
        f"Encoded {counted(frames, 'frame')} in {seconds:.2f} s: {rate} frames/s\n"
        f"On {where} in {settings['precision']}, "
        f"within {run['error_from_float32']:.1e} of the plain float32 model\n"
        f"Time by stage (they overlap): {stages}"
    )
