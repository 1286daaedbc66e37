"""Buffers that let a GPU compute one batch while others are uploaded or downloaded."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from ...common.rows import Arrays
from ...images.fit import Frames
from ..job import Job
from .runner import Runner


class _Buffer:
    """Memory on both sides of the bus. It grows if a bucket needs more than the full size does."""

    def __init__(self, size: int, dtype: torch.dtype, device: torch.device) -> None:
        self._device = torch.empty(size, dtype=dtype, device=device)
        self._host = _pinned_like(self._device)

    @property
    def device_size(self) -> int:
        return len(self._device)

    def on_device(self, shape: Sequence[int]) -> torch.Tensor:
        if (size := math.prod(shape)) > len(self._device):
            self._device = self._device.new_empty(size)
        return self._device[:size].view(*shape)

    def on_host(self, shape: Sequence[int]) -> torch.Tensor:
        if (size := math.prod(shape)) > len(self._host):
            self._host = _pinned_like(self._host[:1].expand(size))
        return self._host[:size].view(*shape)


class Slot:
    """One batch's buffers, and a stream that copies between their two sides."""

    def __init__(self, job: Job, batch_size: int, device: torch.device) -> None:
        self._device, dtype = device, torch.from_numpy(job.sample).dtype
        self._frames = _Buffer(batch_size * job.sample[0].size, dtype, device)
        self._latents = {
            name: _Buffer(batch_size * x[0].size, torch.float32, device)
            for name, x in job.expected.items()
        }
        self.stream = torch.cuda.Stream(device)
        # The new buffers may be memory that queued work, such as a warm-up, has yet to write to.
        self.stream.wait_stream(torch.cuda.current_stream())
        self._started = torch.cuda.Event(enable_timing=True)
        self._ended = torch.cuda.Event(enable_timing=True)
        self._done = torch.cuda.Event(blocking=True)  # sleeps, and leaves the core to the readers

    def fill(self, parts: Sequence[Frames]) -> None:
        """Put a batch in pinned memory."""
        self._filled = self._frames.on_host((sum(map(len, parts)), *parts[0].shape[1:]))
        np.concatenate(parts, out=self._filled.numpy())

    def enqueue(self, runner: Runner) -> None:
        """Queue the upload, the encoding on the current stream, and the download."""
        compute, count = torch.cuda.current_stream(), len(self._filled)
        size, frames = self._frames.device_size, self._frames.on_device(self._filled.shape)
        if self._frames.device_size > size:  # new memory, as in `__init__`
            self.stream.wait_stream(compute)
        with torch.cuda.stream(self.stream):
            frames.copy_(self._filled, non_blocking=True)
        compute.wait_stream(self.stream)
        self._started.record(compute)
        latents = {}
        # In several parts only if memory has run out since the set-up.
        for start in range(0, count, step := len(runner.frames)):
            for name, values in runner.run_on(frames[start : start + step]).items():
                latents[name] = self._latents[name].on_device((count, *values.shape[1:]))
                latents[name][start : start + step].copy_(values)
        self._ended.record(compute)
        self.stream.wait_stream(compute)
        self._results = {name: self._latents[name].on_host(x.shape) for name, x in latents.items()}
        with torch.cuda.stream(self.stream):
            for name, values in latents.items():
                self._results[name].copy_(values, non_blocking=True)
        self._done.record(self.stream)

    def result(self) -> tuple[Arrays, float]:
        """Wait for the latents. Return them, and the seconds that the GPU spent on them."""
        with torch.cuda.device(self._device):
            self._done.synchronize()
            seconds = self._started.elapsed_time(self._ended) / 1000
        return {name: x.numpy().copy() for name, x in self._results.items()}, seconds


def _pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
