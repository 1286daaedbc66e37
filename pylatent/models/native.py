"""The VAEs' encoders in C++, from bytes to latents. docs/encoder.md says how."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from .. import _cpu
from ..common.tensors import Images
from ..kernels.checks import check_images
from ..kernels.constants import channel_constants
from .base import Model
from .inference.identity import has_global_hooks
from .zoo.burgess import BurgessVAE
from .zoo.world_models import CtallecVAE, WorldModelsVAE

INSTRUCTION_SETS = tuple(_cpu.encoder_sets())  # fastest first; none on an old CPU


class _Layer(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor


def _read(layer: Any) -> _Layer:
    return _Layer(layer.weight.detach().cpu(), layer.bias.detach().cpu())


def _head(mu: _Layer, spread: _Layer, factor: int = 1) -> _Layer:
    """One layer that gives mu and then logvar."""
    return _Layer(*(torch.cat([a, factor * b]) for a, b in zip(mu, spread, strict=True)))


def _world_models(model: Any) -> list[_Layer]:
    return [*map(_read, list(model.encoder)[::2]), _head(_read(model.mu), _read(model.logvar))]


def _ctallec(model: Any) -> list[_Layer]:
    *layers, mu, log_sigma = map(_read, model.encoder.values())
    return [*layers, _head(mu, log_sigma, 2)]


def _burgess(model: Any) -> list[_Layer]:
    *layers, (weight, bias) = map(_read, model.encoder.values())
    return [*layers, _head(_Layer(weight[0::2], bias[0::2]), _Layer(weight[1::2], bias[1::2]))]


# Each class's layers in running order, and its padding.
_FAMILIES: dict[type, tuple[Callable[[Any], list[_Layer]], int]] = {
    WorldModelsVAE: (_world_models, 0),
    CtallecVAE: (_ctallec, 0),
    BurgessVAE: (_burgess, 1),
}


class NativeEncoder:
    """A snapshot of a model that `native_encoder` accepts. Threads may share it."""

    def __init__(self, model: Model, instruction_set: int = 0) -> None:
        read, padding = _FAMILIES[type(model)]
        layers = read(model)
        count = sum(layer.weight.ndim == 4 for layer in layers)
        # The kernel flattens channels last.
        weight, bias = layers[count]
        by_channel = weight.unflatten(1, (len(layers[count - 1].bias), -1))
        layers[count] = _Layer(by_channel.transpose(1, 2), bias)
        dense = [(weight.contiguous(), bias.contiguous()) for weight, bias in layers]
        listed = [(weight.data_ptr(), bias.data_ptr(), len(bias)) for weight, bias in dense]
        spec = model.input
        self._shape = spec.shape
        self._constants = lru_cache(8)(
            partial(channel_constants, spec.mean, spec.std, fill=0, shape=spec.shape)
        )
        self._latent_size = len(layers[-1].bias) // 2
        self._kernel = _cpu.Encoder(
            spec.width, spec.channels, padding, listed[:count], listed[count:], instruction_set
        )

    @property
    def multiplications(self) -> int:
        """A frame, in the matrix products. The transforms around them are not counted."""
        return self._kernel.multiplications()

    def __call__(self, frames: Images, max_value: float = 255.0) -> dict[str, torch.Tensor]:
        check_images(frames, "encode")
        if frames.shape[1:] != self._shape:
            raise ValueError(f"encode: expected frames of {self._shape}, got {tuple(frames.shape)}")
        if isinstance(frames, torch.Tensor):
            frames = frames.cpu()
            address, strides = frames.data_ptr(), frames.stride()
        else:
            address, strides = _cpu.address_of(frames), frames.strides
        if len(frames) and not address:
            raise ValueError("encode: the storage of the images has been freed")
        out = np.empty((2, len(frames), self._latent_size), np.float32)
        mu, logvar = torch.from_numpy(out[0]), torch.from_numpy(out[1])
        constants, threads = self._constants(max_value), torch.get_num_threads()
        self._kernel.encode(address, len(frames), strides, constants, mu.data_ptr(), threads)
        return {"mu": mu, "logvar": logvar}


def native_encoder(model: Model) -> NativeEncoder | None:
    return NativeEncoder(model) if is_served(model) else None


def is_served(model: Model) -> bool:
    """Whether this CPU has a kernel, and that computes what the model's `forward` does."""
    return bool(INSTRUCTION_SETS) and type(model) in _FAMILIES and _is_as_built(model)


def _is_as_built(model: Any) -> bool:
    """Whether nothing but the values of its weights sets the model apart from a new one."""
    spec = model.input
    if spec.channels not in (1, 3) or spec.width not in (32, 64) or model.latent_size < 1:
        return False
    built = _as_built(model.__class__, model.latent_size, spec.channels, spec.width)
    return (
        not has_global_hooks()
        and (spec.shape, _outline(model)) == built
        and all(
            type(weight) is nn.Parameter and weight.dtype == torch.float32 and not weight.is_meta
            for weight in model.parameters()
        )
    )


@lru_cache
def _as_built(kind: type, latent_size: int, channels: int, size: int) -> tuple[object, object]:
    with torch.device("meta"):
        new = kind(latent_size, channels, *([size] if kind is BurgessVAE else []))
    return new.input.shape, _outline(new)


def _outline(model: nn.Module) -> Sequence[object]:
    return [
        (
            name,
            type(layer),
            layer.extra_repr(),
            {key: weight.shape for key, weight in layer.named_parameters(recurse=False)},
            bool(layer._forward_hooks or layer._forward_pre_hooks),
            {"forward", "_conv_forward"} & vars(layer).keys(),
        )
        for name, layer in model.named_modules(remove_duplicate=False)
    ]
