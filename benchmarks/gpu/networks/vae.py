"""The encoding half of diffusers' AutoencoderKL, which is all that an extraction runs."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import nn

from pylatent.models.base import Latents

_LATENT_CHANNELS = 4
# diffusers divides each residual sum by a factor. That is a pass over memory even though it is 1.
_OUTPUT_SCALE = 1.0


def _norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(32, channels, 1e-6)


class Residual(nn.Module):
    """Two convolutions, each after a norm and a SiLU, beside a shortcut."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = _norm(inputs), nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm2, self.conv2 = _norm(outputs), nn.Conv2d(outputs, outputs, 3, padding=1)
        self.conv_shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)
        self.nonlinearity = nn.SiLU()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.conv1(self.nonlinearity(self.norm1(x)))
        y = self.conv2(self.nonlinearity(self.norm2(y)))
        result: torch.Tensor = (self.conv_shortcut(x) + y) / _OUTPUT_SCALE
        return result


class Attention(nn.Module):
    """Self-attention over the pixels, with one head."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.group_norm = _norm(channels)
        self.to_q, self.to_k, self.to_v = (nn.Linear(channels, channels) for _ in range(3))
        self.to_out = nn.Sequential(nn.Linear(channels, channels))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        pixels = self.group_norm(x.flatten(2)).transpose(1, 2)
        query, key, value = (layer(pixels)[:, None] for layer in (self.to_q, self.to_k, self.to_v))
        mixed = nn.functional.scaled_dot_product_attention(query, key, value)[:, 0]
        y: torch.Tensor = self.to_out(mixed).transpose(1, 2).reshape(x.shape)
        return (y + x) / _OUTPUT_SCALE


class Middle(nn.Module):
    """Attention between two residual blocks."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(Residual(channels, channels) for _ in range(2))
        self.attentions = nn.Sequential(Attention(channels))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.resnets[1](self.attentions(self.resnets[0](x)))
        return result


def _stage(inputs: int, outputs: int, halves: bool) -> nn.Module:
    layers = OrderedDict[str, nn.Module]()
    layers["resnets"] = nn.Sequential(Residual(inputs, outputs), Residual(outputs, outputs))
    if halves:
        halving = OrderedDict(
            pad=nn.ZeroPad2d((0, 1, 0, 1)), conv=nn.Conv2d(outputs, outputs, 3, 2)
        )
        layers["downsamplers"] = nn.Sequential(nn.Sequential(halving))
    return nn.Sequential(layers)


class Posterior(nn.Module):
    """`widths` gives the channels of each stage. All but the last halve the image."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        last, moments = widths[-1], 2 * _LATENT_CHANNELS
        stages = (
            _stage(widths[max(n - 1, 0)], width, n + 1 < len(widths))
            for n, width in enumerate(widths)
        )
        self.encoder = nn.Sequential(
            OrderedDict(
                conv_in=nn.Conv2d(3, widths[0], 3, padding=1),
                down_blocks=nn.Sequential(*stages),
                mid_block=Middle(last),
                conv_norm_out=_norm(last),
                conv_act=nn.SiLU(),
                conv_out=nn.Conv2d(last, moments, 3, padding=1),
            )
        )
        self.quant_conv = nn.Conv2d(moments, moments, 1)

    def forward(self, x: torch.Tensor) -> Latents:
        # diffusers tests shapes too, which keeps pylatent from tracing it.
        if x.shape[1] != 3:
            raise ValueError(f"the images must have 3 channels, got {x.shape[1]}")
        mu, logvar = self.quant_conv(self.encoder(x)).chunk(2, 1)
        return {"mu": mu, "logvar": logvar.clamp(-30, 20)}
