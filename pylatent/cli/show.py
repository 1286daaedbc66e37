from pathlib import Path
from typing import Annotated, Any

import typer

from ..common.messages import say
from .sources import option, with_source_options
from .startup import load_torch


def _pixels(help: str) -> Any:
    return typer.Option(min=0, max=2**14, metavar="PIXELS", help=help)


@with_source_options
def show(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A source of images, or a store.")],
    out: Annotated[Path, option("FILE", "The picture to write: .png, .jpg, .webp, .pdf or .svg.")],
    source_options: dict[str, Any],
    model: Annotated[
        str | None, option("NAME", "The VAE that reconstructs or decodes.", "a store's own")
    ] = None,
    kind: Annotated[
        str | None,
        option(
            "NAME", "A store's picture: decoded, episodes, neighbours, statistics.", "by its model"
        ),
    ] = None,
    source: Annotated[
        str | None, option("PATH", "A store's images, if they have moved.", "the manifest's")
    ] = None,
    rows: Annotated[
        int | None, option("N", "Number of rows in the grid.", "10 classes, or as many as suit")
    ] = None,
    columns: Annotated[
        int | None, option("N", "Number of columns in the grid.", "10, or fewer for a store")
    ] = None,
    cutout: Annotated[int, _pixels("Black out a square with this side in each image.")] = 0,
    crop_padding: Annotated[int, _pixels("Shift each image by up to this much.")] = 0,
    mirror: Annotated[bool, typer.Option("--mirror", help="Mirror half of the images.")] = False,
    seed: Annotated[int, option("N", "The random seed that picks the samples.")] = 0,
) -> None:
    """Draw a source's samples, a model's reconstructions of them, or a store's latents."""
    load_torch()
    from ..kernels import Preprocess
    from ..plots import show

    augmentation = cutout, crop_padding, mirror
    transform = Preprocess(0.0, 1.0, *augmentation) if any(augmentation) else None
    grid: dict[str, Any] = {"rows": rows, "columns": columns, "seed": seed}
    grid |= {"kind": kind, "source": source}
    show(path, out, model=model, transform=transform, **grid, **source_options)
    say(f"Wrote {out}")
