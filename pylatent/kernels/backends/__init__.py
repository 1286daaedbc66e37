"""The table of backends, and which one `auto` means."""

from collections.abc import Callable
from functools import cache, partial

import torch

from ...common.tensors import CPU
from ...errors import cause
from ..call import Call
from . import cpu, cuda, reference

Backend = Callable[[Call, torch.Tensor], None]


@cache
def triton_problem() -> str | None:
    """Return why Triton does not import, or None. The import is slow, so it waits until now."""
    try:
        from . import triton_backend  # noqa: F401
    except ImportError as error:
        why = cause(error)
        return f"Triton does not import ({why}). It comes with torch's CUDA builds for Linux"
    return None


def _run_triton(call: Call, out: torch.Tensor) -> None:
    if reason := triton_problem():
        raise RuntimeError(f"preprocess: the triton backend cannot run: {reason}")
    from . import triton_backend

    triton_backend.run(call, out)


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
    """Return the key of BACKENDS that `name`, which may be "auto", means on this device."""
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
