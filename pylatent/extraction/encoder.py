"""The encode stage, as the pipeline sees it, and its CPU form."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Self

import numpy as np
import torch

from ..fitting import Frames
from ..kernels import preprocess
from ..models import Model
from ..models.inference import cpu_encoder
from ..models.precision import PRECISIONS, arithmetic
from ..store.tensors import Arrays
from .settings import Settings


class Encoder(ExitStack):
    """Inside its `with` block, `workers` threads may call `encode` at once."""

    workers: int
    readers: int  # threads that it takes to keep the workers fed

    def __init__(self, model: Model, settings: Settings, max_value: float) -> None:
        super().__init__()
        self.model = model
        self.device = torch.device(settings.device)
        self.precision = PRECISIONS[settings.precision]
        self.batch_size = settings.batch_size
        self.max_value = max_value

    def encode(self, runs: Sequence[Frames]) -> Arrays:
        """The float32 latents of at most `batch_size` frames, given in pieces."""
        raise NotImplementedError

    def scale(self, frames: Frames | torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        spec = self.model.input
        return preprocess(
            frames, spec.mean, spec.std, self.max_value,
            dtype=self.precision.dtype, memory_format=torch.channels_last, out=out,
        )  # fmt: skip


class CpuEncoder(Encoder):
    """A batch to a core, because a batch split over all cores stalls whenever one is busy."""

    def __init__(self, model: Model, settings: Settings, max_value: float) -> None:
        super().__init__(model, settings, max_value)
        self.workers = settings.threads
        self.readers = 1 + settings.threads // 8
        self._encode = cpu_encoder(model, self.precision.dtype)

    def __enter__(self) -> Self:
        self.enter_context(arithmetic(self.device))
        return self

    def encode(self, runs: Sequence[Frames]) -> Arrays:
        latents = self._encode(runs[0] if len(runs) == 1 else np.concatenate(runs), self.max_value)
        return {name: values.float().numpy() for name, values in latents.items()}
