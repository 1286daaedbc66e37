"""A convolution for float32 inference on the CPU, through oneDNN."""

from typing import Any, TypeGuard

import torch
from torch import nn

from .winograd import WinogradConvolution, pays_off

_ONEDNN = torch.ops.mkldnn
_MAX_LAYOUTS = 6


def is_fusable(layer: object) -> TypeGuard[nn.Conv2d]:
    """Tell whether a layer is an ordinary Conv2d, padded with a number of zeros."""
    return (
        type(layer) is nn.Conv2d
        and layer.padding_mode == "zeros"
        and not isinstance(layer.padding, str)
    )


class FusedConvolution(nn.Module):
    """relu(layer(x) + shortcut) in one pass, on weights that are laid out ahead."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        self.layer = layer
        self.geometry: Any = (layer.padding, layer.stride, layer.dilation, layer.groups)
        self.relu = False
        self.overwrites_shortcut = False
        self._winograd: WinogradConvolution | None = None
        self._packed: dict[object, torch.Tensor] = {}

    def forward(self, x: torch.Tensor, shortcut: Any = None) -> Any:
        """Run the fastest method that takes these arguments."""
        if x.ndim != 4 or x.dtype != torch.float32:
            return self._finish(nn.Conv2d.forward(self.layer, x), shortcut)
        if pays_off(self.layer, x):
            self._winograd = self._winograd or WinogradConvolution(self.layer)
            y = self._winograd(x, self.relu and shortcut is None)
            return y if shortcut is None else self._finish(y, shortcut)
        x = x.contiguous(memory_format=torch.channels_last)
        operands: list[Any] = [self._weight_for(x), self.layer.bias, *self.geometry]
        if shortcut is None:
            return _ONEDNN._convolution_pointwise(
                x, *operands, "relu" if self.relu else "none", [], ""
            )
        if not self._is_like_output(shortcut, x):
            return self._finish(nn.Conv2d.forward(self.layer, x), shortcut)
        operands += ["add", None, "relu" if self.relu else None, [], None]
        if self.overwrites_shortcut:
            return _ONEDNN._convolution_pointwise_.binary(shortcut, x, *operands)
        return _ONEDNN._convolution_pointwise.binary(x, shortcut, *operands)

    def _weight_for(self, x: torch.Tensor) -> torch.Tensor:
        """Lay the weight out for this shape and thread count. Any other layout is very slow."""
        key = x.shape, torch.get_num_threads()
        if (weight := self._packed.get(key)) is None:
            if len(self._packed) >= _MAX_LAYOUTS:
                self._packed.clear()
            weight = _ONEDNN._reorder_convolution_weight(self.layer.weight, *self.geometry, x.shape)
            self._packed[key] = weight
        return weight

    def _finish(self, y: torch.Tensor, shortcut: Any) -> torch.Tensor:
        y = y if shortcut is None else y + shortcut
        return y.relu_() if self.relu else y

    def _is_like_output(self, shortcut: Any, x: torch.Tensor) -> bool:
        if not isinstance(shortcut, torch.Tensor) or shortcut.dtype != x.dtype:
            return False
        outputs, _, *kernels = self.layer.weight.shape
        size = [
            (side + 2 * pad - dilation * (kernel - 1) - 1) // stride + 1
            for side, kernel, pad, stride, dilation in zip(
                x.shape[2:], kernels, *self.geometry[:3], strict=True
            )
        ]
        return shortcut.shape == (len(x), outputs, *size)
