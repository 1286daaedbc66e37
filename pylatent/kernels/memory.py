"""Memory for results, and copies to a GPU.

The system hands over new memory a zeroed page at a time, which costs several times more than the
kernel's own work. So the memory of a large result is kept once its last user is gone, for the next.
"""

import math
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
import numpy.typing as npt
import torch

from ..common.tensors import CPU, Images

_RECYCLE_BELOW = 512 << 20
_CACHE_LINE = 64

_idle_blocks: deque[npt.NDArray[np.uint8]] = deque(maxlen=2)


def result_layout(images: Images, channels_last: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the shape and strides of the result."""
    shape = images.shape
    height, width, channels = shape[-3], shape[-2], shape[-1]
    strides = (1, width * channels, channels) if channels_last else (height * width, width, 1)
    if len(shape) == 3:
        return (channels, height, width), strides
    return (shape[0], channels, height, width), (channels * height * width, *strides)


def new_result(
    images: Images,
    dtype: torch.dtype,
    device: torch.device,
    channels_last: bool,
    recycle_from: int = 4 << 20,
) -> torch.Tensor:
    """Allocate the result. On the CPU, from `recycle_from` bytes on, reuse idle memory."""
    shape, strides = result_layout(images, channels_last)
    size = math.prod(shape) * dtype.itemsize
    if size < recycle_from or device != CPU:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    return torch.frombuffer(_lease(size), dtype=dtype).as_strided_(shape, strides)


def release_idle_blocks() -> None:
    """Free the memory that is kept for later results."""
    _idle_blocks.clear()


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Move a tensor to `device`, without making the host wait for a GPU."""
    return upload(tensor, device) if tensor.is_cpu and device.type == "cuda" else tensor.to(device)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a CPU tensor to a GPU asynchronously, through pinned memory of our own."""
    if torch.cuda.is_current_stream_capturing():
        raise ValueError(
            f"preprocess: inside a CUDA graph, boxes, shifts and flips must already be on {device}"
        )
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(tensor).to(device, non_blocking=True)


def _lease(size: int) -> npt.NDArray[np.uint8]:
    block = _take_idle_block(size)
    if block is None:
        block = np.empty(size + _CACHE_LINE, np.uint8)  # NumPy asks for huge pages; torch does not
        block = block[-block.ctypes.data % _CACHE_LINE :]
    lease = block[:size]
    if size < _RECYCLE_BELOW:
        # The tensor's storage holds the lease, so this waits for every view of it too.
        weakref.finalize(lease, _idle_blocks.append, block)
    return lease


def _take_idle_block(size: int) -> npt.NDArray[np.uint8] | None:
    with suppress(IndexError):  # another thread took the last one
        for _ in range(len(_idle_blocks)):
            block = _idle_blocks.pop()
            if size <= len(block) <= 2 * size:
                return block
            _idle_blocks.appendleft(block)
    return None
