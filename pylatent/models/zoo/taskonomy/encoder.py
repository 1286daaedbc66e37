"""Taskonomy's encoder (Zamir et al., 2018), under the state keys of alexsax/midlevel-reps.

The keys are ResNet-50's, but the pooling is aligned otherwise and the strides lie elsewhere.
"""

from pathlib import Path

import torch
from torch import nn

from ...base import State
from .decoder import CHANNELS
from .midlevel import MidLevelEncoder
from .weights import HASHES


class _Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, width, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, stride, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = nn.Conv2d(width, 4 * width, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(4 * width)
        self.downsample: nn.Module = nn.Identity()
        if channels != 4 * width:
            widen = nn.Conv2d(channels, 4 * width, 1, bias=False)
            self.downsample = nn.Sequential(widen, nn.BatchNorm2d(4 * width))
        elif stride > 1:
            self.downsample = nn.MaxPool2d(1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        shortcut: torch.Tensor = self.downsample(x)
        x = self.bn1(self.conv1(x)).relu_()
        x = self.bn2(self.conv2(x)).relu_()
        x = self.bn3(self.conv3(x))
        return torch.relu_(x + shortcut)


def _stage(channels: int, width: int, blocks: int, last_stride: int) -> nn.Sequential:
    return nn.Sequential(
        _Bottleneck(channels, width, 1),
        *(_Bottleneck(4 * width, width, 1) for _ in range(blocks - 2)),
        _Bottleneck(4 * width, width, last_stride),
    )


class TaskonomyEncoder(MidLevelEncoder):
    """A ResNet-50 whose last convolution compresses its features to 8 channels."""

    architecture = "taskonomy"
    telltale_keys = ("compress1.weight", "compress_bn.weight")

    def __init__(self, group_norm: bool = True) -> None:
        super().__init__(group_norm)
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.pool = nn.MaxPool2d(3, 2, ceil_mode=True)
        self.layer1 = _stage(64, 64, 3, last_stride=2)
        self.layer2 = _stage(256, 128, 4, last_stride=2)
        self.layer3 = _stage(512, 256, 6, last_stride=1)
        self.layer4 = _stage(1024, 512, 3, last_stride=1)
        self.compress1 = nn.Conv2d(2048, CHANNELS, 3, 1, 1, bias=False)
        self.compress_bn = nn.BatchNorm2d(CHANNELS)
        self.groupnorm = nn.GroupNorm(CHANNELS, CHANNELS, affine=False)

    def unnormalized(self, x: torch.Tensor) -> torch.Tensor:
        """Return the features before the final GroupNorm."""
        x = self.pool(self.bn1(self.conv1(x)).relu_())
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return torch.relu_(self.compress_bn(self.compress1(x)))

    @classmethod
    def mistaken_file(cls, state: State) -> str | None:
        """Explain a decoder's file."""
        if "deconv8.1.weight" not in state and not {"fc0.weight", "bn0.weight"} <= state.keys():
            return None
        return (
            "is a Taskonomy decoder. Name the encoder; from Python, give this file to "
            "load_decoder, or to load_model as `decoder`."
        )

    def after_loading(self, file: Path) -> None:
        """Pair a file named TASK_encoder... with the TASK_decoder... beside it."""
        if (task := file.name.partition("_encoder")[0]) in HASHES:
            self.use_task_decoder(task, file.parent.resolve())
