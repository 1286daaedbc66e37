"""One checked call of `preprocess`, as every backend receives it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy.typing as npt
import torch

from ..common.tensors import Images, PerChannel

PerImage = Sequence[Any] | torch.Tensor | npt.NDArray[Any]
Scaling = tuple[PerChannel, PerChannel, float, PerChannel | str]  # mean, std, max_value, fill
Geometry = tuple[PerImage | None, PerImage | None, PerImage | None]  # boxes, shifts, flips
NativeCall = tuple[int, tuple[int, ...], tuple[int, ...], bytes, int, int, int, int, int, bool]

# In the order of DType in csrc/preprocess/call.h.
OUTPUT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Call(NamedTuple):
    """Checked arguments. Boxes, shifts and flips are contiguous, and on the images' device.

    It is built without keywords, which would add a twentieth to the time of a small call.
    """

    images: Images  # (N, H, W, C), or (H, W, C), when the others may lack N too
    device: torch.device
    constants: bytes  # float32 (3, C): offset, gain, fill
    boxes: torch.Tensor | None  # int64 (N, 4)
    shifts: torch.Tensor | None  # int64 (N, 2)
    flips: torch.Tensor | None  # bool (N,)
    channels_last: bool


def memory_layout(images: Images) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """Return the address, NHWC shape and strides. A NumPy array's strides may be negative."""
    if isinstance(images, torch.Tensor):
        address, strides = images.data_ptr(), images.stride()
    else:
        address, strides = images.ctypes.data, images.strides
    if len(strides) == 3:
        return address, (1, *images.shape), (0, *strides)
    return address, tuple(images.shape), strides


def native_call(call: Call, out: torch.Tensor) -> NativeCall:
    """Return the members of Call in csrc/preprocess/call.h, in their order."""
    images, _, constants, boxes, shifts, flips, channels_last = call
    address, shape, strides = memory_layout(images)
    out_address = out.data_ptr()
    if not (address and out_address) and out.numel():
        raise ValueError("preprocess: the storage of images or out has been freed")
    return (
        address,
        shape,
        strides,
        constants,
        0 if boxes is None else boxes.data_ptr(),
        0 if shifts is None else shifts.data_ptr(),
        0 if flips is None else flips.data_ptr(),
        out_address,
        OUTPUT_DTYPES.index(out.dtype),
        channels_last,
    )
