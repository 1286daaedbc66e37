"""One checked call of the fused operation, as every backend receives it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy.typing as npt
import torch

from ..common.tensors import Images

PerImage = Sequence[Any] | torch.Tensor | npt.NDArray[Any]
NativeJob = tuple[int, tuple[int, ...], tuple[int, ...], bytes, int, int, int, int, int, bool]

# In the order of DType in csrc/job.h.
OUTPUT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Job(NamedTuple):
    """Everything but `images` and `constants` is contiguous and on the images' device.

    For a single image, the N axis of any of them may be absent.
    """

    images: Images  # (N, H, W, C) or (H, W, C)
    constants: bytes  # float32 (3, C): offset, gain, fill
    boxes: torch.Tensor | None  # int64 (N, 4)
    shifts: torch.Tensor | None  # int64 (N, 2)
    flips: torch.Tensor | None  # bool (N,)
    channels_last: bool


def memory_layout(images: Images) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """The address, NHWC shape and strides. NumPy's may be negative, which torch cannot express."""
    if isinstance(images, torch.Tensor):
        address, strides = images.data_ptr(), images.stride()
    else:
        address, strides = images.ctypes.data, images.strides
    if len(strides) == 3:
        return address, (1, *images.shape), (0, *strides)
    return address, tuple(images.shape), strides


def native_job(job: Job, out: torch.Tensor) -> NativeJob:
    """The members of Job in csrc/job.h, in their order."""
    address, shape, strides = memory_layout(job.images)
    out_address = out.data_ptr()
    if not (address and out_address) and out.numel():
        raise ValueError("preprocess: the storage of images or out has been freed")
    return (
        address,
        shape,
        strides,
        job.constants,
        0 if job.boxes is None else job.boxes.data_ptr(),
        0 if job.shifts is None else job.shifts.data_ptr(),
        0 if job.flips is None else job.flips.data_ptr(),
        out_address,
        OUTPUT_DTYPES.index(out.dtype),
        job.channels_last,
    )
