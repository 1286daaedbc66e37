"""The encode stage's interface."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from ...common.rows import Arrays, Int64s
from ...errors import PylatentError
from ...images.fit import Frames
from ..job import Job

MANY_SHAPES = "it compiles for one shape, and buckets have many"


class DeviceSpec(NamedTuple):
    """Where one worker runs."""

    name: str
    threads: int


class DeviceFailed(PylatentError):
    """A device has stopped working. Another may do its units."""


class Checked(NamedTuple):
    """A device's encoder, which has passed its self-check."""

    encoder: str  # the form of the model that runs
    fallbacks: Sequence[str]  # why each other form that might be faster does not
    batch_size: int
    error: float  # the worst field's relative L2 error
    tuning: Sequence[Mapping[str, Any]] = ()  # each candidate that a GPU tried
    has_bf16: bool = False


class Encoder(ExitStack):
    """Encodes batches on one device. In its `with` block, `workers` threads may do so at once."""

    workers: int
    batch_size: int
    batches_ahead = 2  # under way or ready, for each worker
    shrinks_batches = False  # at the run's end, so that the workers end together
    checked: Checked  # replaced if the encoder has to change

    def __init__(self, job: Job, device: DeviceSpec, max_batch: int) -> None:
        super().__init__()
        self.job, self.spec, self.max_batch = job, device, max_batch
        wanted = job.settings.batch_size or job.model.batch_size_on(torch.device(device.name))
        self.batch_size = min(wanted, max_batch)

    def __enter__(self) -> Self:
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.checked = self.set_up()
            on_failure.pop_all()
        return self

    def set_up(self) -> Checked:
        """Choose a form of the model that passes the self-check, or raise."""
        raise NotImplementedError

    def encode(self, parts: Sequence[Frames]) -> Arrays:
        """Return the float32 latents of at most `batch_size` frames, which are given in parts."""
        raise NotImplementedError

    def fix_overflows(self, parts: Sequence[Frames], latents: Arrays) -> Int64s:
        """Encode the frames that overflowed again in float32, in place, and return their places."""
        return np.arange(0)

    def take_busy_seconds(self) -> float:
        """Return how long a GPU has computed for since the last call."""
        return 0.0
