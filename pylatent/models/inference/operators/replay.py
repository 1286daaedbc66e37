"""Running a transformer from a record of its calls, without its own Python code.

That code slows a small batch and holds the GIL. It branches on shapes, so it cannot be traced
symbolically. Instead the first batch of each shape is recorded as it runs. What does not depend on
the images, such as interpolated positions, is computed only then.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx, nn
from torch.utils._pytree import tree_map
from torch.utils.weak import WeakIdKeyDictionary

from ....common.messages import log
from ..encodable import Latents
from ..identity import contents
from .functions import NativeFunctions, dispatch
from .layers import NativeForward

_MOST_SHAPES = 16
_MOST_CONSTANT_BYTES = 16 << 20  # for each shape, beside the weights

# What a forward may ask about a tensor without learning anything of its values.
_QUERIES = {
    "shape", "size", "ndim", "dim", "numel", "__len__", "stride", "is_contiguous", "dtype",
    "is_floating_point", "device", "is_cuda", "requires_grad",
}  # fmt: skip
# These may return their argument untouched. Any other function that returns it has written to it.
_NO_OPS = {"contiguous", "dropout", "flatten", "float", "to", "type", "type_as"}
# The only functions of floats whose results are floats of a shape that the values decide.
_VALUE_SHAPED = {"unique", "unique_consecutive"}

# The tensors that depend on the images, in the order in which they were made.
_Values = list[torch.Tensor | None]
_Getter = Callable[[_Values], Any]


class _Step(NamedTuple):
    function: Callable[..., Any]
    arguments: _Getter
    keywords: _Getter
    expiring: list[int]  # the values that no later step reads


class _Record(NamedTuple):
    steps: list[_Step]
    latents: _Getter

    def __call__(self, images: torch.Tensor) -> Latents:
        values: _Values = [images]
        for function, arguments, keywords, expiring in self.steps:
            values += _as_tuple(function(*arguments(values), **keywords(values)))
            for number in expiring:
                values[number] = None
        return dict(self.latents(values))


class Replaying:
    """Runs a library's network with the native functions, and from a record where that is exact."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._can_replay = not isinstance(network, fx.GraphModule)  # which is a record already
        self._records_for = lru_cache(_MOST_SHAPES)(lambda *layout: list[_Record]())

    def __call__(self, images: torch.Tensor) -> Latents:
        """Give the same bits whether or not there is a record."""
        if not self._can_replay:
            with NativeFunctions():
                return dict(self._network(images))
        if records := self._records_for(images.shape, images.stride(), images.dtype):
            return records[0](images)
        with _Recorder(self._network, images) as recorder:
            latents = self._network(images)
        if record := recorder.finish(latents):
            records[:] = [record]
        else:  # for all shapes, since such a run can write to another record's constants
            log.debug("encode: The network runs its own code, since no record can stand for it.")
            self._can_replay = False
            self._records_for.cache_clear()
        return dict(latents)


class _Recorder(NativeFunctions):
    """Notes the calls that depend on the images, and whether other images would bring the same."""

    def __init__(self, network: nn.Module, images: torch.Tensor) -> None:
        super().__init__()
        self._steps: list[_Step] = []
        self._last_step: list[int | None] = [None]  # that needs each value; None to keep it
        self._weights = {id(x): x for x in contents(network) if isinstance(x, torch.Tensor)}
        # For each tensor that a call has made, its number among the values, or None for a constant.
        self._made = WeakIdKeyDictionary({images: 0})
        self._constants: list[torch.Tensor] = []
        self._random_state, self._is_exact = torch.get_rng_state(), True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function, result = dispatch(func, args, keywords := kwargs or {})
        self._is_exact = self._is_exact and self._note(function, args, keywords, result)
        return result

    def finish(self, latents: Latents) -> _Record | None:
        """Return the record, unless it might not hold for other images."""
        if not (
            self._is_exact
            and all(map(self._is_known, latents.values()))
            and torch.get_rng_state().equal(self._random_state)
        ):
            return None
        outputs = self._getter(latents, None)
        for number, step in enumerate(self._last_step):
            if step is not None:
                self._steps[step].expiring.append(number)
        kept, weights = _storage_sizes(self._constants), _storage_sizes(self._weights.values())
        size = sum(kept[address] for address in kept.keys() - weights.keys())
        return _Record(self._steps, outputs) if size <= _MOST_CONSTANT_BYTES else None

    def _note(self, function: Any, arguments: Any, keywords: Any, result: Any) -> bool:
        """Take in a call, and tell whether the record is still exact."""
        if isinstance(function, NativeForward):  # the forward has changed this layer
            return False
        if (name := _name_of(function)) in _QUERIES:
            return True
        inputs, outputs = _tensors_in((arguments, keywords)), _as_tuple(result)
        may_write = (inputs and result is None) or isinstance(result, np.ndarray)
        if may_write or not all(map(self._is_known, inputs)):
            return False
        if any(x is y for x in inputs for y in outputs):
            return name in _NO_OPS
        if not self._varies(inputs):
            self._made.update((x, None) for x in outputs if isinstance(x, torch.Tensor))
            return True
        # Numbers, masks and indices that come from the images could decide a branch or a shape.
        are_floats = all(isinstance(x, torch.Tensor) and x.is_floating_point() for x in outputs)
        if not are_floats or name in _VALUE_SHAPED or torch.is_autocast_enabled("cpu"):
            return False
        step = len(self._steps)
        getters = self._getter(arguments, step), self._getter(keywords, step)
        self._steps.append(_Step(function, *getters, []))
        for x in outputs:
            self._made[x] = len(self._last_step)
            self._last_step.append(step)
        return True

    def _is_known(self, x: torch.Tensor) -> bool:
        """Code that torch does not show us, such as TorchScript, may have made it from images."""
        return id(x) in self._weights or x in self._made

    def _varies(self, tensors: list[torch.Tensor]) -> bool:
        return any(self._made.get(x) is not None for x in tensors)

    def _getter(self, x: Any, step: int | None) -> _Getter:
        """Return a function that gives `x`, with the tensors of another run in it."""
        if not self._varies(tensors := _tensors_in(x)):
            self._constants += tensors
            kept = tree_map(lambda leaf: leaf, x)  # a copy, since the forward may change its list
            return lambda _: kept
        if isinstance(x, torch.Tensor):
            self._last_step[number := self._made[x]] = step
            return itemgetter(number)
        if isinstance(x, dict):
            named = [(key, self._getter(item, step)) for key, item in x.items()]
            return lambda values: {key: get(values) for key, get in named}
        getters, kind = [self._getter(y, step) for y in x], list if isinstance(x, list) else tuple
        return lambda values: kind([get(values) for get in getters])


def _storage_sizes(tensors: Iterable[torch.Tensor]) -> dict[int, int]:
    """Return the bytes that the tensors keep alive, by address."""
    storages = [x.untyped_storage() for x in tensors if x.layout == torch.strided]
    return {storage.data_ptr(): storage.nbytes() for storage in storages}


def _name_of(function: Any) -> str:
    """Return the name of a function, or that of the property whose getter it is."""
    name: str = function.__name__
    return function.__self__.__name__ if name == "__get__" else name


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def _tensors_in(x: Any) -> list[torch.Tensor]:
    if isinstance(x, dict | list | tuple):
        return [y for item in (x.values() if isinstance(x, dict) else x) for y in _tensors_in(item)]
    return [x] if isinstance(x, torch.Tensor) else []
