"""One checked call of the fused operation, as every backend receives it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

Images = torch.Tensor | npt.NDArray[np.uint8] | npt.NDArray[np.float32]
PerChannel = float | Sequence[float] | torch.Tensor | npt.NDArray[Any]
PerImage = Sequence[Any] | torch.Tensor | npt.NDArray[Any]
NativeJob = tuple[int, tuple[int, ...], tuple[int, ...], bytes, int, int, int, int, int, bool]

CPU = torch.device("cpu")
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


def is_traced() -> bool:
    """Whether something is recording torch operations, and would miss a direct call of a kernel."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
    )


def as_tensor(values: Any) -> torch.Tensor:
    """Like torch.as_tensor, but also for read-only arrays and negative strides."""
    if isinstance(values, torch.Tensor):
        return values
    if isinstance(values, np.ndarray) and not torch.compiler.is_compiling():
        return torch.from_numpy(np.array(values, order="C"))
    return torch.as_tensor(values)
