"""The table of backends, and which one `auto` means."""

from collections.abc import Callable
from functools import cache, partial

import torch

from ...common.tensors import CPU
from ...errors import cause
from ..call import Job
from . import cpu, cuda, reference

Backend = Callable[[Job, torch.Tensor], None]


@cache
def triton_problem() -> str | None:
    """Imports Triton, which is slow and so left until it is wanted."""
    try:
        from . import triton_backend  # noqa: F401
    except ImportError as error:
        return (
            f"Triton does not import ({cause(error)}). It comes with torch's CUDA builds for Linux"
        )
    return None


def _run_triton(job: Job, out: torch.Tensor) -> None:
    if reason := triton_problem():
        raise RuntimeError(f"preprocess: the triton backend cannot run: {reason}")
    from . import triton_backend

    triton_backend.run(job, out)


BACKENDS: dict[str, Backend] = {
    "reference": reference.run,
    "cpu": cpu.run,
    **{
        f"cpu:{name}": partial(cpu.run, instruction_set=position)
        for position, name in enumerate(cpu.INSTRUCTION_SETS)
    },
    "cuda": cuda.run,
    "triton": _run_triton,
}


def resolve_backend(name: str, device: torch.device) -> str:
    if name != "auto":
        if name not in BACKENDS:
            raise ValueError(
                f"preprocess: backend {name!r} is not available; choose auto, {', '.join(BACKENDS)}"
            )
        return name
    if device == CPU:
        return "cpu"
    kind = device.type
    if kind == "cuda" and not cuda.problem(device):
        return "cuda"
    return "triton" if kind == "cuda" and not triton_problem() else "reference"
