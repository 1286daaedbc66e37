from pathlib import Path
from typing import Annotated

import typer

from ..common.messages import printable
from ..models import export_onnx, load_model


def onnx(
    model: Annotated[str, typer.Argument(help="As for extract's --model.")],
    out: Annotated[Path, typer.Option(help="The folder for encoder.onnx and decoder.onnx.")],
    uint8: Annotated[
        bool, typer.Option("--uint8", help="Take uint8 NHWC pixels, not scaled float32 NCHW.")
    ] = False,
    max_value: Annotated[float, typer.Option(help="With --uint8: white. 1 for dSprites.")] = 255,
    size: Annotated[
        str | None, typer.Option(help="SIDE or HEIGHTxWIDTH.", show_default="the model's")
    ] = None,
    weights: Annotated[
        str | None, typer.Option(help="A folder or base URL with Taskonomy's files.")
    ] = None,
    group_norm: Annotated[
        bool | None, typer.Option(help="Taskonomy's and FCN5's last layer.", show_default="on")
    ] = None,
) -> None:
    """Write MODEL as ONNX files that take any batch size."""
    loaded = load_model(model, weights=weights, group_norm=group_norm).fitted(size)
    for file in export_onnx(loaded, out, uint8=uint8, max_value=max_value):
        typer.echo(f"Wrote {printable(file)}")
