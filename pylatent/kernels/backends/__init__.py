"""The table of backends, and which one `auto` means."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import torch

from ...common.tensors import CPU
from ...errors import cause
from ..call import Call
from ..constants import channel_constants
from . import cpu, cuda, reference

Backend = Callable[[Call, torch.Tensor], None]

_triton_launched: dict[torch.device, bool] = {}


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
    if device.type != "cuda":
        return "reference"
    if not cuda.problem(device):
        return "cuda"
    return "triton" if _triton_works(device) else "reference"


def _triton_works(device: torch.device) -> bool:
    """Try Triton once on this device. It may import and still fail, as without a C compiler."""
    if device not in _triton_launched:
        if cuda.gpu_problem() or triton_problem():
            return False
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                return False  # the trial would spoil the capture, so it waits for a later call
        # A tracer or a fake mode belongs to its thread, so on another the launch is real.
        with ThreadPoolExecutor(1) as thread:
            _triton_launched[device] = thread.submit(_try_triton, device).result()
    return _triton_launched[device]


def _try_triton(device: torch.device) -> bool:
    """Launch the kernel on a tiny image. Compiling and loading fail at once, so nothing waits."""
    images = torch.zeros((1, 4, 4, 3), dtype=torch.uint8, device=device)
    constants = channel_constants(0.0, 1.0, 255.0, 0, images.shape)
    out = images.new_empty((1, 3, 4, 4), dtype=torch.float32)
    try:
        _run_triton(Call(images, device, constants, None, None, None, False), out)
    except torch.OutOfMemoryError:
        raise  # which says nothing about Triton
    except Exception:  # each of Triton's stages has errors of its own
        return False
    return True
