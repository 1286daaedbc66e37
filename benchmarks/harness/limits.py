"""What the hardware can do at most, as contenders, so that noise falls on them too."""

from functools import partial

import torch
from torch.utils.flop_counter import FlopCounterMode

from pylatent import _cpu
from pylatent.models import Model
from pylatent.models.native import INSTRUCTION_SETS

from .contest import LIMIT, Scaled, Ways
from .threads import pool

_FMA_ROUNDS = 5_000_000  # some milliseconds


def memory_limit(out: torch.Tensor) -> Ways:
    """Return calls that write the result and read nothing."""
    return {f"{LIMIT}: fill": partial(out.fill_, 1.5), f"{LIMIT}: zero": out.zero_}


def fma_limit(multiply_adds: int, cores: int) -> Ways:
    """Return a call that does so many float32 multiply-adds in registers, if the CPU has FMA."""
    if not INSTRUCTION_SETS:
        return {}

    def loop() -> float:
        return sum(pool(cores).map(_cpu.fma_loop, [_FMA_ROUNDS] * cores))

    return {LIMIT: Scaled(loop, multiply_adds / loop())}


def multiply_adds(model: Model) -> int:
    """Count the multiply-adds of one frame, in plain convolutions and matrix products."""
    height, width, channels = model.input.shape
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, channels, height, width))
    return int(counter.get_total_flops()) // 2
