"""GroupNorm for float32 inference on the CPU, on channels-last images."""

import torch
from torch import nn

_VALUES_AT_ONCE = 1 << 16  # few enough to stay in the cache


class CentredGroupNorm(nn.Module):
    """A GroupNorm that subtracts the mean before it squares.

    torch's channels-last kernel does not, and loses so many digits on large or flat images that
    SDXL's VAE would fail the self-check.
    """

    def __init__(self, layer: nn.GroupNorm) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Normalise `x`, and leave other layouts and types to torch."""
        layer = self.layer
        pixels = x.movedim(1, -1)
        if x.dtype != torch.float32 or x.ndim < 3 or not (x.numel() and pixels.is_contiguous()):
            return nn.GroupNorm.forward(layer, x)
        pixels = pixels.flatten(1, -2)  # (N, H * W, C)
        mean = self._group_means(pixels.mean(1, keepdim=True))
        strips = pixels.split(max(_VALUES_AT_ONCE // x.shape[1], 1), 1)
        squares = torch.cat([(strip - mean).square_().sum(1, keepdim=True) for strip in strips], 1)
        variance = self._group_means(squares.sum(1, keepdim=True) / pixels.shape[1])
        gain = (variance + layer.eps).rsqrt()
        gain = gain if layer.weight is None else gain * layer.weight
        offset = -mean * gain if layer.bias is None else layer.bias - mean * gain
        return torch.addcmul(offset, pixels, gain).view(x.movedim(1, -1).shape).movedim(-1, 1)

    def _group_means(self, by_channel: torch.Tensor) -> torch.Tensor:
        """Give each channel of (N, 1, C) the mean of its group."""
        groups = torch.unflatten(by_channel, 2, (self.layer.num_groups, -1))
        return groups.mean(3, keepdim=True).expand_as(groups).flatten(2)
