"""Max pooling. torch's also finds where each maximum is, which takes most of its time."""

from typing import Any

import torch
from torch import nn

from .... import _cpu
from .memory import new_images
from .values import LINE, Operator, channels_last, is_plain, nhwc, pair


def is_plain_pool(layer: object) -> bool:
    """Tell whether `MaxPool` can replace a layer. Each of its windows then holds a pixel."""
    return (
        type(layer) is nn.MaxPool2d
        and not layer.return_indices
        and bool(layer.stride)
        and pair(layer.dilation) == (1, 1)
        and all(0 <= 2 * pair(layer.padding)[n] <= pair(layer.kernel_size)[n] for n in (0, 1))
    )


class MaxPool(Operator):
    """A MaxPool2d on channels-last images."""

    def __init__(self, layer: nn.MaxPool2d) -> None:
        super().__init__()
        self._layer = [layer]  # in a list, so that it is no submodule
        self._rounds_up = layer.ceil_mode
        self._window = [pair(x) for x in (layer.kernel_size, layer.stride, 1, layer.padding)]

    def forward(self, input: Any) -> Any:
        """Run the kernel, and leave to torch whatever that does not take."""
        is_native = is_plain(input) and input.ndim == 4 and input.shape[1] % LINE == 0
        size = [self._side(input.shape[2 + axis], axis) for axis in (0, 1)] if is_native else [0]
        if min(size) < 1:
            return nn.MaxPool2d.forward(self._layer[0], input)
        x, y = channels_last(input), new_images(*input.shape[:2], *size)
        options = Operator.instruction_set, torch.get_num_threads()
        _cpu.max_pool(x.data_ptr(), nhwc(x), self._window, size, y.data_ptr(), *options)
        return y

    def _side(self, side: int, axis: int) -> int:
        size, stride, _, padding = (sides[axis] for sides in self._window)
        count = (side + 2 * padding - size + (stride - 1) * self._rounds_up) // stride + 1
        return min(count, (side + padding - 1) // stride + 1)  # no window starts beyond the image
