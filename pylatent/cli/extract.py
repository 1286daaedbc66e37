from typing import Annotated, Any

import typer

from ..common.messages import counted, notes_in_summary, say
from .sources import (
    LATENTS_PANEL,
    MODEL_HELP,
    SOURCE_PANEL,
    Fields,
    GroupNorm,
    Normalize,
    Weights,
    option,
    with_source_options,
)
from .startup import long_job

_SKIPS_SHOWN = 20
_HARDWARE = "Hardware"


@with_source_options
def extract(
    context: typer.Context,
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE", help="A folder, file, URL or pattern of images, videos or episodes."
        ),
    ],
    model: Annotated[str, option("NAME", MODEL_HELP)],
    out: Annotated[
        str, option("FOLDER", "The store: a new or empty folder or URL, or one to update.")
    ],
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an existing store instead of updating it.")
    ] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Drop the stored rows of files that have gone.")
    ] = False,
    allow_skips: Annotated[
        bool, typer.Option("--allow-skips", help="Finish without the files that cannot be read.")
    ] = False,
    quiet: Annotated[bool, typer.Option("--quiet", help="Show no progress or summary.")] = False,
    devices: Annotated[
        str | None,
        option("LIST", "cpu, cuda or cuda:N, separated by commas.", "all GPUs, or cpu", _HARDWARE),
    ] = None,
    ray: Annotated[
        str | None, option("HOST:PORT", "Run on this Ray cluster.", panel=_HARDWARE)
    ] = None,
    share: Annotated[
        str | None,
        option(
            "RANK/RANKS",
            "This process's part of a job that several run, such as 3/8.",
            "set by torchrun or Slurm",
            _HARDWARE,
        ),
    ] = None,
    batch_size: Annotated[
        int | None, option("N", "Number of images encoded at once.", "tuned on a GPU", _HARDWARE)
    ] = None,
    compile: Annotated[
        bool,
        typer.Option(
            "--compile",
            help="Run the model through torch.compile, which takes a minute or so to start.",
            rich_help_panel=_HARDWARE,
        ),
    ] = False,
    precision: Annotated[
        str,
        option("NAME", "The precision to encode in: fp32, tf32, fp16, bf16.", panel=LATENTS_PANEL),
    ] = "fp32",
    store_dtype: Annotated[
        str, option("NAME", "The type to store: float32, float16.", panel=LATENTS_PANEL)
    ] = "float32",
    fields: Fields = None,
    normalize: Normalize = None,
    views: Annotated[
        str | None,
        option(
            "LIST",
            "Store augmented views of each image too. Give their total number, or a list of: "
            "mirror, cutout, mirror+cutout, random.",
            panel=LATENTS_PANEL,
        ),
    ] = None,
    cutout: Annotated[
        int | None,
        option(
            "PIXELS", "The side of the views' black square.", "1/4 of the image's", LATENTS_PANEL
        ),
    ] = None,
    seed: Annotated[int, option("N", "The random seed of the views.", panel=LATENTS_PANEL)] = 0,
    weights: Weights = None,
    group_norm: GroupNorm = None,
    action_order: Annotated[
        str | None,
        option(
            "NAME",
            "Whether a rollout's frame t or action t came first: frame-first, action-first.",
            "detected",
            SOURCE_PANEL,
        ),
    ] = None,
    *,
    source_options: dict[str, Any],
) -> None:
    """Encode every image of SOURCE into a store. Run it again to resume or update."""
    if not quiet:
        context.with_resource(notes_in_summary())
    with long_job(quiet, resumable=True):
        from ..extraction import extract
        from ..store.summary import describe_run

        store = extract(**context.params)  # whose keywords are the options
    run = store.manifest["runs"][-1]
    if dropped := run["inputs_dropped"]:
        say(f"Dropped the rows of {counted(dropped, 'input')} that the source has lost.", err=True)
    skips = list(store.manifest["failures"].values())
    if len(skips) > _SKIPS_SHOWN:
        skips[_SKIPS_SHOWN:] = [f"{len(skips) - _SKIPS_SHOWN:,} more, listed in manifest.json"]
    for skip in skips:
        say(f"{'skipped' if allow_skips else 'failed in another share'}: {skip}", err=True)
    if not quiet:
        say(*describe_run(store, out, run))
