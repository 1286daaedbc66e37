"""A fingerprint of what decides a module's output besides its saved weights."""

import enum
from collections.abc import Mapping
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

from .watch import is_from_library

_BOOKKEEPING = {*vars(nn.Module()), "_compiled_call_impl"}
_SIMPLE = bool | int | float | str | bytes | slice | range | enum.Enum | torch.dtype | None
_MAX_DEPTH = 8


def structure_hash(module: nn.Module) -> str:
    """The same in every process: the layers' classes, options and hooks, and the user's code."""
    digest = xxhash.xxh3_128()
    for name, layer in module.named_modules(remove_duplicate=False):
        options = {key: value for key, value in vars(layer).items() if key not in _BOOKKEEPING}
        if layer._forward_pre_hooks:  # weight_norm and pruning recompute these on every call
            options = {key: value for key, value in options.items() if not torch.is_tensor(value)}
        unsaved = {key: layer._buffers.get(key) for key in layer._non_persistent_buffers_set}
        hooks = [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]
        methods = [
            {key: value for key, value in vars(kind).items() if not key.startswith("__")}
            for kind in type(layer).__mro__[:-1]
            if not is_from_library(kind)
        ]
        facts = name, type(layer).__name__, options, unsaved, hooks, methods
        digest.update(ascii(_plain(facts, 0)).encode())
    return digest.hexdigest()


def _plain(value: Any, depth: int) -> object:
    """Without addresses, file names or line numbers."""
    inner = partial(_plain, depth=depth + 1)
    if isinstance(value, _SIMPLE):
        return value
    if depth > _MAX_DEPTH or isinstance(value, nn.Module):
        return type(value).__name__
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), tensor_hash(value)
    if isinstance(value, np.ndarray | np.generic):
        return inner(value.tolist())
    if isinstance(value, Mapping):
        return sorted(ascii((inner(key), inner(member))) for key, member in value.items())
    if isinstance(value, set | frozenset):
        return sorted(ascii(inner(member)) for member in value)
    if isinstance(value, list | tuple):
        return [inner(member) for member in value]
    if isinstance(value, partial):
        return inner((value.func, value.args, value.keywords))
    if isinstance(value, FunctionType) and not is_from_library(value):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        read = {name: value.__globals__.get(name) for name in value.__code__.co_names}
        simple = {name: x for name, x in read.items() if isinstance(x, _SIMPLE | FunctionType)}
        return inner((value.__code__, value.__defaults__, cells, simple))
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, inner(value.co_consts)
    if not callable(value) and not is_from_library(type(value)):
        return type(value).__name__, inner(getattr(value, "__dict__", None))
    return getattr(value, "__name__", type(value).__name__)


def tensor_hash(tensor: torch.Tensor) -> str:
    flat = tensor.detach().cpu().to_dense().contiguous().reshape(-1)
    return xxhash.xxh3_128_hexdigest(flat.view(torch.uint8).numpy().data)
