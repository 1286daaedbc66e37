"""`preprocess`, the public face of the fused operation."""

from typing import Literal

import torch

from ..common.tensors import Images, PerChannel, is_traced
from .call import PerImage
from .checks import check_output_format
from .direct import run_directly
from .operators import run_traced


def preprocess(
    images: Images,
    mean: PerChannel = 0.0,
    std: PerChannel = 1.0,
    max_value: float | None = None,
    boxes: PerImage | None = None,
    fill: PerChannel | Literal["mean"] = 0,
    shifts: PerImage | None = None,
    flips: PerImage | None = None,
    dtype: torch.dtype = torch.float32,
    memory_format: torch.memory_format = torch.contiguous_format,
    out: torch.Tensor | None = None,
    backend: str = "auto",
) -> torch.Tensor:
    """Turn uint8 (N, H, W, C) or (H, W, C) into normalised (N, C, H, W) or (C, H, W), in one pass.

    Args:
        images: torch or NumPy, with any strides. A shape that looks channels-first is refused,
            unless there is one mean for each channel.
        mean, std: a number or one a channel. The result is (v / max_value - mean) / std.
        max_value: 255 unless given. With it given, float32 images are taken too.
        boxes: integer (N, 4) top, left, bottom, right; half-open and clipped. Set to `fill`.
        fill: a pixel value or colour, before normalising; "mean" gives zeros.
        shifts: integer (N, 2). Pixel (y, x) comes from (y + dy, x + dx), or is `fill` off the edge.
        flips: (N,) flags that mirror left to right. The order is shift, flip, box.
        out: a tensor to write into, of the result's shape, `dtype` and `memory_format`.
        backend: "auto", or the one to run: "reference", "cpu", "cuda" or "triton".
    """
    check_output_format(dtype, memory_format)
    # An operator's dispatch costs more than a small frame does, so only tracers go through one.
    return (run_traced if is_traced() else run_directly)(
        images, mean, std, max_value, fill, boxes, shifts, flips,
        dtype, memory_format == torch.channels_last, backend, out,
    )  # fmt: skip
