"""The C++ kernel."""

from typing import Any, TypeGuard

import torch

from ... import _cpu
from ...common.tensors import CPU
from ..call import OUTPUT_DTYPES, Call, Scaling, native_call
from ..constants import channel_constants

INSTRUCTION_SETS = tuple(_cpu.instruction_sets())  # fastest first
_SMALL_FRAME = 1 << 16  # values


def run(call: Call, out: torch.Tensor, instruction_set: int = 0) -> None:
    """Write the result into `out`, on as many threads as torch uses."""
    if not out.is_cpu:
        raise ValueError(f"preprocess: the cpu backend cannot read images on {out.device}")
    _cpu.preprocess(*native_call(call, out), instruction_set, torch.get_num_threads())


def is_small_frame(images: Any) -> TypeGuard[torch.Tensor]:
    """Tell whether it is one small uint8 frame on the CPU, which would pass every check."""
    return (
        type(images) is torch.Tensor
        and images.dtype is torch.uint8
        and images.is_cpu
        and images.layout is torch.strided
        and not images.is_nested
        and images.ndim == 3
        and images.shape[2] <= 4
        and 0 < images.numel() <= _SMALL_FRAME
        and images.data_ptr() != 0
    )


def run_on_frame(
    frame: torch.Tensor, scaling: Scaling, dtype: torch.dtype, channels_last: bool
) -> torch.Tensor:
    """Scale a small frame. The general path's Python would take longer than the kernel."""
    height, width, channels = shape = frame.shape
    layout = (1, width * channels, channels) if channels_last else (height * width, width, 1)
    out = torch.empty_strided((channels, height, width), layout, dtype=dtype, device=CPU)
    source = frame.data_ptr(), (1, height, width, channels), (0, *frame.stride())
    target = out.data_ptr(), OUTPUT_DTYPES.index(dtype), channels_last
    _cpu.preprocess(*source, channel_constants(*scaling, shape), 0, 0, 0, *target, 0, 1)
    return out
