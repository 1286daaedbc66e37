"""A convolution for inference on the CPU, through oneDNN."""

from typing import Any, TypeGuard

import torch
from torch import nn

_ONEDNN = torch.ops.mkldnn


def is_plain_convolution(layer: object) -> TypeGuard[nn.Conv2d]:
    return (
        type(layer) is nn.Conv2d
        and layer.padding_mode == "zeros"
        and not isinstance(layer.padding, str)
    )


class FusedConvolution(nn.Module):
    """relu(convolution(x) + shortcut) in one pass, on weights that are laid out once."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self.geometry: Any = (layer.padding, layer.stride, layer.dilation, layer.groups)
        self.relu = False
        self.overwrites_shortcut = False
        # oneDNN chooses the layout by the input's shape, which the first call shows.
        self._packed: torch.Tensor | None = None

    def forward(self, x: torch.Tensor, shortcut: Any = None) -> Any:
        if x.ndim == 3:
            return self._finish(self._convolve(x[None], relu=False)[0], shortcut)
        if shortcut is None:
            return self._convolve(x, self.relu)
        if not self._is_like_output(shortcut, x):
            return self._finish(self._convolve(x, relu=False), shortcut)
        x, *operands = self._operands(x)
        operands += ["add", None, "relu" if self.relu else None, [], None]
        if self.overwrites_shortcut:
            return _ONEDNN._convolution_pointwise_.binary(shortcut, x, *operands)
        return _ONEDNN._convolution_pointwise.binary(x, shortcut, *operands)

    def _convolve(self, x: torch.Tensor, relu: bool) -> Any:
        return _ONEDNN._convolution_pointwise(
            *self._operands(x), "relu" if relu else "none", [], ""
        )

    def _operands(self, x: torch.Tensor) -> tuple[Any, ...]:
        if self._packed is None:
            self._packed = _ONEDNN._reorder_convolution_weight(self.weight, *self.geometry, x.shape)
        x = x.contiguous(memory_format=torch.channels_last)
        return x, self._packed, self.bias, *self.geometry

    def _finish(self, y: torch.Tensor, shortcut: Any) -> torch.Tensor:
        y = y if shortcut is None else y + shortcut
        return y.relu_() if self.relu else y

    def _is_like_output(self, shortcut: Any, x: torch.Tensor) -> bool:
        sides = zip(x.shape[2:], self.weight.shape[2:], *self.geometry[:3], strict=True)
        size = [
            (side + 2 * pad - dilation * (kernel - 1) - 1) // stride + 1
            for side, kernel, pad, stride, dilation in sides
        ]
        return (
            isinstance(shortcut, torch.Tensor)
            and shortcut.dtype == x.dtype
            and shortcut.shape == (len(x), len(self.weight), *size)
        )
