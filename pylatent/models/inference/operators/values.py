"""What the operators take and hand to each other."""

from enum import IntEnum
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import nn

from .... import _cpu
from ....common.rows import Array
from .memory import new_images

LINE = 16  # the kernels write channels in multiples of this


class Operator(nn.Module):
    """A layer that gives the same result as torch's, in memory of its own, and keeps no input."""

    instruction_set = 0  # the fastest; tests choose others

    def __call__(self, *arguments: Any) -> Any:
        """Run `forward`, without nn.Module's search for hooks."""
        return self.forward(*arguments)


class Activation(IntEnum):
    """As in csrc/conv/plan.h."""

    NONE = 0
    RELU = 1
    SILU = 2


class Scaled(NamedTuple):
    """Stands for activation((images - mean) * gain + bias). A convolution does it as it reads."""

    images: torch.Tensor  # channels last: float32 in whole lines of channels, or uint8
    scalings: Array  # float32 (N or 1, 3, C): the mean, gain and bias
    activation: Activation = Activation.NONE

    @property
    def argument(self) -> tuple[int, int, int]:
        """The scalings, as the extension takes them."""
        stride = self.scalings.strides[0] // 4 if len(self.scalings) > 1 else 0
        return _cpu.address_of(self.scalings), stride, self.activation

    def evaluate(self) -> torch.Tensor:
        """Return the images that it stands for."""
        x = self.images
        if x.dtype == torch.uint8:
            mean, gain, bias = torch.from_numpy(self.scalings)[..., None, None].unbind(1)
            return (x - mean) * gain + bias
        y = new_images(*x.shape)
        options = Operator.instruction_set, torch.get_num_threads()
        _cpu.apply_scalings(x.data_ptr(), nhwc(x), self.argument, y.data_ptr(), *options)
        return y


def is_plain(x: Any) -> TypeGuard[torch.Tensor]:
    """Tell whether the kernels can read a tensor's memory, once it is contiguous."""
    return (
        type(x) in (torch.Tensor, nn.Parameter)
        and x.dtype == torch.float32
        and x.is_cpu
        and x.layout == torch.strided
        and not (x.is_nested or x.is_neg())
        and x.numel() > 0
    )


def pair(sides: Any) -> tuple[int, int]:
    """Return a layer's setting as (down, across). torch takes one number for both."""
    values = np.ravel(sides).tolist()
    return values[0], values[-1]


def channels_last(x: torch.Tensor) -> torch.Tensor:
    """Return images whose memory is dense NHWC."""
    return x.contiguous(memory_format=torch.channels_last)


def nhwc(x: torch.Tensor) -> tuple[int, int, int, int]:
    """Return the shape of NCHW images, in the order of the extension."""
    count, channels, height, width = x.shape
    return count, height, width, channels
