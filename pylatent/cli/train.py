from pathlib import Path
from typing import Annotated, Any

import typer

from .. import training
from ..common.messages import printable
from ..training.setup import ARCHITECTURES
from .sources import with_source_options


@with_source_options
def train(
    source: Annotated[Path, typer.Argument(help="The images or rollouts.")],
    out: Annotated[Path, typer.Option(help="The model's folder: a new one, or one to resume.")],
    source_options: dict[str, Any],
    arch: Annotated[str, typer.Option(help=f"{' or '.join(ARCHITECTURES)}.")] = "burgess",
    latent_size: Annotated[int, typer.Option(help="The dimensions of z.")] = 32,
    epochs: Annotated[int, typer.Option(help="In all, with those already done.")] = 20,
    batch_size: Annotated[int, typer.Option(help="Images in each step.")] = 64,
    lr: Annotated[float, typer.Option(help="Adam's learning rate.")] = 1e-3,
    beta: Annotated[float, typer.Option(help="The weight of the KL.")] = 1.0,
    cutout: Annotated[int, typer.Option(help="The side of a black square on each input.")] = 0,
    validation: Annotated[float, typer.Option(help="The share of images held out.")] = 0.05,
    snapshot_every: Annotated[int, typer.Option(help="In epochs; 0 for none.")] = 10,
    seed: Annotated[int, typer.Option(help="Decides all that is random.")] = 0,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="a GPU if there is one")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Start afresh, in place of the folder's model.")
    ] = False,
    quiet: Annotated[bool, typer.Option("--quiet", help="No progress bar or losses.")] = False,
) -> None:
    """Train a beta-VAE on SOURCE. Run it again to resume, or to train further."""
    try:
        training.train(
            source,
            out,
            arch=arch,
            latent_size=latent_size,
            epochs=epochs,
            batch_size=batch_size,
            lr=lr,
            beta=beta,
            cutout=cutout,
            validation=validation,
            snapshot_every=snapshot_every,
            seed=seed,
            device=device,
            overwrite=overwrite,
            quiet=quiet,
            **source_options,
        )
    except KeyboardInterrupt:
        typer.echo("Interrupted. Run it again, without --overwrite, to resume.", err=True)
        raise typer.Exit(130) from None
    if not quiet:
        typer.echo(f"The model is in {printable(out)}")
