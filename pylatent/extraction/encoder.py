"""The encode stage, as the pipeline sees it, and its CPU form."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple, Self

import numpy as np
import torch

from ..common.rows import Arrays
from ..images.fit import Frames
from ..models.inference.precision import PRECISIONS, precision_context
from ..models.inference.prepare import prepare_for_cpu
from .job import Job


class Place(NamedTuple):
    """Where one worker runs."""

    device: str
    threads: int


class Encoder(ExitStack):
    """Inside its `with` block, `workers` threads may call `encode` at once."""

    workers: int

    def __init__(self, job: Job, place: Place, frames: int) -> None:
        """No batch is larger than `frames`."""
        super().__init__()
        self.job = job
        self.device = torch.device(place.device)
        self.precision = PRECISIONS[job.settings.precision]
        self.batch_size = min(
            job.settings.batch_size or job.model.batch_size_on(self.device), frames
        )

    def encode(self, runs: Sequence[Frames]) -> Arrays:
        """The float32 latents of at most `batch_size` frames, given in pieces."""
        raise NotImplementedError


class CpuEncoder(Encoder):
    """A batch to a core, because a batch split over all cores stalls whenever one is busy."""

    def __init__(self, job: Job, place: Place, frames: int) -> None:
        super().__init__(job, place, frames)
        self.workers = place.threads
        self._encode = prepare_for_cpu(
            job.model, self.precision.dtype, job.sample.itemsize == 1
        ).run

    def __enter__(self) -> Self:
        self.enter_context(precision_context(self.device))
        return self

    def encode(self, runs: Sequence[Frames]) -> Arrays:
        frames = runs[0] if len(runs) == 1 else np.concatenate(runs)
        with torch.no_grad():
            latents = self._encode(frames, self.job.max_value)
        return {name: values.float().numpy() for name, values in latents.items()}
