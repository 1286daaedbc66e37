"""Convolutions for float32 inference on the CPU: oneDNN's fused ones, and Winograd's method."""

import math
from itertools import product
from typing import Any, TypeGuard

import numpy as np
import numpy.typing as npt
import torch
from torch import nn

_ONEDNN = torch.ops.mkldnn
_MAX_LAYOUTS = 6
_TILE, _PATCH = 4, 6
_POINTS = np.array([0, 1, -1, 2, -0.5])  # and infinity; they round less than the usual 2 and -2
# Under these the transforms, or reading weights that are four times the size, cost what is saved.
_MIN_CHANNELS, _MIN_CHANNEL_PAIRS, _MIN_TILES = 64, 128 * 128, 16
_TILES_AT_ONCE = 128  # enough to reuse each weight, and few enough to stay in the cache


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
        if suits_winograd(self.layer, x):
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


def _evaluation(terms: int) -> npt.NDArray[np.float64]:
    """Map a polynomial's coefficients to its values. At infinity that is the leading one."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _in_two_dimensions(matrix: npt.NDArray[np.floating]) -> torch.Tensor:
    return torch.from_numpy(np.kron(matrix, matrix).astype(np.float32))


# Correlation is the transpose of multiplying polynomials: evaluate, multiply, interpolate.
_OF_KERNEL = _in_two_dimensions(_evaluation(3))
_OF_PATCH = _in_two_dimensions(np.linalg.inv(_evaluation(_PATCH)).T)
_TO_TILE = _in_two_dimensions(_evaluation(_TILE).T)


def suits_winograd(layer: nn.Conv2d, x: torch.Tensor) -> bool:
    """Tell whether Winograd's method is faster. The batch size never changes the answer."""
    return (
        layer.kernel_size == (3, 3)
        and layer.padding == layer.stride == layer.dilation == (1, 1)
        and layer.groups == 1
        and min(layer.weight.shape[:2]) >= _MIN_CHANNELS
        and math.prod(layer.weight.shape[:2]) >= _MIN_CHANNEL_PAIRS
        and math.prod(-(-side // _TILE) for side in x.shape[2:]) >= _MIN_TILES
    )


class WinogradConvolution:
    """A 3x3 convolution by Winograd's F(4x4, 3x3), as three batched matrix products.

    A 6x6 patch gives a 4x4 tile for 36 multiplications per pair of channels, instead of 144.
    """

    def __init__(self, layer: nn.Conv2d) -> None:
        self._outputs, inputs = layer.weight.shape[:2]
        by_tap = layer.weight.permute(2, 3, 1, 0).reshape(9, -1)
        self._weight = (_OF_KERNEL @ by_tap).view(-1, inputs, self._outputs)
        self._bias = layer.bias

    def __call__(self, x: torch.Tensor, relu: bool) -> torch.Tensor:
        count, _, height, width = x.shape
        rows, columns = -(-height // _TILE), -(-width // _TILE)
        y = x.new_empty(count, rows, _TILE, columns, _TILE, self._outputs)
        frame_step, row_step = (max(_TILES_AT_ONCE // n, 1) for n in (rows * columns, columns))
        for frame, row in product(range(0, count, frame_step), range(0, rows, row_step)):
            frames = slice(frame, frame + frame_step)
            target = y[frames, row : row + row_step].transpose(2, 3)
            tiles = self._tiles(_patches(x[frames], row, target.shape[1])).view(target.shape)
            torch.clamp_min(tiles, 0 if relu else -math.inf, out=target)
        whole = y.view(count, rows * _TILE, columns * _TILE, self._outputs)
        return whole[:, :height, :width].contiguous().permute(0, 3, 1, 2)

    def _tiles(self, patches: torch.Tensor) -> torch.Tensor:
        """Map (..., 6, 6, inputs) to (tiles, 16, outputs)."""
        patches = patches.reshape(-1, _PATCH**2, patches.shape[-1])
        count = len(patches)
        values = torch.bmm(_OF_PATCH.expand(count, -1, -1), patches)
        products = torch.bmm(values.transpose(0, 1), self._weight)
        if self._bias is not None:
            products[_PATCH + 1] += self._bias  # every output takes the point (1, 1) once
        return torch.bmm(_TO_TILE.expand(count, -1, -1), products.transpose(0, 1))


def _patches(x: torch.Tensor, row: int, rows: int) -> torch.Tensor:
    """Return (N, rows, columns, 6, 6, C) for those rows of tiles.

    Only that strip is padded, so it stays in the cache, and no second image is allocated.
    """
    height, width = x.shape[2:]
    top, bottom = row * _TILE - 1, (row + rows) * _TILE + 1
    margins = 0, 0, 1, 1 + -width % _TILE, max(-top, 0), max(bottom - height, 0)
    padded = nn.functional.pad(x.permute(0, 2, 3, 1)[:, max(top, 0) : bottom], margins)
    return padded.unfold(1, _PATCH, _TILE).unfold(2, _PATCH, _TILE).movedim(3, -1)
