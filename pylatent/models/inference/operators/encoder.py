"""Running a network that may have operators on frames."""

import weakref
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from ....common.rows import Array
from ....common.tensors import CPU, Images, as_tensor
from ....kernels.constants import channel_constants
from ...inputs import InputSpec
from ..encodable import Latents, encode_with
from ..precision import precision_context
from .fusion import takes_bytes
from .memory import trim
from .replay import Replaying
from .values import Scaled, channels_last


class OperatorEncoder:
    """An `Encode` for the CPU. First layers that are operators read the bytes themselves."""

    def __init__(
        self, network: nn.Module, spec: InputSpec, dtype: torch.dtype, native_functions: bool
    ) -> None:
        self._network: Callable[[Any], Latents] = (
            Replaying(network) if native_functions else network
        )
        self._spec, self._dtype = spec, dtype
        self._takes_bytes = takes_bytes(network)
        if isinstance(network, fx.GraphModule):  # its cycles would keep the weights for long
            weakref.finalize(self, network._modules.clear).atexit = False

    def __call__(self, frames: Images, max_value: float) -> Latents:
        """Encode NHWC frames of the model's size."""
        if self._takes_bytes and frames.itemsize == 1 and frames.ndim == 4:
            images = channels_last(as_tensor(frames).cpu().permute(0, 3, 1, 2))
            spec, channels = self._spec, images.shape[1]
            with precision_context(CPU):
                latents = self._network(
                    Scaled(images, _scalings(spec.mean, spec.std, max_value, channels))
                )
        else:
            latents = encode_with(self._network, self._spec, CPU, self._dtype, frames, max_value)
        # Copies, or a small result would keep a large block of activations.
        latents = {k: x.clone(memory_format=torch.contiguous_format) for k, x in latents.items()}
        trim()
        return latents


@lru_cache(16)
def _scalings(
    mean: float | tuple[float, ...], std: float | tuple[float, ...], max_value: float, channels: int
) -> Array:
    """Return the offset and gain of `preprocess`, and its fill of 0 as the bias."""
    constants = channel_constants(mean, std, max_value, 0, (channels,))
    return np.frombuffer(constants, np.float32).reshape(1, 3, -1).copy()
