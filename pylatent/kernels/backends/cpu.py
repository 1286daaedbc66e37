"""The C++ kernel."""

import torch

from ... import _cpu
from ..call import Call, native_call

INSTRUCTION_SETS = tuple(_cpu.instruction_sets())  # fastest first


def run(call: Call, out: torch.Tensor, instruction_set: int = 0) -> None:
    """Write the result into `out`, on as many threads as torch uses."""
    if not out.is_cpu:
        raise ValueError(f"preprocess: the cpu backend cannot read images on {out.device}")
    _cpu.preprocess(*native_call(call, out), instruction_set, torch.get_num_threads())
