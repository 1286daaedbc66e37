"""GroupNorm, with the activation after it."""

from typing import Any

import numpy as np
import torch
from torch import nn

from .... import _cpu
from ....common.rows import Array
from ....common.tensors import CPU
from ..native import INSTRUCTION_SETS
from .values import LINE, Activation, Operator, Scaled, is_plain, nhwc

_FUNCTIONS = {Activation.RELU: torch.relu, Activation.SILU: nn.functional.silu}


class GroupNorm(Operator):
    """A GroupNorm that subtracts the mean before it squares.

    torch's channels-last kernel does not, and loses so many digits on large or flat images that
    SDXL's VAE would fail the self-check. With `is_deferred`, it may return `Scaled` images.
    """

    def __init__(self, layer: nn.GroupNorm) -> None:
        super().__init__()
        self.activation, self.is_deferred = Activation.NONE, False
        self._layer = [layer]  # in a list, so that it is no submodule
        self._groups, self._channels, self._epsilon = (
            layer.num_groups,
            layer.num_channels,
            layer.eps,
        )
        ones = torch.ones(self._channels, dtype=torch.float32, device=CPU)
        self._weight = ones if layer.weight is None else layer.weight.contiguous()
        self._bias = 0 * ones if layer.bias is None else layer.bias.contiguous()
        self._is_native = (
            bool(INSTRUCTION_SETS)
            and self._channels % LINE == self._channels % self._groups == 0
            and all(is_plain(x) and x.shape == ones.shape for x in (self._weight, self._bias))
        )

    def forward(self, input: Any, moments: Array | None = None) -> Any:
        """Normalise `input`, whose `moments` a convolution may have found."""
        shape = input.shape
        is_dense = moments is not None or (
            is_plain(input) and len(shape) > 2 and input.movedim(1, -1).is_contiguous()
        )
        if not (self._is_native and is_dense and shape[1] == self._channels):
            y = nn.GroupNorm.forward(self._layer[0], input.contiguous())
            return _FUNCTIONS[self.activation](y) if self.activation else y
        x = input if len(shape) == 4 else input.flatten(2)[..., None]
        if moments is None:
            moments = np.empty((shape[0], 2, shape[1]))
            options = Operator.instruction_set, torch.get_num_threads()
            _cpu.find_moments(x.data_ptr(), nhwc(x), _cpu.address_of(moments), *options)
        scalings = np.empty((shape[0], 3, shape[1]), np.float32)
        arrays = self._weight.data_ptr(), self._bias.data_ptr(), _cpu.address_of(scalings)
        sizes = shape[0], self._channels, self._groups
        _cpu.group_scalings(_cpu.address_of(moments), *sizes, self._epsilon, *arrays)
        scaled = Scaled(x, scalings, self.activation)
        if len(shape) != 4:
            return scaled.evaluate().view(shape)
        return scaled if self.is_deferred else scaled.evaluate()
