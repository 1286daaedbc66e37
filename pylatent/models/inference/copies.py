"""Copies of a module that leave the original as it is."""

import copy
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import update_wrapper
from types import CellType, FunctionType
from typing import TypeVar

import torch
from torch import nn

from ...common.tensors import CPU
from .identity import contents

M = TypeVar("M", bound=nn.Module)

# Layers that run the same in training and in eval mode, as all of pylatent's own do.
_MODELESS = {
    nn.Conv2d, nn.ConvTranspose2d, nn.GroupNorm, nn.Linear, nn.ModuleDict, nn.ReLU, nn.Sequential,
}  # fmt: skip


def shallow_copy(module: M) -> M:
    """Copy a module's own attributes, and share its layers and weights."""
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = value.copy() if isinstance(value, dict | set) else value
    return twin


@torch.no_grad()
def in_eval_mode(module: M) -> M:
    """Return a copy in eval mode that shares the weights, or the module if it runs as one."""
    if not any(layer.training and _heeds_mode(layer) for layer in module.modules()):
        return module
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules()):
        return _deep_copy(module, {}).eval()  # their mode is kept outside Python
    # deepcopy, rather than a walk, so that bound methods and other references follow the layers.
    shared = [*module.parameters(), *module.buffers(), *_computed_weights(module)]
    return _deep_copy(module, {id(tensor): tensor for tensor in shared}).eval()


def cpu_copy(module: M) -> M:
    """Make a `private_copy` in float32 on the CPU."""
    return converted(private_copy(module, share_weights=True), CPU, torch.float32)


@torch.no_grad()
def private_copy(module: M, without: Iterable[nn.Module] = (), share_weights: bool = False) -> M:
    """Copy a module and its weights, frozen and in eval mode. Layers in `without` become None.

    With `share_weights`, its parameters use the original's memory until they are `converted`.
    """
    stand_ins: dict[int, object] = {id(layer): None for layer in without}
    stand_ins |= {id(tensor): tensor.detach().clone() for tensor in _computed_weights(module)}
    if share_weights:
        plain = (weight for weight in module.parameters() if type(weight) is nn.Parameter)
        stand_ins |= {id(weight): nn.Parameter(weight.detach(), False) for weight in plain}
    twin = _deep_copy(module, stand_ins).eval()
    return nn.Module.requires_grad_(twin, False)  # which a scripted module's own method refuses


def converted(twin: M, device: torch.device, dtype: torch.dtype) -> M:
    """Give a private copy weights of its own, one at a time, so that no second set is ever held."""
    # Not Module.to, which would make complex weights real.
    map_weights(twin, lambda x: x.to(device, dtype if x.is_floating_point() else None, copy=True))
    move_attributes(twin, device)
    return twin


def move_attributes(twin: nn.Module, device: torch.device) -> None:
    """Move the tensors that a private copy holds as plain attributes, as lazy caches often are."""
    for attributes in map(vars, twin.modules()):
        attributes |= {name: x.to(device) for name, x in attributes.items() if torch.is_tensor(x)}


def map_weights(twin: nn.Module, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Replace each parameter and buffer of a private copy."""
    twin._apply(function)


def lay_out_weights(twin: nn.Module, memory_format: torch.memory_format) -> None:
    """Put a private copy's 4-D weights in that memory format."""
    map_weights(twin, lambda x: x.to(memory_format=memory_format) if x.ndim == 4 else x)


def _deep_copy(module: M, memo: dict[int, object]) -> M:
    """Deep-copy closures too, or a hook that closes over a layer would fill the original's."""
    owned = {id(value): value for value in contents(module)}
    cells: list[CellType] = []

    def redirected(cell: CellType) -> CellType:
        with suppress(ValueError):  # an empty cell
            value = cell.cell_contents
            if id(value) in owned and isinstance(value, nn.Module | dict | list):
                cells.append(cell := CellType(value))
        return cell

    for old in owned.values():
        if isinstance(old, FunctionType) and old.__closure__:
            closure = tuple(map(redirected, old.__closure__))
            new = FunctionType(old.__code__, old.__globals__, None, old.__defaults__, closure)
            new.__kwdefaults__ = old.__kwdefaults__
            memo[id(old)] = update_wrapper(new, old)
    twin = copy.deepcopy(module, memo)
    for cell in cells:
        cell.cell_contents = copy.deepcopy(cell.cell_contents, memo)
    return twin


def _heeds_mode(layer: nn.Module) -> bool:
    return type(layer) not in _MODELESS and not type(layer).__module__.startswith("pylatent.models")


def _computed_weights(module: nn.Module) -> list[torch.Tensor]:
    """Return tensors that deepcopy refuses, such as weight_norm's or what a hook has kept."""
    return [x for x in contents(module) if isinstance(x, torch.Tensor) and not x.is_leaf]
