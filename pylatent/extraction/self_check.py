"""Comparing the fast encoder with the plain module, before anything is stored."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ..common.rows import Array, Arrays
from ..common.tensors import CPU
from ..datasets import Input
from ..errors import PylatentError
from ..images.fit import Fitting, Frames
from ..kernels import preprocess
from ..models import Model
from ..models.inference.precision import precision_context
from .encoder import Encoder

SAMPLE_FRAMES = 8


class Checked(NamedTuple):
    """A device has passed its self-check."""

    batch_size: int
    error: float


def plain_latents(model: Model, frames: Frames, max_value: float) -> Arrays:
    """With none of pylatent's kernels. The model is on the CPU, in eval mode."""
    x = preprocess(frames, model.input.mean, model.input.std, max_value, backend="reference")
    with precision_context(CPU):
        return {name: values.float().numpy() for name, values in model(x).items()}


def sample_frames(inputs: Iterable[Input], fitting: Fitting, most: int) -> Frames | None:
    """From the first input that has any. One that fails is reported when its turn comes."""
    for one in inputs:
        bad_rows: dict[int, str] = {}
        with suppress(PylatentError), one.open(fitting, bad_rows.__setitem__) as read:
            frames = read(0, min(one.rows, one.frames_per_read, 16 * most))
            if len(frames) > len(bad_rows):
                return frames[:: -(-len(frames) // most)].copy()
    return None


def relative_error(actual: Array, expected: Array) -> float:
    exact = expected.astype(np.float64)
    return float(np.sqrt(np.square(actual - exact).sum() / (np.square(exact).sum() + 1e-60)))


def measure_error(encoder: Encoder) -> float:
    """The worst field's relative L2 error. Raises if that is over the precision's tolerance."""
    count = encoder.batch_size
    fast, worst = encoder.encode([encoder.job.sample[:count]]), 0.0
    for name, plain in encoder.job.expected.items():
        if not np.isfinite(plain).all():
            continue  # the model's own fault, which writing reports with the frame
        error = relative_error(fast[name], plain[:count])
        if not error <= encoder.precision.tolerance:
            raise PylatentError(
                f"{encoder.device}: {name} differs from the plain float32 model's by {error:.1e}, "
                f"where {encoder.precision.tolerance:.0e} is allowed, so nothing was stored. "
                "Use a higher `precision`, or other `devices`."
            )
        worst = max(worst, error)
    return worst
