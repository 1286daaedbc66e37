"""The C++ kernel."""

import torch

from . import _cpu
from .job import OUTPUT_DTYPES, Job, memory_layout

INSTRUCTION_SETS = tuple(_cpu.instruction_sets())  # fastest first


def run(job: Job, out: torch.Tensor, instruction_set: int = 0) -> None:
    if not out.is_cpu:
        raise ValueError(f"preprocess: the cpu backend cannot read images on {out.device}")
    address, shape, strides = memory_layout(job.images)
    out_address = out.data_ptr()
    if not (address and out_address) and out.numel():
        raise ValueError("preprocess: the storage of images or out has been freed")
    _cpu.preprocess(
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
        instruction_set,
        torch.get_num_threads(),
    )
