"""Which backends work here, found by running each."""

import torch

from ..errors import cause
from .backends import BACKENDS, cuda, triton_problem
from .operation import preprocess


def backend_problems() -> dict[str, str | None]:
    return {name: _problem(name) for name in BACKENDS}


def _problem(backend: str) -> str | None:
    if backend == "cuda":
        return cuda.problem(torch.device("cuda")) or _trial(backend, "cuda")
    if backend == "triton":
        if reason := triton_problem():
            return reason
        from .backends.triton_backend import INTERPRETED

        return (
            _trial(backend, "cpu") if INTERPRETED else cuda.gpu_problem() or _trial(backend, "cuda")
        )
    return _trial(backend, "cpu")


def _trial(backend: str, device: str) -> str | None:
    images = torch.arange(768).byte().view(1, 8, 32, 3)
    expected = preprocess(images, 0.4, 0.3, boxes=[[1, 2, 5, 9]], backend="reference")
    try:
        result = preprocess(
            images.to(device), 0.4, 0.3, boxes=[[1, 2, 5, 9]], backend=backend
        ).cpu()
    except Exception as error:  # Triton, for one, fails in its own ways without a C compiler.
        return cause(error)
    return None if torch.equal(result, expected) else "it gives wrong values"
