"""A copy of a model that is made for speed."""

import copy

import torch

from .base import Model


def fast_copy(model: Model, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
    """Frozen and channels_last, with each BatchNorm folded into the convolution before it."""
    network: torch.nn.Module = copy.deepcopy(model).freeze()
    if any(isinstance(layer, torch.nn.BatchNorm2d) for layer in network.modules()):
        from torch.fx.experimental.optimization import fuse  # slow to import

        network = fuse(network, inplace=True)
    return network.to(device, dtype).to(memory_format=torch.channels_last)
