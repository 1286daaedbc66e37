"""timm's ResNet of bottleneck blocks, without its classifier."""

from collections.abc import Sequence

import torch
from torch import nn

from pylatent.models.base import Latents


class Bottleneck(nn.Module):
    """Narrow to `width` channels, convolve, and widen to four times as many."""

    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _convolution(channels, width, 1, 1)
        self.conv2, self.bn2 = _convolution(width, width, 3, stride)
        self.conv3, self.bn3 = _convolution(width, 4 * width, 1, 1)
        # At full strength each block would double the variance.
        nn.init.constant_(self.bn3.weight, 0.25)
        self.downsample: nn.Module = nn.Identity()
        if channels != 4 * width:
            self.downsample = nn.Sequential(*_convolution(channels, 4 * width, 1, stride))
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.relu(self.bn1(self.conv1(x)))
        y = self.relu(self.bn2(self.conv2(y)))
        y = self.bn3(self.conv3(y))
        y += self.downsample(x)
        result: torch.Tensor = self.relu(y)
        return result


class ResNet(nn.Module):
    """`depths` gives the number of blocks in each stage."""

    def __init__(self, depths: Sequence[int]) -> None:
        super().__init__()
        self.conv1, self.bn1 = _convolution(3, 64, 7, 2)
        self.relu, self.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
        channels = 64
        for stage, depth in enumerate(depths):
            width = 64 << stage
            first = Bottleneck(channels, width, 2 if stage else 1)
            channels = 4 * width
            rest = (Bottleneck(channels, width, 1) for _ in range(depth - 1))
            self.add_module(f"layer{stage + 1}", nn.Sequential(first, *rest))
        self.global_pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def forward(self, x: torch.Tensor) -> Latents:
        for layer in self.children():
            x = layer(x)
        return {"features": x}


def _convolution(
    inputs: int, outputs: int, size: int, stride: int
) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight)  # torch's default would let the signal die out
    return convolution, nn.BatchNorm2d(outputs)
