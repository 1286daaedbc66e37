"""The encode stage's interface, its CPU form, and the self-check that comes before any write."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple, Self

import numpy as np
import torch

from ..common.rows import Array, Arrays
from ..common.tensors import CPU
from ..errors import PylatentError
from ..images.fit import Frames
from ..kernels import preprocess
from ..models import Model
from ..models.inference.precision import PRECISIONS, precision_context
from ..models.inference.prepare import prepare_for_cpu
from .job import Job

SAMPLE_FRAMES = 8


class DeviceSpec(NamedTuple):
    """Where one worker runs."""

    name: str
    threads: int


class Encoder(ExitStack):
    """Encodes batches on one device. In its `with` block, `workers` threads may do so at once."""

    workers: int
    name: str  # of the model's form that runs
    fallbacks: Sequence[str]  # why each faster form does not

    def __init__(self, job: Job, device: DeviceSpec, max_batch: int) -> None:
        super().__init__()
        self.job = job
        self.device = torch.device(device.name)
        self.precision = PRECISIONS[job.settings.precision]
        wanted = job.settings.batch_size or job.model.batch_size_on(self.device)
        self.batch_size = min(wanted, max_batch)

    def encode(self, parts: Sequence[Frames]) -> Arrays:
        """Return the float32 latents of at most `batch_size` frames, which are given in parts."""
        raise NotImplementedError


class CpuEncoder(Encoder):
    """Encodes one batch per core, since a batch split over all cores stalls if one is busy."""

    def __init__(self, job: Job, device: DeviceSpec, max_batch: int) -> None:
        super().__init__(job, device, max_batch)
        self.workers = device.threads
        prepared = prepare_for_cpu(job.model, self.precision.dtype, job.sample.itemsize == 1)
        self._encode, self.name, self.fallbacks = prepared.run, prepared.name, prepared.fallbacks

    def __enter__(self) -> Self:
        self.enter_context(precision_context(self.device))
        return self

    def encode(self, parts: Sequence[Frames]) -> Arrays:
        frames = parts[0] if len(parts) == 1 else np.concatenate(parts)
        with torch.no_grad():
            latents = self._encode(frames, self.job.max_value)
        return {name: values.float().numpy() for name, values in latents.items()}


class Checked(NamedTuple):
    """A device's encoder, which has passed its self-check."""

    encoder: str
    fallbacks: Sequence[str]
    batch_size: int
    error: float  # the worst field's relative L2 error


def reference_latents(model: Model, frames: Frames, max_value: float) -> Arrays:
    """Encode frames with none of pylatent's kernels. The model is on the CPU, in eval mode."""
    x = preprocess(frames, model.input.mean, model.input.std, max_value, backend="reference")
    with precision_context(CPU):
        return {name: values.float().numpy() for name, values in model(x).items()}


def relative_error(actual: Array, expected: Array) -> float:
    """Return the relative L2 error."""
    exact = expected.astype(np.float64)
    return float(np.sqrt(np.square(actual - exact).sum() / (np.square(exact).sum() + 1e-60)))


def check_encoder(encoder: Encoder) -> Checked:
    """Encode the job's sample, and raise if its error is over the precision's tolerance."""
    count = encoder.batch_size
    fast, worst = encoder.encode([encoder.job.sample[:count]]), 0.0
    for name, expected in encoder.job.expected.items():
        if not np.isfinite(expected).all():
            continue  # the model's own fault, which writing reports with the frame
        error = relative_error(fast[name], expected[:count])
        if not error <= encoder.precision.tolerance:
            raise PylatentError(
                f"{encoder.device}: {name} differs from the plain float32 model's by {error:.1e}, "
                f"where {encoder.precision.tolerance:.0e} is allowed, so nothing was stored. "
                "Use a higher `precision`, or other `devices`."
            )
        worst = max(worst, error)
    return Checked(encoder.name, encoder.fallbacks, count, worst)
