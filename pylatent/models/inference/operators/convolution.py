"""Convolutions and linear layers, with their neighbours fused in."""

from typing import Any

import numpy as np
import torch
from torch import nn

from .... import _cpu
from ..graph import is_ordinary
from .memory import new_images, new_rows
from .values import LINE, Operator, Scaled, channels_last, is_plain, nhwc, pair

Padding = tuple[int, int, int, int]  # left, right, top and bottom, as `pad` takes it
_UNSCALED = 0, 0, 0
_ONE_PIXEL = (1, 1), (1, 1), (1, 1), (0, 0)


def has_native_form(layer: Any) -> bool:
    """Tell whether `Convolution` or `Linear` can replace a layer."""
    is_known = type(layer) is nn.Linear or (is_ordinary(layer) and layer.groups == 1)
    return is_known and is_plain(layer.weight) and (layer.bias is None or is_plain(layer.bias))


class _Kernel:
    """The extension's convolution, and the arrays that it reads. Its outputs are whole lines."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, window: Any) -> None:
        outputs, inputs = weight.shape[:2]
        self.outputs = outputs + (spare := -outputs % LINE)
        weight = nn.functional.pad(weight, (0,) * 7 + (spare,)) if spare else weight
        self._weight, self._bias = channels_last(weight), weight.new_zeros(self.outputs)
        self._bias[:outputs] = 0 if bias is None else bias
        arrays = self._weight.data_ptr(), self._bias.data_ptr()
        self.run = _cpu.Convolution(
            inputs, self.outputs, window, *arrays, Operator.instruction_set
        ).run


class Convolution(Operator):
    """relu(layer(pad(x)) + shortcut) in one pass. With `gives_moments`, it returns those too."""

    def __init__(self, layer: nn.Conv2d, padding: Padding = (0, 0, 0, 0)) -> None:
        super().__init__()
        self.relu = self.overwrites_shortcut = self.gives_moments = False
        self._layer, self._padding = [layer], padding  # in a list, so that it is no submodule
        self._outputs, self._inputs, *size = layer.weight.shape
        self._stride, dilation, own = map(pair, (layer.stride, layer.dilation, layer.padding))
        before, after = (own[0] + padding[2], own[1] + padding[0]), (padding[3], padding[1])
        self._margins = [
            before[axis] + own[axis] + after[axis] - dilation[axis] * (size[axis] - 1) - 1
            for axis in (0, 1)
        ]
        self._kernel = _Kernel(layer.weight, layer.bias, (size, self._stride, dilation, before))

    def forward(self, input: Any, shortcut: Any = None) -> Any:
        """Run the kernel, and leave to torch whatever that does not take."""
        scaled = input if isinstance(input, Scaled) else None
        x = scaled.images if scaled else input
        if not (shape := self._output_shape(x) if scaled or is_plain(x) else None):
            x = scaled.evaluate() if scaled else x
            x = nn.functional.pad(x, self._padding) if any(self._padding) else x
            return self._finish(nn.Conv2d.forward(self._layer[0], x), shortcut)
        is_whole = shape[1] == self._outputs
        is_fused = shortcut is None or (is_whole and is_plain(shortcut) and shortcut.shape == shape)
        x, added = channels_last(x), None
        if is_fused and shortcut is not None:
            added = channels_last(shortcut)
        y = added if added is not None and self.overwrites_shortcut else new_images(*shape)
        moments = None
        if self.gives_moments and is_fused and is_whole:
            moments = np.empty((shape[0], 2, shape[1]))
        self._kernel.run(
            x.data_ptr(),
            nhwc(x),
            x.dtype == torch.uint8,
            scaled.argument if scaled else _UNSCALED,
            shape[2:],
            y.data_ptr(),
            0 if added is None else added.data_ptr(),
            self.relu and is_fused,
            0 if moments is None else _cpu.address_of(moments),
            torch.get_num_threads(),
        )
        y = y if is_whole else channels_last(y[:, : self._outputs])
        if not is_fused:
            return self._finish(y, shortcut)
        return (y, moments) if self.gives_moments else y

    def _output_shape(self, x: torch.Tensor) -> tuple[int, int, int, int] | None:
        """Return the shape that the kernel writes, or None if it does not take `x`."""
        if x.ndim != 4:
            return None
        count, channels, height, width = x.shape
        height = (height + self._margins[0]) // self._stride[0] + 1
        width = (width + self._margins[1]) // self._stride[1] + 1
        is_valid = channels == self._inputs and min(count, height, width) > 0
        return (count, self._kernel.outputs, height, width) if is_valid else None

    def _finish(self, y: torch.Tensor, shortcut: Any) -> Any:
        y = y if shortcut is None else y + shortcut
        y = y.relu_() if self.relu else y
        return (y, None) if self.gives_moments else y


class Linear(Operator):
    """A linear layer, as a 1x1 convolution of one row of pixels."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self._layer = [layer]  # in a list, so that it is no submodule
        self._outputs, self._inputs = layer.weight.shape
        self._kernel = _Kernel(layer.weight[..., None, None], layer.bias, _ONE_PIXEL)

    def forward(self, input: Any) -> torch.Tensor:
        """Run the kernel, and leave to torch whatever that does not take."""
        if not is_plain(input) or input.shape[-1:] != (self._inputs,):
            return nn.Linear.forward(self._layer[0], input)
        x, rows, outputs = input.contiguous(), input.numel() // self._inputs, self._kernel.outputs
        y = new_rows(*x.shape[:-1], outputs)
        source = x.data_ptr(), (1, 1, rows, self._inputs), False, _UNSCALED
        self._kernel.run(*source, (1, rows), y.data_ptr(), 0, False, 0, torch.get_num_threads())
        return y if outputs == self._outputs else y[..., : self._outputs].contiguous()
