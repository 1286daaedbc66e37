"""A fingerprint of a model's weights."""

import enum
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

from .watch import is_from_library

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
