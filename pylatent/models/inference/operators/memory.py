"""Memory for activations, which each thread uses again and again.

The system hands over new memory a zeroed page at a time, which costs up to a fifth of the time.
"""

import math
import threading
import weakref
from collections.abc import Callable

import numpy as np
import torch

_CACHE_LINE = 64
_MOST_KEPT_BYTES = 256 << 20  # between batches


class _Block:
    def __init__(self, size: int) -> None:
        # NumPy asks for huge pages; torch does not.
        self.memory, self.size = np.empty(size + _CACHE_LINE, np.uint8), size
        self.start = -self.memory.ctypes.data % _CACHE_LINE
        self.user: Callable[[], object] = lambda: None


class _Pool(threading.local):
    def __init__(self) -> None:
        self.blocks: list[_Block] = []  # the smallest first


_pool = _Pool()


def new_images(count: int, channels: int, height: int, width: int) -> torch.Tensor:
    """Allocate float32 images, channels last."""
    pixel = 4 * channels
    return _new((count, channels, height, width), (height * width * pixel, 4, width * pixel, pixel))


def new_rows(*shape: int) -> torch.Tensor:
    """Allocate contiguous float32 values."""
    return _new(shape, None)


def trim() -> None:
    """Let go of this thread's memory if it is much. Call it after each batch."""
    if sum(block.size for block in _pool.blocks) > _MOST_KEPT_BYTES:
        _pool.blocks.clear()


def _new(shape: tuple[int, ...], strides: tuple[int, ...] | None) -> torch.Tensor:
    block = _idle_block(4 * math.prod(shape))
    array = np.ndarray(shape, np.float32, block.memory, block.start, strides)
    # The tensor's storage holds the array, so this waits for every view of it too.
    block.user = weakref.ref(array)
    return torch.from_numpy(array)


def _idle_block(size: int) -> _Block:
    """Return the smallest that fits. A new one replaces one that is too small, so they stay few."""
    blocks, too_small = _pool.blocks, None
    for block in blocks:
        if block.user() is None:
            if block.size >= size:
                return block
            too_small = block
    if too_small:
        blocks.remove(too_small)
    blocks.append(block := _Block(size))
    blocks.sort(key=lambda block: block.size)
    return block
