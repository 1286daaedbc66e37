from pathlib import Path
from typing import Annotated, Any

import typer

from ..common.messages import say
from .sources import option, with_source_options
from .startup import long_job


@with_source_options
def train(
    context: typer.Context,
    source: Annotated[
        Path,
        typer.Argument(metavar="SOURCE", help="Images or rollouts: a path, a URL or a pattern."),
    ],
    out: Annotated[Path, option("FOLDER", "The model's folder: a new one, or one to resume.")],
    source_options: dict[str, Any],
    arch: Annotated[str, option("NAME", "The architecture: burgess, world-models.")] = "burgess",
    latent_size: Annotated[int, option("N", "Number of dimensions of the latent.")] = 32,
    epochs: Annotated[
        int, option("N", "Total number of epochs, including those already trained.")
    ] = 20,
    batch_size: Annotated[int, option("N", "Number of images in each step.")] = 64,
    lr: Annotated[float, option("X", "Adam's learning rate.")] = 1e-3,
    beta: Annotated[float, option("X", "The weight of the KL term in the loss.")] = 1.0,
    cutout: Annotated[
        int, option("PIXELS", "Black out a square with this side in each input.")
    ] = 0,
    validation: Annotated[float, option("X", "Fraction of the images to validate on.")] = 0.05,
    snapshot_every: Annotated[
        int, option("N", "Keep a copy of the model every N epochs; 0 for none.")
    ] = 10,
    seed: Annotated[int, option("N", "The seed of everything random.")] = 0,
    device: Annotated[
        str | None, option("NAME", "cpu, cuda or cuda:N.", "a GPU if there is one")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Start again, replacing the folder's model.")
    ] = False,
    quiet: Annotated[bool, typer.Option("--quiet", help="Show no progress or losses.")] = False,
) -> None:
    """Train a beta-VAE on SOURCE. Run it again to resume, or to train further."""
    with long_job(quiet, resumable=True, rerun="it again without --overwrite"):
        from ..training import train

        # The options are the function's keywords. Those that were not given keep its defaults.
        train(**{name: value for name, value in context.params.items() if value not in (None, ())})
    if not quiet:
        say(f"The model is in {out}")
