from pathlib import Path
from typing import Annotated

import typer

from ..common.messages import say
from .sources import MODEL_HELP, Fields, GroupNorm, Normalize, Weights, option
from .startup import load_torch


def onnx(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)],
    out: Annotated[Path, option("FOLDER", "The folder for encoder.onnx and decoder.onnx.")],
    uint8: Annotated[
        bool, typer.Option("--uint8", help="Take uint8 NHWC pixels, not scaled float32 NCHW.")
    ] = False,
    max_value: Annotated[
        float, option("X", "With --uint8, the value of white. It is 1 for dSprites.")
    ] = 255,
    size: Annotated[
        str | None, option("HxW", "The images' size, such as 64 or 64x48.", "the model's")
    ] = None,
    fields: Fields = None,
    normalize: Normalize = None,
    weights: Weights = None,
    group_norm: GroupNorm = None,
) -> None:
    """Write MODEL as ONNX files that take any batch size."""
    load_torch()
    from ..models import export_onnx, load_model

    loaded = load_model(model, weights=weights, group_norm=group_norm).fitted(size)
    for file in export_onnx(
        loaded.with_outputs(fields, normalize), out, uint8=uint8, max_value=max_value
    ):
        say(f"Wrote {file}")
