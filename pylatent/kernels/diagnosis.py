"""Which backends work here, found by running each."""

from functools import partial

import torch

from ..errors import cause
from .backends import BACKENDS, cuda, triton_problem
from .operation import preprocess


def backend_problems() -> dict[str, str | None]:
    """Map each backend's name to why it cannot run, or to None if it works."""
    return {name: _problem(name) for name in BACKENDS}


def _problem(backend: str) -> str | None:
    if backend == "cuda":
        return cuda.problem(torch.device("cuda")) or _trial(backend, "cuda")
    if backend == "triton":
        if reason := triton_problem():
            return reason
        from .backends.triton_backend import INTERPRETED

        if not INTERPRETED:
            return cuda.gpu_problem() or _trial(backend, "cuda")
    return _trial(backend, "cpu")


def _trial(backend: str, device: str) -> str | None:
    images = torch.arange(768).byte().view(1, 8, 32, 3)
    run = partial(preprocess, mean=0.4, std=0.3, boxes=[[1, 2, 5, 9]])
    try:
        result = run(images.to(device), backend=backend).cpu()
    except Exception as error:  # Triton, for one, fails in its own ways without a C compiler.
        return cause(error)
    expected = run(images, backend="reference")
    return None if torch.equal(result, expected) else "it gives wrong values"
