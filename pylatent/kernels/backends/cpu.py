"""The C++ kernel."""

import torch

from ... import _cpu
from ..call import Job, native_job

INSTRUCTION_SETS = tuple(_cpu.instruction_sets())  # fastest first


def run(job: Job, out: torch.Tensor, instruction_set: int = 0) -> None:
    if not out.is_cpu:
        raise ValueError(f"preprocess: the cpu backend cannot read images on {out.device}")
    _cpu.preprocess(*native_job(job, out), instruction_set, torch.get_num_threads())
