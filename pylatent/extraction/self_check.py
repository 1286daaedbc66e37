"""Comparing the fast encoder with the plain module, before anything is stored."""

import copy
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from ..datasets import Input
from ..errors import PylatentError
from ..fitting import Frames
from ..kernels import preprocess
from ..kernels.job import CPU
from ..models import InputSpec, Model
from ..models.precision import arithmetic
from ..store.tensors import Arrays
from .encoder import Encoder

_SAMPLE_FRAMES = 8


def plain_latents(model: Model, frames: Frames, max_value: float) -> Arrays:
    """In float32 on the CPU, with none of pylatent's kernels."""
    if model.training or model.device != CPU:
        model = copy.deepcopy(model).cpu().eval()
    x = preprocess(frames, model.input.mean, model.input.std, max_value, backend="reference")
    with arithmetic(CPU):
        return {name: values.numpy() for name, values in model(x).items()}


def sample_frames(inputs: Iterable[Input], spec: InputSpec) -> Frames | None:
    """From the first input that has any. One that fails is reported when its turn comes."""
    for one in inputs:
        with suppress(PylatentError), one.open(spec.fitting) as read:
            if count := min(one.rows, one.frames_per_read):
                return read(0, count)[:: -(-count // _SAMPLE_FRAMES)]
    return None


def measure_error(encoder: Encoder, frames: Frames) -> float:
    """The worst field's relative L2 error. Raises if that is over the precision's tolerance."""
    frames = frames[: encoder.batch_size]
    fast, worst = encoder.encode([frames]), 0.0
    for name, plain in plain_latents(encoder.model, frames, encoder.max_value).items():
        if not np.isfinite(plain).all():
            continue  # the model's own fault, which writing reports with the frame
        expected = plain.astype(np.float64)
        error = float(np.linalg.norm(fast[name] - expected) / (np.linalg.norm(expected) + 1e-30))
        if not error <= encoder.precision.tolerance:
            raise PylatentError(
                f"{encoder.device}: {name} differs from the plain float32 model's by {error:.1e}, "
                f"where {encoder.precision.tolerance:.0e} is allowed, so nothing was stored. "
                "Use a higher --precision, or other --devices."
            )
        worst = max(worst, error)
    return worst
