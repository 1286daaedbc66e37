"""FCN5, the five-layer student of Taskonomy's encoder, under the keys of jozhang97/side-tuning."""

from pathlib import Path
from typing import Self

import torch
from torch import nn

from ...base import State
from .decoder import CHANNELS
from .encoder import MidLevelEncoder

# The `weights_hash` of side-tuning's TASK-distilled.pth, in all eight files that were compared.
_PUBLISHED_WEIGHTS = "a1441a462e12fa8d35952c60d53ec0cf"


def _stage(before: int, after: int, kernel: int, stride: int, padding: int) -> nn.Sequential:
    convolution = nn.Conv2d(before, after, kernel, stride, padding, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(2, after), nn.ReLU(inplace=True))


class FCN5(MidLevelEncoder):
    """Five convolutions and a skip connection, with an optional residual branch."""

    architecture = "fcn5"
    # With four frames, malloc may give back a batch's memory and fault it in again.
    cpu_batch_pixels, gpu_batch_pixels = 2 * 256 * 256, 256 * 256 * 256

    def __init__(self, group_norm: bool = True, residual: bool = False) -> None:
        super().__init__(group_norm)
        self.conv1 = _stage(3, 64, 8, 4, 2)
        self.conv2 = _stage(64, 256, 3, 2, 1)
        self.conv3 = _stage(256, 256, 3, 2, 1)
        self.conv4 = _stage(256, 64, 3, 1, 1)
        self.conv5 = _stage(64, CHANNELS, 3, 1, 1)
        self.skip = _stage(256, CHANNELS, 3, 2, 1)
        self.residual = None
        if residual:
            self.residual = nn.Sequential(_stage(3, 64, 8, 4, 2)[0], _stage(64, 256, 3, 2, 1)[0])
        self.groupnorm = nn.GroupNorm(2, CHANNELS)

    @classmethod
    def sized_for(cls, state: State) -> Self:
        """Add the residual branch if the weights have one."""
        return cls(residual=any(key.startswith("residual.") for key in state))

    @classmethod
    def completed(cls, state: State) -> State:
        """Start a missing final GroupNorm as the official loader does: they trained without it."""
        if any(key.startswith("groupnorm.") for key in state):
            return state
        return {**state, "groupnorm.weight": torch.ones(8), "groupnorm.bias": torch.zeros(8)}

    def after_loading(self, file: Path) -> None:
        """Warn of the published weights."""
        if self.weights_hash() == _PUBLISHED_WEIGHTS:
            self.notes += (
                f"{file}: holds side-tuning's published FCN5 weights, which appear untrained and "
                "are the same for different tasks. For a task's features, use taskonomy:TASK.",
            )

    def unnormalized(self, x: torch.Tensor) -> torch.Tensor:
        """Return the features before the final GroupNorm."""
        middle = self.conv2(self.conv1(x))
        if self.residual is not None:
            middle = middle + self.residual(x)
        return torch.add(self.conv5(self.conv4(self.conv3(middle))), self.skip(middle))
