"""Fingerprints of a model's weights, and of all else that decides its output."""

import enum
from collections.abc import Container, Mapping
from functools import partial
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import xxhash
from torch import nn

from .copies import contents, in_eval_mode
from .watch import is_from_library

if TYPE_CHECKING:
    from .base import Model

_BOOKKEEPING = {*vars(nn.Module()), "_compiled_call_impl"}
_OF_MODELS = {"file", "notes", "frozen", "capturable", "stock_layers"}
_SIMPLE = bool | int | float | str | bytes | slice | range | enum.Enum | torch.dtype | None
_MAX_DEPTH = 8


def structure_hash(model: "Model") -> str:
    """The same in every process: the layers' classes, options and hooks, and the user's code."""
    model = in_eval_mode(model)
    # A tensor that each call replaces, such as what a hook keeps, is a result and not an option.
    model.run_on_blanks()
    before = contents(model)
    model.run_on_blanks()
    results = contents(model).keys() - before.keys()
    digest = xxhash.xxh3_128()
    for name, layer in model.named_modules(remove_duplicate=False):
        ignored = _BOOKKEEPING | _OF_MODELS if hasattr(layer, "stock_layers") else _BOOKKEEPING
        options = {key: value for key, value in vars(layer).items() if key not in ignored}
        unsaved = {key: layer._buffers.get(key) for key in layer._non_persistent_buffers_set}
        hooks = [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]
        methods = [
            {key: value for key, value in vars(kind).items() if not key.startswith("__")}
            for kind in type(layer).__mro__[:-1]
            if not is_from_library(kind)
        ]
        facts = name, type(layer).__name__, options, unsaved, hooks, methods
        digest.update(ascii(_plain(facts, results)).encode())
    return digest.hexdigest()


def _plain(value: Any, results: Container[int], depth: int = 0) -> object:
    """Without addresses, file names or line numbers."""
    inner = partial(_plain, results=results, depth=depth + 1)
    if isinstance(value, _SIMPLE):
        return value
    if depth > _MAX_DEPTH or isinstance(value, nn.Module):
        return type(value).__name__
    if isinstance(value, torch.Tensor):
        if id(value) in results:
            return None
        return tuple(value.shape), xxhash.xxh3_128_hexdigest(_bytes_of(value))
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


def weights_hash(module: nn.Module) -> str:
    digest = xxhash.xxh3_128()
    for key, value in sorted(module.state_dict().items()):
        if isinstance(value, torch.Tensor):
            digest.update(f"{key} {value.dtype} {tuple(value.shape)}".encode())
            digest.update(_bytes_of(value))
        else:  # from a layer's get_extra_state
            digest.update(ascii((key, _plain(value, ()))).encode())
    return digest.hexdigest()


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    flat = tensor.detach().cpu().to_dense().contiguous().reshape(-1)
    return flat.view(torch.uint8).numpy().data
