"""Buffers that let a GPU compute one batch while others are uploaded or downloaded."""

from collections.abc import Sequence

import numpy as np
import torch

from ...common.rows import Arrays
from ...images.fit import Frames
from ..job import Job
from .runner import Runner


class Slot:
    """One batch's buffers on both sides of the bus, and a stream that copies between them."""

    def __init__(self, job: Job, batch_size: int, device: torch.device) -> None:
        shape, dtype = (batch_size, *job.sample.shape[1:]), torch.from_numpy(job.sample).dtype
        self._frames = torch.empty(shape, dtype=dtype, device=device)
        self._latents = {
            name: torch.empty((batch_size, *x.shape[1:]), dtype=torch.float32, device=device)
            for name, x in job.expected.items()
        }
        self._host_frames = _pinned_like(self._frames)
        self._host_latents = {name: _pinned_like(x) for name, x in self._latents.items()}
        self._count = 0
        self.stream = torch.cuda.Stream(device)
        # The new buffers may be memory that queued work, such as a warm-up, has yet to write to.
        self.stream.wait_stream(torch.cuda.current_stream())
        self._started = torch.cuda.Event(enable_timing=True)
        self._ended = torch.cuda.Event(enable_timing=True)
        self._done = torch.cuda.Event(blocking=True)  # sleeps, and leaves the core to the readers

    def fill(self, parts: Sequence[Frames]) -> None:
        """Put a batch in pinned memory."""
        self._count = sum(map(len, parts))
        np.concatenate(parts, out=self._host_frames.numpy()[: self._count])

    def enqueue(self, runner: Runner) -> None:
        """Queue the upload, the encoding on the current stream, and the download."""
        compute, count = torch.cuda.current_stream(), self._count
        with torch.cuda.stream(self.stream):
            self._frames[:count].copy_(self._host_frames[:count], non_blocking=True)
        compute.wait_stream(self.stream)
        self._started.record(compute)
        # In several parts only if memory has run out since the set-up. A short one runs at full
        # size: its spare rows hold earlier frames, and are dropped.
        for start in range(0, count, len(runner.frames)):
            length = min(len(runner.frames), count - start)
            runner.frames[:length].copy_(self._frames[start : start + length])
            for name, values in runner.run().items():
                self._latents[name][start : start + length].copy_(values[:length])
        self._ended.record(compute)
        self.stream.wait_stream(compute)
        with torch.cuda.stream(self.stream):
            for name, values in self._latents.items():
                self._host_latents[name][:count].copy_(values[:count], non_blocking=True)
        self._done.record(self.stream)

    def result(self) -> tuple[Arrays, float]:
        """Wait for the latents. Return them, and the seconds that the GPU spent on them."""
        with torch.cuda.device(self._frames.device):
            self._done.synchronize()
            seconds = self._started.elapsed_time(self._ended) / 1000
        host = self._host_latents
        return {name: x.numpy()[: self._count].copy() for name, x in host.items()}, seconds


def _pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
