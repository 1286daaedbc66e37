"""Copies of a module that leave the original as it is."""

import copy
from collections.abc import Iterable
from contextlib import suppress
from functools import update_wrapper
from types import CellType, FunctionType
from typing import TypeVar

import torch
from torch import nn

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
    return private_copy(module).to("cpu").float()


@torch.no_grad()
def private_copy(module: M, without: Iterable[nn.Module] = ()) -> M:
    """Copy a module and its weights, frozen and in eval mode. Layers in `without` become None."""
    stand_ins: dict[int, object] = {id(layer): None for layer in without}
    stand_ins |= {id(tensor): tensor.detach().clone() for tensor in _computed_weights(module)}
    twin = _deep_copy(module, stand_ins).eval()
    return nn.Module.requires_grad_(twin, False)  # which a scripted module's own method refuses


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
