"""Taskonomy's encoder (Zamir et al., 2018), under the state keys of alexsax/midlevel-reps.

The keys are ResNet-50's, but the pooling is aligned otherwise and the strides lie elsewhere.
"""

from collections.abc import Mapping
from typing import Any, Self, cast

import torch
from torch import nn

from ....common.tensors import Images, as_tensor
from ...base import Decoding, Model, State
from ...inference.copies import shallow_copy
from ...inference.prepare import Function, Latents
from .decoder import CHANNELS, Features
from .midlevel import INPUT, MidLevelEncoder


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
    architecture = "taskonomy"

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
        self.stock_layers = repr(self)

    @classmethod
    def sized_for(cls, state: State) -> Self:
        return cls()

    def unnormalized(self, x: torch.Tensor) -> torch.Tensor:
        x = self.pool(self.bn1(self.conv1(x)).relu_())
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return torch.relu_(self.compress_bn(self.compress1(x)))


class TaskonomyEncoders(Model):
    """Several tasks on one input, with their features joined on the channel axis."""

    architecture = "taskonomy-tasks"

    def __init__(self, encoders: Mapping[str, MidLevelEncoder]) -> None:
        super().__init__()
        self.input = INPUT
        self.encoders = nn.ModuleDict(encoders)

    def _each(self) -> dict[str, Any]:
        """By task, under this model's rule for input."""
        twins = {task: shallow_copy(encoder) for task, encoder in self.encoders.items()}
        for twin in twins.values():
            vars(twin)["input"] = self.input
        return twins

    @property
    def group_norm(self) -> bool:
        return all(encoder.group_norm for encoder in self._each().values())

    @group_norm.setter
    def group_norm(self, value: bool) -> None:
        encoders = self._each()  # copies, because a `fitted` twin shares the present ones
        for encoder in encoders.values():
            encoder.group_norm = value
        self.encoders = nn.ModuleDict(encoders).train(self.training)

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"features": torch.cat([one(x)["features"] for one in self.encoders.values()], 1)}

    def batch_size_on(self, device: torch.device) -> int:
        return min(int(one.batch_size_on(device)) for one in self._each().values())

    def size_problem(self) -> str | None:
        return next(filter(None, (one.size_problem() for one in self._each().values())), None)

    def latent_bounds(self, field: str) -> tuple[float, float]:
        lows, highs = zip(*(one.latent_bounds(field) for one in self._each().values()), strict=True)
        return min(lows), max(highs)

    def recipe(self) -> dict[str, Any]:
        return super().recipe() | {"group_norm": self.group_norm, "tasks": list(self.encoders)}

    def graph_functions(self) -> tuple[Function, Decoding | None]:
        parts = {task: cast(Model, one).graph_functions() for task, one in self.encoders.items()}
        decodings = {task: decoding for task, (_, decoding) in parts.items() if decoding}
        if len(decodings) < len(parts):
            return self.__call__, None

        def encode(x: torch.Tensor) -> Latents:
            each = [function(x) for function, _ in parts.values()]
            return {name: torch.cat([one[name] for one in each], 1) for name in each[0]}

        def decode(z: torch.Tensor) -> Latents:
            pairs = zip(decodings.items(), z.split(CHANNELS, 1), strict=True)
            return {task: one.function(part)["output"] for (task, one), part in pairs}

        decoders = nn.ModuleList(decoding.network for decoding in decodings.values())
        return encode, Decoding("unnormalized", decode, decoders)

    def decode(self, features: Features) -> dict[str, torch.Tensor]:
        """Each task's output, from the joined un-normalised features."""
        parts = as_tensor(features).chunk(len(self.encoders), -3)
        pairs = zip(self._each().items(), parts, strict=True)
        return {task: encoder.decode(part) for (task, encoder), part in pairs}

    def reconstruct(self, images: Images, *, max_value: float = 255.0) -> dict[str, torch.Tensor]:
        encoders = self._each().items()
        return {task: one.reconstruct(images, max_value=max_value) for task, one in encoders}
