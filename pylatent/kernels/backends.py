"""The table of backends."""

from collections.abc import Callable
from functools import partial

import torch

from . import cpu, reference
from .job import Job

Backend = Callable[[Job, torch.Tensor], None]

BACKENDS: dict[str, Backend] = {
    "reference": reference.run,
    "cpu": cpu.run,
    **{
        f"cpu:{name}": partial(cpu.run, instruction_set=position)
        for position, name in enumerate(cpu.INSTRUCTION_SETS)
    },
}


def choose_backend(name: str, out: torch.Tensor) -> Backend:
    if name == "auto":
        return cpu.run if out.is_cpu else reference.run
    if name not in BACKENDS:
        raise ValueError(
            f"preprocess: backend {name!r} is not available; choose auto, {', '.join(BACKENDS)}"
        )
    return BACKENDS[name]
