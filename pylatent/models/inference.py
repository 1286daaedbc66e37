"""A copy of a model that is made for speed."""

import copy
from collections.abc import Callable

import torch

from ..kernels import preprocess
from ..kernels.job import CPU, Images
from .base import Model

# From NHWC frames at the model's size, and their max_value, to fresh latents.
Encode = Callable[[Images, float], dict[str, torch.Tensor]]


def cpu_encoder(model: Model, dtype: torch.dtype = torch.float32) -> Encode:
    """A snapshot of the model. Threads may share it; each uses its own count of torch threads."""
    network, spec = fast_copy(model, CPU, dtype), model.input

    def encode(frames: Images, max_value: float) -> dict[str, torch.Tensor]:
        x = preprocess(
            frames, spec.mean, spec.std, max_value, dtype=dtype, memory_format=torch.channels_last
        )
        latents: dict[str, torch.Tensor] = network(x)
        return latents

    return encode


def fast_copy(model: Model, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
    """Frozen and channels_last, with each BatchNorm folded into the convolution before it."""
    network: torch.nn.Module = copy.deepcopy(model).freeze()
    if any(isinstance(layer, torch.nn.BatchNorm2d) for layer in network.modules()):
        from torch.fx.experimental.optimization import fuse  # slow to import

        network = fuse(network, inplace=True)
    return network.to(device, dtype).to(memory_format=torch.channels_last)
