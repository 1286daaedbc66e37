"""The encode stage on a GPU: the winner of a race, fed through a ring of slots.

One thread warms the winner up, checks it and launches it, on one stream. The stage's own threads
only fill slots and wait for them.
"""

import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from ...common import gpus
from ...common.rows import Arrays, Int64s
from ...errors import PylatentError, cause
from ...images.fit import Frames
from ...models.inference.prepare import FUSED, PLAIN, network_in_form, not_used
from ...models.inference.reference import Reference
from .base import MANY_SHAPES, Checked, DeviceFailed, Encoder
from .ring import Slot
from .runner import Runner, Weights, release_memory
from .self_check import Mismatch, check_encoder, check_latents, finite_rows, repeated_sample
from .tuning import Candidate, Choices, Trial, race

T = TypeVar("T")

_SLOTS = 4
# The pipeline holds a dozen batches of frames, and the ring pins four of frames and latents.
_MOST_BATCH_BYTES = 128 << 20
# How pinning, cuBLAS and cuDNN say it, in plain RuntimeErrors.
_OUT_OF_MEMORY = re.compile(
    "out of memory|ALLOC(ATION)?_FAILED|unable to find an engine|Not enough memory"
)


class GpuEncoder(Encoder):
    """Encodes on a GPU, and halves the batch whenever its memory runs out."""

    workers = _SLOTS

    def set_up(self) -> Checked:
        self.device = gpus.open_gpu(self.spec.name)
        self._compute = torch.cuda.Stream(self.device)
        self._trials: list[Trial] = []
        self._fallbacks: list[str] = []
        self._weights: Weights | None = None
        self._runner: Runner | None = None
        self._slots: list[Slot] = []
        self._busy, self._counting, self._launching = 0.0, threading.Lock(), threading.Lock()
        self.callback(self._release)
        # cuDNN searches only on a thread that has not yet chosen for that shape by rule.
        self._threads = {
            search: self.enter_context(ThreadPoolExecutor(1, "pylatent-gpu"))
            for search in (False, True)
        }
        # On a GPU, all that tracing gains is folded batch norms.
        has_norms = any(isinstance(layer, nn.BatchNorm2d) for layer in self.job.model.modules())
        for form in [FUSED] * has_norms + [PLAIN]:
            if self._load(form):
                for candidate in race(form, self._choices(), self._try):
                    if checked := self._start(candidate):
                        return checked
            self._weights = None
            self._release_memory()
        raise self._nothing_works()

    def encode(self, parts: Sequence[Frames]) -> Arrays:
        slot = self._ring.get()
        try:
            slot.fill(parts)
            with self._launching:
                self._launch(slot)
            try:
                latents, seconds = slot.result()
            except RuntimeError as error:  # a kernel's fault shows only when it is waited for
                raise self._stopped(cause(error)) from error
        finally:
            self._ring.put(slot)
        with self._counting:
            self._busy += seconds
        return latents

    def fix_overflows(self, parts: Sequence[Frames], latents: Arrays) -> Int64s:
        job = self.job
        if job.precision.dtype != torch.float16 or (is_finite := finite_rows(latents)).all():
            return np.arange(0)
        reference = Reference(job.model, lambda function: function(self.spec.name))
        frames = np.concatenate(parts)[~is_finite]
        with self._launching:
            exact = self._call(partial(reference.latents, frames, job.max_value, gpu_first=True))
        for name, values in exact.items():
            latents[name][~is_finite] = values
        return np.flatnonzero(~is_finite)

    def take_busy_seconds(self) -> float:
        with self._counting:
            seconds, self._busy = self._busy, 0.0
        return seconds

    def _choices(self) -> Choices:
        job, precision = self.job, self.job.precision
        row_bytes = job.sample[0].nbytes + sum(x[0].nbytes for x in job.expected.values())
        # A unit's last batch runs at full size, so a unit must have several.
        largest = max(min(_MOST_BATCH_BYTES // row_bytes, self.max_batch // 8), 1)
        # Each of these is for one shape, and buckets have dozens.
        has_one_shape = not job.fitting.buckets
        if job.settings.compile and not has_one_shape:
            self._fallbacks.append(not_used("torch.compile", MANY_SHAPES))
        return Choices(
            batch_size=self.batch_size,
            largest_batch=None if job.settings.batch_size else largest,
            channels_last=(precision.dtype, precision.float32_as) != (torch.float32, "ieee"),
            search=has_one_shape and any(weight.ndim > 3 for weight in job.model.parameters()),
            compiled=has_one_shape and job.settings.compile,
            graph=has_one_shape and job.model.capturable,
        )

    def _call(self, function: Callable[[], T], search: bool = False) -> T:
        """Run a function on a launching thread and the compute stream."""

        def on_stream() -> T:
            with torch.cuda.device(self.device), torch.cuda.stream(self._compute):
                return function()

        return self._threads[search].submit(on_stream).result()

    def _attempt(self, candidate: Candidate, function: Callable[[], T]) -> T | Trial:
        """Return the function's result, or else record the candidate's failure and return that."""
        try:
            return self._call(function, candidate.search)
        except Exception as error:  # a model, a compiler or a capture may raise anything
            self._note_failure(str(candidate), error)
        self._trials.append(trial := Trial(candidate, 0.0, self._failure, self._is_full))
        self._runner = None
        self._release_memory()  # only now, since the error held the attempt's tensors
        return trial

    def _note_failure(self, encoder: str, error: Exception) -> None:
        self._failure = cause(error)
        said_so = bool(_OUT_OF_MEMORY.search(str(error)))
        self._is_full = said_so or isinstance(error, torch.OutOfMemoryError)
        self._fallbacks.append(not_used(encoder, self._failure))

    def _load(self, form: str) -> bool:
        job, device = self.job, self.device
        try:
            load = partial(network_in_form, job.model, form, device, job.precision.dtype)
            self._weights = Weights(job, self._call(load), device)
        except Exception as error:  # a forward that does not suit the form may raise anything
            self._note_failure(form, error)
        return self._weights is not None

    def _new_runner(self, candidate: Candidate) -> Runner:
        assert self._weights
        torch.cuda.empty_cache()  # a graph or another shape cannot use the last one's blocks
        return Runner(self._weights, candidate)

    def _try(self, candidate: Candidate) -> Trial:
        def timed() -> Trial:
            frames = repeated_sample(self.job, candidate.batch_size)
            latents, seconds = self._new_runner(candidate).timed(frames)
            check_latents(self.job, latents)
            self._trials.append(trial := Trial(candidate, seconds))
            return trial

        return self._attempt(candidate, timed)

    def _start(self, candidate: Candidate) -> Checked | None:
        """Make a candidate the one that encodes, with a smaller batch if it must be."""
        while candidate.batch_size:
            outcome = self._attempt(candidate, partial(self._install, candidate))
            if not isinstance(outcome, Trial):
                tuning = [{"device": self.spec.name} | trial.to_json() for trial in self._trials]
                has_bf16 = torch.cuda.get_device_capability(self.device) >= (8, 0)
                fallbacks, size = [*self._fallbacks], candidate.batch_size
                return Checked(str(candidate), fallbacks, size, outcome, tuning, has_bf16)
            if not outcome.out_of_memory:
                break
            candidate = candidate.halved()
        return None

    def _install(self, candidate: Candidate) -> float:
        """Build the runner that will encode, and check it. The first one also gets the ring."""
        job, size = self.job, candidate.batch_size
        runner = self._new_runner(candidate)
        slots = self._slots or [Slot(job, size, self.device) for _ in range(_SLOTS)]

        def through_a_slot(frames: Frames) -> Arrays:
            slots[0].fill([frames])
            slots[0].enqueue(runner)
            return slots[0].result()[0]

        error = check_encoder(job, runner.encode if self._slots else through_a_slot, size)
        if error is None and candidate != Candidate(PLAIN, False, size):
            raise Mismatch("every image of the self-check overflows, so it cannot be checked")
        if not self._slots:
            self._slots, self.batch_size, self._ring = slots, size, SimpleQueue[Slot]()
            for slot in slots:
                self._ring.put(slot)
        self._runner = runner
        return error or 0.0

    def _launch(self, slot: Slot) -> None:
        while self._runner:
            candidate = self._runner.candidate
            outcome = self._attempt(candidate, partial(self._enqueue, slot))
            if not isinstance(outcome, Trial):
                return
            if outcome.out_of_memory and (checked := self._start(candidate.halved())):
                self.checked = checked
        raise self._stopped(self._failure)

    def _stopped(self, reason: str) -> DeviceFailed:
        return DeviceFailed(
            f"{self.spec.name}: stopped encoding ({reason}). "
            "Run the same command to go on, or use other `devices`."
        )

    def _enqueue(self, slot: Slot) -> None:
        assert self._runner
        slot.enqueue(self._runner)

    def _nothing_works(self) -> PylatentError:
        if self._is_full:
            lower = "a lower `precision`, " * (self.job.precision.dtype == torch.float32)
            return PylatentError(
                f"{self.spec.name}: cannot encode even one frame ({self._failure}). "
                f"Free some of its memory, or use {lower}a smaller `size` or `devices='cpu'`."
            )
        return PylatentError(
            f"{self.spec.name}: even the plain module fails there ({self._failure}), so nothing "
            "was stored. Use a higher `precision`, or `devices='cpu'`."
        )

    def _release_memory(self) -> None:
        try:
            self._call(release_memory)
        except RuntimeError as error:  # a fault on the card fails every later call
            raise DeviceFailed(
                f"{self.spec.name}: has stopped working. {self._fallbacks[-1]} "
                "Run the same command to go on, or use other `devices`."
            ) from error

    def _release(self) -> None:
        with torch.cuda.device(self.device):
            try:
                # No copy may outlast its buffers.
                for stream in self._compute, *(slot.stream for slot in self._slots):
                    stream.synchronize()
            except RuntimeError:  # a fault on the card fails every later call, and was reported
                return
            self._weights, self._runner, self._slots, self._ring = None, None, [], SimpleQueue()
            release_memory()
