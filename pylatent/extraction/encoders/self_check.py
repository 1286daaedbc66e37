"""Comparing an encoder's latents for the job's sample with the plain float32 model's."""

from collections.abc import Callable

import numpy as np
import torch

from ...common.ragged import are_finite
from ...common.rows import Array, Arrays
from ...images.fit import Frames
from ..job import Job

SAMPLE_FRAMES = 8


class Mismatch(Exception):
    """An encoder's latents are too far from the plain float32 model's."""


def relative_error(actual: Array, expected: Array) -> float:
    """Return the relative L2 error."""
    exact = expected.astype(np.float64)
    return float(np.sqrt(np.square(actual - exact).sum() / (np.square(exact).sum() + 1e-60)))


def finite_rows(latents: Arrays) -> Array:
    """Return a mask of the rows that have no NaN or infinity in any field."""
    finite: Array = np.logical_and.reduce([are_finite(x) for x in latents.values()])
    return finite


def repeated_sample(job: Job, count: int, start: int = 0) -> Frames:
    """Return frames [start, start + count) of the sample, repeated without end."""
    return job.sample.take(np.arange(start, start + count), axis=0, mode="wrap")


def check_latents(job: Job, latents: Arrays) -> float | None:
    """Return the error in the latents of `repeated_sample`, or raise if it is too large.

    Rows that overflow in float16 are left out, since they are encoded again. None means all were.
    """
    precision, length = job.precision, len(job.sample)
    tolerance = max(precision.tolerance, job.model.least_tolerance)
    count = len(next(iter(latents.values())))
    # Where the model itself gives NaN, writing reports that with the frame.
    is_compared = np.resize(is_known := finite_rows(job.expected), count)
    if precision.dtype == torch.float16 and is_compared.any():
        is_compared &= finite_rows(latents)
        if not is_compared.any():
            return None
    worst = 0.0
    # Each repeat by itself, or a fault at one end of a large batch would be averaged away. Rows
    # that it lacks count as exact, so that one image with tiny latents does not decide alone.
    for start in range(0, count, length):
        rows = np.flatnonzero(is_compared[start : start + length])
        for name, expected in job.expected.items():
            found = expected.copy()
            found[rows] = latents[name][start + rows]
            error = relative_error(found[is_known], expected[is_known])
            if not error <= tolerance:
                raise Mismatch(
                    f"{name} differs from the plain float32 model's by {error:.1e}, "
                    f"where {tolerance:.0e} is allowed"
                )
            worst = max(worst, error)
    return worst


def check_encoder(job: Job, encode: Callable[[Frames], Arrays], batch_size: int) -> float | None:
    """Encode the whole sample in batches of that size, and check it as `check_latents` does."""
    starts = range(0, len(job.sample), batch_size)
    parts = [encode(repeated_sample(job, batch_size, start)) for start in starts]
    return check_latents(job, {name: np.concatenate([x[name] for x in parts]) for name in parts[0]})
