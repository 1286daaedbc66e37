"""Launching the Triton kernel, directly or where torch.compile can see it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import triton

from ...common.tensors import as_tensor
from ..call import Call
from ..checks import checked_call
from ..memory import result_layout
from .triton_kernel import preprocess_kernel

INTERPRETED = not isinstance(preprocess_kernel, triton.JITFunction)
_BLOCK = 128  # a part for each thread of four warps
_GROUP = 4
_MAX_IMAGE_ELEMENTS = 2**31 - 4096


def run(call: Call, out: torch.Tensor) -> None:
    """Write the result into `out`, on a GPU or in Triton's interpreter."""
    if not (out.is_cuda or INTERPRETED):
        raise RuntimeError(
            f"preprocess: the triton backend needs images on a GPU, not on {out.device}, "
            "unless TRITON_INTERPRET=1 is set"
        )
    with torch.cuda.device_of(out):
        for grid, arguments in launches(call, out):
            preprocess_kernel[grid](**arguments)


def launches(call: Call, out: torch.Tensor) -> Iterator[tuple[tuple[int], dict[str, Any]]]:
    """Yield the kernel's grid and arguments, for four channels at a time."""
    if out.numel() == 0:
        return
    images = as_tensor(call.images)
    images = images if images.ndim == 4 else images[None]
    count, height, width, channels = images.shape
    if height * width * channels > _MAX_IMAGE_ELEMENTS:
        raise ValueError("preprocess: the triton backend takes images of under 2**31 bytes each")
    _, row_stride, pixel_stride, channel_stride = images.stride()
    channels_last = call.channels_last and channels > 1
    spread = int(channels) if channels_last and channels <= _GROUP else 1
    lanes = 16 // out.element_size()
    if width * spread % lanes or (channels_last and spread == 1):
        lanes = 1
    source = 0
    if lanes > 1 and row_stride % 4 == 0:
        if pixel_stride == channels <= _GROUP and (channel_stride == 1 or channels == 1):
            source = 1
        elif pixel_stride == spread == 1 and channel_stride % 4 == 0:
            source = 2
    blocks = (height * width * spread // lanes + _BLOCK - 1) // _BLOCK
    constants = np.frombuffer(call.constants, np.float32).reshape(3, -1)

    for first in range(0, channels, _GROUP):
        group = constants[:, first : first + _GROUP]
        numbers = {
            f"{name}{c}": float(values[c % len(values)])
            for name, values in zip(("offset", "gain", "fill"), group, strict=True)
            for c in range(_GROUP)
        }
        yield (
            (count * blocks,),
            {
                "images": images,
                "out": out,
                # torch.compile wants a tensor for every pointer, used or not.
                "boxes": images if call.boxes is None else call.boxes,
                "shifts": images if call.shifts is None else call.shifts,
                "flips": images if call.flips is None else call.flips,
                "height": height,
                "width": width,
                "channels": channels,
                "first_channel": first,
                "blocks_per_image": blocks,
                "image_stride": images.stride(0),
                "row_stride": row_stride,
                "pixel_stride": pixel_stride,
                "channel_stride": channel_stride,
                **numbers,
                "BOXES": call.boxes is not None,
                "SHIFTS": call.shifts is not None,
                "FLIPS": call.flips is not None,
                "GROUP": group.shape[1],
                "SPREAD": spread,
                "CHANNELS_LAST": bool(channels_last),
                "SOURCE": source,
                "LANES": lanes,
                "BLOCK": _BLOCK,
            },
        )


@torch.library.triton_op("pylatent::preprocess_triton", mutates_args=())
def _operator(
    images: torch.Tensor,
    mean: Sequence[float],
    std: Sequence[float],
    max_value: float,
    fill: Sequence[float] | None,
    boxes: torch.Tensor | None,
    shifts: torch.Tensor | None,
    flips: torch.Tensor | None,
    dtype: torch.dtype,
    channels_last: bool,
) -> torch.Tensor:
    scaling = mean, std, max_value, "mean" if fill is None else fill
    call = checked_call(images, scaling, (boxes, shifts, flips), channels_last)
    out = images.new_empty_strided(*result_layout(images, channels_last), dtype=dtype)
    for grid, arguments in launches(call, out):
        torch.library.wrap_triton(preprocess_kernel)[grid](**arguments)
    return out
