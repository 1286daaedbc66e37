"""Telling whether a module is still what it was when a snapshot of it was made."""

import enum
from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

from ... import _cpu

# Their layers depend on nothing but their own attributes.
_LIBRARIES = ("pylatent", "torch", "torchvision", "timm", "diffusers")


def is_self_contained(module: nn.Module) -> bool:
    """False if it runs any code of the user's, which may read or do anything."""
    return all(
        is_from_library(type(layer))
        and not isinstance(layer, torch.jit.ScriptModule)
        and not is_hooked(layer)
        for layer in module.modules()
    )


def is_from_library(code: object) -> bool:
    return str(code.__module__).partition(".")[0] in _LIBRARIES


def is_hooked(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer))


def has_global_hooks() -> bool:
    hooks = nn.modules.module
    return bool(hooks._global_forward_hooks or hooks._global_forward_pre_hooks)


class Watch:
    """Every attribute by identity, and every weight by content.

    Version counters would be cheaper, but edits through `.data` or a NumPy view pass them by.
    """

    def __init__(self, module: nn.Module, ignored: Collection[nn.Module] = ()) -> None:
        self._views: list[Iterable[object]] = []
        self._empty: list[Iterable[object]] = []  # most of a module's tables, and quicker to check
        self._tensors: list[torch.Tensor] = []
        self._visit(module, set(map(id, ignored)))
        self._layers = [*module.modules()][1:]  # not the module itself, which must be free to die
        self._classes = [*map(type, module.modules())]
        self._values = list(chain.from_iterable(self._views))
        self._aliases = [tensor.detach() for tensor in self._tensors]  # keep the memory alive
        self._addresses = [tensor.data_ptr() for tensor in self._tensors]
        self._memory = [_memory_of(tensor) for tensor in self._tensors]
        self._digest = _cpu.digest(self._memory, torch.get_num_threads())

    def _visit(self, value: object, seen: set[int]) -> None:
        if id(value) in seen:
            return
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            self._tensors.append(value)
        elif isinstance(value, nn.Module):
            self._visit(vars(value), seen)
        elif isinstance(value, dict | list | tuple):
            members = value.values() if isinstance(value, dict) else value
            if not value:
                self._empty.append(value)
            elif not isinstance(value, tuple):
                self._views.append(members)
            for member in members:
                self._visit(member, seen)

    def unchanged(self, module: nn.Module) -> bool:
        return (
            not any(self._empty)
            and _cpu.yield_same(self._views, self._values)
            and [type(module), *map(type, self._layers)] == self._classes
            # Before the memory is read, since it may have moved.
            and list(map(torch.Tensor.data_ptr, self._tensors)) == self._addresses
            and all(map(torch.Tensor.is_set_to, self._tensors, self._aliases))
            and _cpu.digest(self._memory, torch.get_num_threads()) == self._digest
        )


def _memory_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Its address, and the bytes that it spans."""
    if not tensor.is_cpu or not tensor.numel():
        return 0, 0
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), (last + 1) * tensor.itemsize


_SIMPLE = bool | int | float | str | bytes | slice | range | enum.Enum | torch.dtype | None
_MAX_DEPTH = 8


def weights_hash(module: nn.Module) -> str:
    digest = xxhash.xxh3_128()
    for key, value in sorted(module.state_dict().items()):
        if isinstance(value, torch.Tensor):
            digest.update(f"{key} {value.dtype} {tuple(value.shape)}".encode())
            digest.update(_bytes_of(value))
        else:  # from a layer's get_extra_state
            digest.update(ascii((key, _plain(value))).encode())
    return digest.hexdigest()


def _plain(value: Any, depth: int = 0) -> object:
    """Return a value in a form whose text is the same in every process."""
    if isinstance(value, _SIMPLE):
        return value
    if depth > _MAX_DEPTH or isinstance(value, nn.Module):
        return type(value).__name__
    depth += 1
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), xxhash.xxh3_128_hexdigest(_bytes_of(value))
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist(), depth)
    if isinstance(value, Mapping):
        return sorted(ascii((_plain(k, depth), _plain(v, depth))) for k, v in value.items())
    if isinstance(value, set | frozenset):
        return sorted(ascii(_plain(member, depth)) for member in value)
    if isinstance(value, list | tuple):
        return [_plain(member, depth) for member in value]
    if not callable(value) and not is_from_library(type(value)):
        return type(value).__name__, _plain(getattr(value, "__dict__", None), depth)
    return getattr(value, "__name__", type(value).__name__)


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    flat = tensor.detach().cpu().to_dense().contiguous().reshape(-1)
    return flat.view(torch.uint8).numpy().data
