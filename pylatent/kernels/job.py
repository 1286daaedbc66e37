"""One checked call of the fused operation, as every backend receives it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

Images = torch.Tensor | npt.NDArray[np.uint8]
PerChannel = float | Sequence[float] | torch.Tensor | npt.NDArray[Any]
PerImage = Sequence[Any] | torch.Tensor | npt.NDArray[Any]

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


def is_traced() -> bool:
    """Whether something is recording torch operations, and would miss a direct call of a kernel."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
    )


def as_tensor(values: Any) -> torch.Tensor:
    """Like torch.as_tensor, but also for read-only arrays and negative strides."""
    if isinstance(values, np.ndarray) and not torch.compiler.is_compiling():
        return torch.from_numpy(np.array(values, order="C"))
    return torch.as_tensor(values)
