"""Model identity: every answer to "is this the same model, and is it unmodified?".

is_self_contained   It runs library code only, so its attributes and weights decide its latents.
is_stock            It is also as its class builds it, so its weights alone do.
Fingerprint         Neither has changed since an optimised copy was made, in this process.
weights_hash        The weights are the same, in any process.
"""

import enum
from collections.abc import Collection, Mapping
from functools import lru_cache
from itertools import chain
from typing import Any, cast

import numpy as np
import torch
import xxhash
from torch import nn

from ... import _cpu
from .encodable import Encodable

# Packages whose layers depend on nothing but their own attributes. A hub's adapter adds its own.
# True means that our tests cover their optimised forms; others are first tried on a sample.
LIBRARIES = {"pylatent": True, "torch.nn": True, "torch": False, "torchvision": False}


def is_from_library(kind: type, tested: bool = False) -> bool:
    """Tell whether a class belongs to one of LIBRARIES; with `tested`, to one marked True."""
    names = (name for name, is_tested in LIBRARIES.items() if is_tested or not tested)
    return any(f"{kind.__module__}.".startswith(f"{name}.") for name in names)


def is_self_contained(module: nn.Module) -> bool:
    """Tell whether a module runs no code of the user's, which might read or do anything."""
    return all(
        is_from_library(type(layer))
        and not isinstance(layer, torch.jit.ScriptModule)
        and not is_hooked(layer)
        for layer in module.modules()
    )


def is_stock(model: Encodable) -> bool:
    """Tell whether only the values of its weights set a model apart from a newly built one."""
    if not is_self_contained(model):
        return False
    shapes = tuple((key, x.shape) for key, x in model.state_dict().items() if torch.is_tensor(x))
    return _outline(model) == _stock_outline(cast(type, type(model)), shapes)


@lru_cache
def _stock_outline(kind: type[Encodable], shapes: tuple[tuple[str, torch.Size], ...]) -> object:
    with torch.device("meta"):
        try:
            return _outline(kind.sized_for({key: torch.empty(shape) for key, shape in shapes}))
        except (LookupError, TypeError):  # its class builds nothing from such weights
            return None


def _outline(model: nn.Module) -> object:
    layers = model.named_modules(remove_duplicate=False)
    weights = {key: x.shape for key, x in model.named_parameters(remove_duplicate=False)}
    return [(name, type(layer), layer.extra_repr()) for name, layer in layers], weights


def is_hooked(layer: nn.Module) -> bool:
    """Tell whether a layer has a forward hook, or a method that was replaced on the instance."""
    replaced = "forward" in vars(layer) or "_conv_forward" in vars(layer)
    return bool(layer._forward_hooks or layer._forward_pre_hooks or replaced)


def has_global_hooks() -> bool:
    """Tell whether a forward hook is registered for all modules."""
    hooks = nn.modules.module
    return bool(hooks._global_forward_hooks or hooks._global_forward_pre_hooks)


def contents(module: nn.Module, ignored: Collection[nn.Module] = ()) -> list[Any]:
    """List a module, its layers and their attributes, through dicts, lists and tuples."""
    found: list[Any] = []
    pending: list[Any] = [module]
    seen = set(map(id, ignored))
    while pending:
        if id(value := pending.pop()) not in seen:
            seen.add(id(value))
            found.append(value)
            if isinstance(value, nn.Module):
                pending.append(vars(value))
            elif isinstance(value, dict | list | tuple):
                pending += value.values() if isinstance(value, dict) else value
    return found


class Fingerprint:
    """A record of a module: every attribute by identity, and every weight by content.

    Version counters would be cheaper, but edits through `.data` or a NumPy view bypass them.
    """

    def __init__(self, module: nn.Module, ignored: Collection[nn.Module] = ()) -> None:
        found = contents(module, ignored)
        tables = [value for value in found if isinstance(value, dict | list)]
        self._empty = [table for table in tables if not table]  # most, and quicker to check
        self._views: list[Any] = [x.values() if isinstance(x, dict) else x for x in tables if x]
        self._tensors = [value for value in found if isinstance(value, torch.Tensor)]
        self._layers = [*module.modules()][1:]  # not the module itself, which must be free to die
        self._classes = [*map(type, module.modules())]
        self._values = list(chain.from_iterable(self._views))
        self._aliases = [tensor.detach() for tensor in self._tensors]  # keep the memory alive
        self._addresses = [tensor.data_ptr() for tensor in self._tensors]
        self._known_layouts = self._layouts()
        self._memory = [_memory_of(tensor) for tensor in self._tensors]
        self._digest = _cpu.digest(self._memory, torch.get_num_threads())

    def _layouts(self) -> list[object]:
        return [*map(torch.Tensor.size, self._tensors), *map(torch.Tensor.stride, self._tensors)]

    def matches(self, module: nn.Module) -> bool:
        """Tell whether the module is still as it was."""
        return (
            not any(self._empty)
            and _cpu.yield_same(self._views, self._values)
            and [type(module), *map(type, self._layers)] == self._classes
            # Before the memory is read, since it may have moved.
            and list(map(torch.Tensor.data_ptr, self._tensors)) == self._addresses
            and self._layouts() == self._known_layouts
            and _cpu.digest(self._memory, torch.get_num_threads()) == self._digest
        )


def _memory_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Return its address, and the number of bytes that it spans."""
    if not tensor.is_cpu or not tensor.numel():
        return 0, 0
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), (last + 1) * tensor.itemsize


_SIMPLE = bool | int | float | str | bytes | slice | range | enum.Enum | torch.dtype | None
_MAX_DEPTH = 8


def weights_hash(module: nn.Module, by_name: bool = True) -> str:
    """Hash a module's state dict. Stores record this, so it must not change between releases."""
    if not by_name:
        hashes = (xxhash.xxh3_128_digest(_bytes_of(x)) for x in module.state_dict().values())
        return xxhash.xxh3_128_hexdigest(b"".join(sorted(hashes)))
    digest = xxhash.xxh3_128()
    for key, value in sorted(module.state_dict().items()):
        if isinstance(value, torch.Tensor):
            digest.update(f"{key} {value.dtype} {tuple(value.shape)}".encode())
            digest.update(_bytes_of(value))
        else:  # from a layer's get_extra_state
            digest.update(ascii((key, _stable(value))).encode())
    return digest.hexdigest()


def _stable(value: Any, depth: int = 0) -> object:
    """Return a value in a form whose text is the same in every process."""
    if isinstance(value, _SIMPLE):
        return value
    if depth > _MAX_DEPTH or isinstance(value, nn.Module):
        return type(value).__name__
    depth += 1
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), xxhash.xxh3_128_hexdigest(_bytes_of(value))
    if isinstance(value, np.ndarray | np.generic):
        return _stable(value.tolist(), depth)
    if isinstance(value, Mapping):
        return sorted(ascii((_stable(k, depth), _stable(v, depth))) for k, v in value.items())
    if isinstance(value, set | frozenset):
        return sorted(ascii(_stable(member, depth)) for member in value)
    if isinstance(value, list | tuple):
        return [_stable(member, depth) for member in value]
    if not callable(value) and not is_from_library(type(value)):
        return type(value).__name__, _stable(getattr(value, "__dict__", None), depth)
    return getattr(value, "__name__", type(value).__name__)


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    flat = tensor.detach().cpu().to_dense().contiguous().reshape(-1)
    return flat.view(torch.uint8).numpy().data
