"""The encode stage on a GPU.

Each worker takes a slot from a ring, and uploads and downloads on that slot's stream. All of them
share one compute stream, where the encoder is replayed as a CUDA graph. So while one batch is
computed, others are being copied to pinned memory, uploaded or downloaded.
"""

import re
import threading
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Self

import numpy as np
import torch

from ..common.rows import Arrays
from ..errors import PylatentError, cause
from ..images.fit import Frames
from ..kernels import preprocess
from ..models.inference.precision import precision_context
from ..models.inference.prepare import prepare_network
from .encoders import DeviceSpec, Encoder
from .job import Job

_SLOTS = 4
# cuDNN and cuBLAS choose algorithms and allocate on first use, which a capture does not allow.
_WARM_UP_RUNS = 3
# How pinning, cuBLAS and cuDNN's search say it, in plain RuntimeErrors.
_OUT_OF_MEMORY = re.compile("out of memory|ALLOC_FAILED|unable to find an engine|Not enough memory")


class _Slot:
    """One batch's buffers, on both sides of the bus."""

    def __init__(self, frames: torch.Tensor, latents: dict[str, torch.Tensor]) -> None:
        self.frames = torch.zeros_like(frames)
        self.host_frames = _pinned_like(frames)
        self.latents = {
            name: torch.empty(x.shape, dtype=torch.float32, device=x.device)
            for name, x in latents.items()
        }
        self.host_latents = {name: _pinned_like(values) for name, values in self.latents.items()}
        self.stream = torch.cuda.Stream(frames.device)
        self.done = torch.cuda.Event(blocking=True)  # sleeps, and leaves the core to the readers


def _pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)


class _Captured:
    """The network as a graph for one batch size, with its ring."""

    def __init__(
        self, encoder: "GpuEncoder", network: torch.nn.Module, stream: torch.cuda.Stream
    ) -> None:
        sample = torch.from_numpy(encoder.job.sample)
        shape = (encoder.batch_size, *sample.shape[1:])
        frames = torch.zeros(shape, dtype=sample.dtype, device=stream.device)
        self.scaled = encoder.scale(frames)
        self._network = network  # the graph reads its weights
        self._float32_as = encoder.precision.float32_as
        for _ in range(_WARM_UP_RUNS):
            self._latents: dict[str, torch.Tensor] = network(self.scaled)
        self._graph = torch.cuda.CUDAGraph() if encoder.job.model.capturable else None
        if self._graph:
            # thread_local: what other threads allocate meanwhile does not spoil the capture.
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._latents = network(self.scaled)
        self.slots = [_Slot(frames, self._latents) for _ in range(_SLOTS)]
        self.ring: SimpleQueue[_Slot] = SimpleQueue()
        for slot in self.slots:
            self.ring.put(slot)

    def run(self) -> dict[str, torch.Tensor]:
        """Return the latents of `scaled`. A model that allows no graph is simply called."""
        if self._graph:
            self._graph.replay()
            return self._latents
        with precision_context(self.scaled.device, self._float32_as, tune=True):
            latents: dict[str, torch.Tensor] = self._network(self.scaled)
        return latents


class GpuEncoder(Encoder):
    """Encodes on a GPU, and halves the batch size until that fits in its memory."""

    workers = _SLOTS

    def __init__(self, job: Job, device: DeviceSpec, max_batch: int) -> None:
        super().__init__(job, device, max_batch)
        self._compute = torch.cuda.Stream(self.device)
        self._enqueuing = threading.Lock()

    def __enter__(self) -> Self:
        with (
            torch.inference_mode(False),  # or the workers could not write to the buffers
            precision_context(self.device, self.precision.float32_as, tune=True),
            torch.cuda.device(self.device),
            torch.cuda.stream(self._compute),
        ):
            while failure := self._try_capture():
                if self.batch_size == 1:
                    raise PylatentError(
                        f"{self.device}: cannot encode even one frame ({failure}). "
                        "Free some of its memory, or use `devices='cpu'`."
                    )
                self.batch_size //= 2
                torch.cuda.empty_cache()
        # The slots' streams must not run ahead of the set-up, nor outlast the buffers.
        self._compute.synchronize()
        for stream in self._compute, *(slot.stream for slot in self._captured.slots):
            self.callback(stream.synchronize)
        return self

    def _try_capture(self) -> str | None:
        """Return the message, if memory ran out. Returning frees what the attempt held."""
        try:
            prepared = prepare_network(self.job.model, self.device, self.precision.dtype)
            self.name, self.fallbacks = prepared.name, prepared.fallbacks
            self._captured = _Captured(self, prepared.run, self._compute)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error)):
                return cause(error)
            raise
        return None

    def scale(self, frames: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """Normalise frames on the device, as the model takes them."""
        spec = self.job.model.input
        return preprocess(
            frames, spec.mean, spec.std, self.job.max_value,
            dtype=self.precision.dtype, memory_format=torch.channels_last, out=out,
        )  # fmt: skip

    def encode(self, parts: Sequence[Frames]) -> Arrays:
        count = sum(map(len, parts))
        slot = self._captured.ring.get()
        try:
            np.concatenate(parts, out=slot.host_frames.numpy()[:count])
            with self._enqueuing, torch.cuda.device(self.device):
                self._enqueue(slot, count)
            slot.done.synchronize()
            return {name: x.numpy()[:count].copy() for name, x in slot.host_latents.items()}
        finally:
            self._captured.ring.put(slot)

    def _enqueue(self, slot: _Slot, count: int) -> None:
        """A short batch runs at full size. Its spare rows hold earlier frames, and are dropped."""
        captured = self._captured
        with torch.cuda.stream(slot.stream):
            slot.frames[:count].copy_(slot.host_frames[:count], non_blocking=True)
        self._compute.wait_stream(slot.stream)
        with torch.cuda.stream(self._compute):
            self.scale(slot.frames, out=captured.scaled)
            for name, values in captured.run().items():
                slot.latents[name].copy_(values)
        slot.stream.wait_stream(self._compute)
        with torch.cuda.stream(slot.stream):
            for name, values in slot.latents.items():
                slot.host_latents[name].copy_(values, non_blocking=True)
        slot.done.record(slot.stream)
