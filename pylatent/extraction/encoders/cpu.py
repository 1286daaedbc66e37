"""The encode stage on the CPU."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from ...common.rows import Arrays
from ...common.tensors import CPU, Images, as_tensor
from ...common.threads import call_on_one_core
from ...errors import PylatentError, cause
from ...images.fit import Frames
from ...models.inference.encodable import Encode, Latents
from ...models.inference.identity import is_self_contained
from ...models.inference.native import NativeEncoder, is_small_vae
from ...models.inference.precision import precision_context
from ...models.inference.prepare import Prepared, not_used, prepare_for_cpu, prepare_network
from ...models.inference.scaling import from_frames
from .base import MANY_SHAPES, Checked, Encoder
from .self_check import Mismatch, check_encoder

# The native encoder keeps no activations for a batch, and fewer batches hold the GIL for less time.
NATIVE_BATCH = 384
_MAX_NATIVE_PARTS = 3  # a call for each of so few costs less than copying them together


class CpuEncoder(Encoder):
    """Encodes one batch per core, since a batch split over all cores stalls if one is busy."""

    batches_ahead = 4

    def set_up(self) -> Checked:
        job, fallbacks = self.job, []
        self.workers = self.spec.threads
        self.enter_context(precision_context(CPU))
        if job.settings.compile and job.fitting.buckets:
            fallbacks.append(not_used("torch.compile", MANY_SHAPES))
        elif job.settings.compile:
            try:
                return self._check(self._compiled())
            except Exception as error:  # torch.compile raises many kinds
                fallbacks.append(not_used("torch.compile", cause(error)))
        self.shrinks_batches = is_self_contained(job.model) and not job.settings.batch_size

        def prepare() -> Checked:
            prepared = prepare_for_cpu(job.model, job.precision.dtype, job.sample.itemsize == 1)
            if isinstance(prepared.run, NativeEncoder) and not job.settings.batch_size:
                self.batch_size = min(NATIVE_BATCH, self.max_batch)
                self.batches_ahead //= 2  # they are twice the usual size
            return self._check(prepared._replace(fallbacks=(*fallbacks, *prepared.fallbacks)))

        try:
            return call_on_one_core(prepare) if is_small_vae(job.model) else prepare()
        except Mismatch as error:
            raise PylatentError(
                f"cpu: {error}, so nothing was stored. "
                "Use a higher `precision`, or other `devices`."
            ) from None

    def encode(self, parts: Sequence[Frames]) -> Arrays:
        if isinstance(self._encode, NativeEncoder):
            few = parts if len(parts) <= _MAX_NATIVE_PARTS else [np.concatenate(parts)]
            return self._encode.encode_parts(few, self.job.max_value)
        frames = parts[0] if len(parts) == 1 else np.concatenate(parts)
        with torch.no_grad():
            latents = self._encode(frames, self.job.max_value)
        return {name: _as_float32(values).numpy() for name, values in latents.items()}

    def _check(self, prepared: Prepared[Encode]) -> Checked:
        self._encode, size = prepared.run, min(self.batch_size, len(self.job.sample))
        error = check_encoder(self.job, lambda frames: self.encode([frames]), size)
        return Checked(prepared.name, prepared.fallbacks, self.batch_size, error or 0.0)

    def _compiled(self) -> Prepared[Encode]:
        """Compiled code is for one shape and thread count, so one thread runs it on all cores."""
        job, dtype, size = self.job, self.job.precision.dtype, self.batch_size
        network = prepare_network(job.model, dtype, operators=False)
        compiled = from_frames(
            network.run, job.model.input, job.max_value, dtype, torch.channels_last, compiled=True
        )
        thread = ThreadPoolExecutor(1, "pylatent-compiled", torch.set_num_threads, (self.workers,))
        self.enter_context(thread)

        def run(frames: Images) -> Latents:
            padded = as_tensor(frames)[torch.arange(size) % len(frames)]
            with torch.no_grad():
                return {name: x[: len(frames)].clone() for name, x in compiled(padded).items()}

        name = f"{network.name}, torch.compile"
        return Prepared(lambda frames, _: thread.submit(run, frames).result(), name)


def _as_float32(values: torch.Tensor) -> torch.Tensor:
    """Do as `float` does, which hands over the GIL even where it has nothing to do."""
    return values if values.dtype == torch.float32 else values.float()
