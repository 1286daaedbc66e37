"""Replacing a network's layers with the operators, one at a time."""

import weakref
from typing import Any

import torch
from torch import nn
from torch.overrides import handle_torch_function, has_torch_function_unary

from ..copies import shallow_copy
from ..native import INSTRUCTION_SETS
from .convolution import Convolution, Linear, has_native_form
from .group_norm import GroupNorm
from .pooling import MaxPool, is_plain_pool
from .values import Operator

_REPLACED = nn.Conv2d, nn.Linear, nn.GroupNorm, nn.MaxPool2d


def operator_for(layer: Any) -> Operator | None:
    """Return the operator that can replace a layer, if one can."""
    if type(layer) is nn.GroupNorm:
        return GroupNorm(layer)
    if not INSTRUCTION_SETS:
        return None
    if has_native_form(layer):
        return Linear(layer) if type(layer) is nn.Linear else Convolution(layer)
    return MaxPool(layer) if is_plain_pool(layer) else None


def replace_layers(network: nn.Module) -> None:
    """Make each layer of a private copy run its operator, if it has one."""
    for layer in network.modules():
        if type(layer) in _REPLACED and (native := operator_for(shallow_copy(layer))):
            vars(layer)["forward"] = NativeForward(layer, native)


class NativeForward:
    """A layer's `forward`. It runs the operator, unless the model has changed the layer."""

    def __init__(self, layer: nn.Module, native: Operator) -> None:
        # No cycle of references, or the packed weights would wait for the garbage collector.
        self._layer: Any = weakref.ref(layer)
        self._settings, self.native = _settings(layer), native

    def is_current(self) -> bool:
        """Tell whether the layer is still as it was when the operator was made."""
        return _settings(self._layer()) == self._settings

    def __call__(self, input: Any) -> Any:
        """Run the operator or the layer."""
        if type(input) is torch.Tensor and has_torch_function_unary(input):
            # `NativeFunctions` then sees this one call, and not each of those below.
            return handle_torch_function(self, (input,), input)
        if self.is_current():
            return self.native.forward(input)
        return type(layer := self._layer()).forward(layer, input)


def _settings(layer: nn.Module) -> list[object]:
    """Return what shows a change to a layer's window or weights."""
    window = map(vars(layer).get, ("kernel_size", "stride", "padding", "dilation"))
    weights = (x for x in layer._parameters.values() if x is not None)
    return [*window, *((x.data_ptr(), x.is_inference() or x._version) for x in weights)]
