from pathlib import Path
from typing import Annotated, Any

import typer

from .. import plots
from ..common.messages import printable
from ..kernels import Preprocess
from .sources import with_source_options


@with_source_options
def show(
    path: Annotated[Path, typer.Argument(help="A source of images, or a store.")],
    out: Annotated[Path, typer.Option(help="The picture: .png, .jpg, .webp, .pdf or .svg.")],
    source_options: dict[str, Any],
    model: Annotated[str | None, typer.Option(help="A VAE, to show its reconstructions.")] = None,
    rows: Annotated[
        int | None, typer.Option(help="Of the grid.", show_default="10 classes, or as suits")
    ] = None,
    columns: Annotated[int, typer.Option(help="Of the grid.")] = 10,
    cutout: Annotated[int, typer.Option(min=0, max=2**14, help="The side of a black square.")] = 0,
    crop_padding: Annotated[int, typer.Option(min=0, max=2**14, help="The largest shift.")] = 0,
    mirror: Annotated[bool, typer.Option("--mirror", help="Mirror half of the images.")] = False,
    seed: Annotated[int, typer.Option(help="Picks the samples.")] = 0,
) -> None:
    """Draw a source's samples, a model's reconstructions of them, or a store's latents."""
    augmentation = cutout, crop_padding, mirror
    plots.show(
        path,
        out,
        model=model,
        transform=Preprocess(0.0, 1.0, *augmentation) if any(augmentation) else None,
        rows=rows,
        columns=columns,
        seed=seed,
        **source_options,
    )
    typer.echo(f"Wrote {printable(out)}")
