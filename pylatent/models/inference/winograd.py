"""A 3x3 convolution by Winograd's F(4x4, 3x3), as three batched matrix products.

A 6x6 patch gives a 4x4 tile for 36 multiplications a pair of channels, where the direct sum takes
144. The points are 0, 1, -1, 2, -1/2 and infinity, which round less than the usual 2 and -2.
"""

import math
from itertools import product

import numpy as np
import numpy.typing as npt
import torch
from torch import nn

_TILE, _PATCH = 4, 6
_POINTS = np.array([0, 1, -1, 2, -0.5])
# Under these the transforms, or reading weights that are four times the size, cost what is saved.
_MIN_CHANNELS, _MIN_CHANNEL_PAIRS, _MIN_TILES = 64, 128 * 128, 16
_TILES_AT_ONCE = 128  # enough to reuse each weight, and few enough to stay in the cache


def _evaluation(terms: int) -> npt.NDArray[np.float64]:
    """Map a polynomial's coefficients to its values. At infinity that is the leading one."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _in_two_dimensions(matrix: npt.NDArray[np.floating]) -> torch.Tensor:
    return torch.from_numpy(np.kron(matrix, matrix).astype(np.float32))


# Correlation is the transpose of multiplying polynomials: evaluate, multiply, interpolate.
_OF_KERNEL = _in_two_dimensions(_evaluation(3))
_OF_PATCH = _in_two_dimensions(np.linalg.inv(_evaluation(_PATCH)).T)
_TO_TILE = _in_two_dimensions(_evaluation(_TILE).T)


def pays_off(layer: nn.Conv2d, x: torch.Tensor) -> bool:
    """Tell whether this method is faster. Batch size is ignored, so it never changes the path."""
    return (
        layer.kernel_size == (3, 3)
        and layer.padding == layer.stride == layer.dilation == (1, 1)
        and layer.groups == 1
        and min(layer.weight.shape[:2]) >= _MIN_CHANNELS
        and math.prod(layer.weight.shape[:2]) >= _MIN_CHANNEL_PAIRS
        and math.prod(-(-side // _TILE) for side in x.shape[2:]) >= _MIN_TILES
    )


class WinogradConvolution:
    """A layer that `pays_off`, with its weights transformed ahead."""

    def __init__(self, layer: nn.Conv2d) -> None:
        self._outputs, inputs = layer.weight.shape[:2]
        by_tap = layer.weight.permute(2, 3, 1, 0).reshape(9, -1)
        self._weight = (_OF_KERNEL @ by_tap).view(-1, inputs, self._outputs)
        self._bias = layer.bias

    def __call__(self, x: torch.Tensor, relu: bool) -> torch.Tensor:
        count, _, height, width = x.shape
        rows, columns = -(-height // _TILE), -(-width // _TILE)
        margins = 0, 0, 1, 1 + -width % _TILE, 1, 1 + -height % _TILE
        padded = nn.functional.pad(x.permute(0, 2, 3, 1), margins)
        patches = padded.unfold(1, _PATCH, _TILE).unfold(2, _PATCH, _TILE).movedim(3, -1)
        y = x.new_empty(count, rows, _TILE, columns, _TILE, self._outputs)
        frame_step, row_step = (max(_TILES_AT_ONCE // n, 1) for n in (rows * columns, columns))
        for frame, row in product(range(0, count, frame_step), range(0, rows, row_step)):
            part = slice(frame, frame + frame_step), slice(row, row + row_step)
            target = y[part].transpose(2, 3)
            tiles = self._tiles(patches[part]).view(target.shape)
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
