"""A model on a GPU in the way that a candidate says, for batches of one size."""

import gc
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ...common.rows import Arrays
from ...common.tensors import CPU
from ...images.fit import Frames
from ...models.inference.copies import lay_out_weights
from ...models.inference.encodable import Function, Latents
from ...models.inference.precision import precision_context
from ...models.inference.scaling import from_frames
from ..job import Job
from .tuning import Candidate

_TIMED_SECONDS = 0.05
_MOST_TIMED_RUNS = 20
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_aten = torch.ops.aten


class Weights:
    """The one copy of a model's weights that a GPU holds, which all candidates share."""

    def __init__(self, job: Job, network: nn.Module, device: torch.device) -> None:
        self.job, self.device, self._network = job, device, network
        self._compiled: dict[Candidate, Function] = {}

    def function(self, candidate: Candidate) -> Function:
        """Lay the weights out for a candidate, and return its function. Others stop working."""
        job = self.job
        layout = torch.channels_last if candidate.channels_last else torch.contiguous_format
        lay_out_weights(self._network, layout)
        scaling = job.model.input, job.max_value, job.precision.dtype, layout
        function = from_frames(self._network, *scaling, candidate.compiled)
        if not candidate.compiled:
            return function
        return self._compiled.setdefault(candidate._replace(graph=False), function)


class Runner:
    """Encodes `frames` on the current stream. Only the thread that made it may use it.

    cuDNN keeps its choice of algorithms for each thread, so another would run unchecked ones.
    """

    def __init__(self, weights: Weights, candidate: Candidate) -> None:
        self.candidate, sample = candidate, torch.from_numpy(weights.job.sample)
        shape = (candidate.batch_size, *sample.shape[1:])
        self.frames = torch.zeros(shape, dtype=sample.dtype, device=weights.device)
        self._function = weights.function(candidate)
        self._float32_as = weights.job.precision.float32_as
        self._has_buckets = bool(weights.job.fitting.buckets)
        self._graph: torch.cuda.CUDAGraph | None = None
        # Libraries choose algorithms and allocate on first use, which a capture does not allow.
        self._call(self._function, tune=candidate.search)
        if candidate.graph:
            with _RefusingWaits():  # type: ignore[no-untyped-call]
                self._call(weights.function(candidate._replace(compiled=False)))
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
            # thread_local: what other threads allocate meanwhile does not spoil the capture.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self._latents = self._call(self._function)
            self._graph = graph

    def run(self) -> Latents:
        """Queue the encoding of `frames`. The next call may overwrite the result."""
        if self._graph is None:
            return self._call(self._function)
        self._graph.replay()
        return self._latents

    def run_on(self, frames: torch.Tensor) -> Latents:
        """Queue the encoding of at most a batch. The next call may overwrite the result."""
        if self._has_buckets:
            return self._call(self._function, frames)
        # A short batch runs at full size: its spare rows hold earlier frames, and are dropped.
        self.frames[: len(frames)].copy_(frames)
        return {name: values[: len(frames)] for name, values in self.run().items()}

    def encode(self, frames: Frames) -> Arrays:
        """Encode one full batch, and wait for it."""
        self.frames.copy_(torch.from_numpy(frames))
        return _on_host(self.run())

    def timed(self, frames: Frames) -> tuple[Arrays, float]:
        """Return a full batch's latents, and the seconds that it takes, launches included."""
        self.frames.copy_(torch.from_numpy(frames))
        latents, seconds = self._repeat(1)
        if seconds < _TIMED_SECONDS:
            runs = min(math.ceil(_TIMED_SECONDS / seconds), _MOST_TIMED_RUNS)
            latents, seconds = self._repeat(runs)
        return _on_host(latents), seconds

    def _repeat(self, runs: int) -> tuple[Latents, float]:
        stream = torch.cuda.current_stream()
        stream.synchronize()
        start = time.perf_counter()
        for _ in range(runs - 1):
            self.run()
        latents = self.run()
        stream.synchronize()
        return latents, (time.perf_counter() - start) / runs

    def _call(
        self, function: Function, frames: torch.Tensor | None = None, tune: bool = False
    ) -> Latents:
        with precision_context(self.frames.device, self._float32_as, tune):
            return function(self.frames if frames is None else frames)


def _on_host(latents: Latents) -> Arrays:
    return {name: x.to(CPU, torch.float32, copy=True).numpy() for name, x in latents.items()}


def release_memory() -> None:
    """Give the GPU's unused memory back. Traced modules and tracebacks are reference cycles."""
    gc.collect()
    torch.cuda.empty_cache()


class _RefusingWaits(TorchDispatchMode):
    """Raises where the host would wait for the GPU, since a capture that fails can harm torch."""

    def __torch_dispatch__(
        self,
        operation: Any,
        types: object,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        result = operation(*arguments, **keywords or {})
        inputs = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        if operation is _aten.index.Tensor:
            waits = any(x.dtype == torch.bool or x.device != result.device for x in inputs)
        elif operation in (_aten._to_copy.default, _aten.copy_.default):
            waits = any(x.device != result.device for x in inputs)
        elif operation is _aten.lift_fresh.default:  # torch.tensor
            waits = result.is_cuda
        else:
            waits = not _WAITING_TAGS.isdisjoint(operation.tags)
        if waits:
            raise ValueError(f"the model waits for the GPU, in {operation}")
        return result
