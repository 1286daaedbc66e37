"""The small VAEs' encoders in C++, from bytes to latents. docs/encoder.md says how."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from ... import _cpu
from ...common.rows import Arrays
from ...common.tensors import Images
from ...images.fit import Frames
from ...kernels.checks import check_images
from ...kernels.constants import channel_constants
from .encodable import Encodable, Latents
from .identity import has_global_hooks, is_self_contained, is_stock

INSTRUCTION_SETS = tuple(_cpu.encoder_sets())  # fastest first; none on an old CPU


def native_encoder(model: Encodable) -> "NativeEncoder | None":
    """Return the model's native encoder, or None if it has none or cannot use it here."""
    return NativeEncoder(model) if has_native_layers(model) and not native_problem(model) else None


def has_native_layers(model: Encodable) -> bool:
    """Tell whether the model's class describes itself to the native encoder."""
    return type(model).native_layers is not Encodable.native_layers


def is_small_vae(model: Encodable) -> bool:
    """Tell whether a model has native layers and no user's code, so that a few frames are quick."""
    return has_native_layers(model) and is_self_contained(model)


def native_problem(model: Encodable) -> str | None:
    """Say why the kernel cannot run a model that has native layers, or return None if it can."""
    if not INSTRUCTION_SETS:
        return "this CPU has none of AVX-512, AVX2 with FMA, and NEON"
    if has_global_hooks() or not is_stock(model):
        return "the model has been subclassed, hooked or given other layers"
    if not all(
        type(weight) is nn.Parameter and weight.dtype == torch.float32 and not weight.is_meta
        for weight in model.parameters()
    ):
        return "the weights are not ordinary float32 parameters"
    if not _fits_kernel(model.native_layers(), *model.input.shape):
        return "it does not take this size, channel count or shape of layer"
    return None


def _fits_kernel(layers: Any, side: int, width: int, channels: int) -> bool:
    """Check every shape, since the kernel is given bare addresses."""
    if side != width or side not in (32, 64) or channels not in (1, 3):
        return False
    padding = layers.hidden[0].padding
    for layer in layers.hidden:
        outputs, *inputs = layer.weight.shape
        if isinstance(layer, nn.Conv2d):
            fits = (inputs, layer.stride, layer.padding) == ([channels, 4, 4], (2, 2), padding)
            side = side // 2 + padding[0] - 1
        else:
            fits, side = inputs == [channels * side**2], 1
        if not fits or (channels := outputs) % 32:  # the width of AVX-512's panels
            return False
    head = len(layers.mu[1]), channels * side**2
    return head[0] > 0 and layers.mu[0].shape == layers.logvar[0].shape == head


class NativeEncoder:
    """The kernel, with its own copy of a model's weights. Threads may share it."""

    def __init__(self, model: Encodable, instruction_set: int = 0) -> None:
        spec, described = model.input, model.native_layers()
        hidden: Any = described.hidden
        head = tuple(map(torch.cat, zip(described.mu, described.logvar, strict=True)))
        layers = [*((layer.weight, layer.bias) for layer in hidden), head]
        count = sum(weight.ndim == 4 for weight, _ in layers)
        # The kernel flattens channels last.
        weight, bias = layers[count]
        layers[count] = weight.unflatten(1, (len(hidden[count - 1].bias), -1)).mT, bias
        dense = [[x.detach().cpu().contiguous() for x in layer] for layer in layers]
        listed = [(weight.data_ptr(), bias.data_ptr(), len(bias)) for weight, bias in dense]
        self._shape, self._latent_size = spec.shape, len(described.mu[1])
        self._outputs = model.outputs
        self._constants = lru_cache(8)(
            partial(channel_constants, spec.mean, spec.std, fill=0, shape=spec.shape)
        )
        padding = hidden[0].padding[0]
        self._kernel = _cpu.Encoder(
            spec.width, spec.channels, padding, listed[:count], listed[count:], instruction_set
        )

    @property
    def multiplications(self) -> int:
        """The number of multiplications for one frame, in the matrix products alone."""
        return self._kernel.multiplications()

    def __call__(self, frames: Images, max_value: float = 255.0) -> Latents:
        """Encode uint8 NHWC frames of the model's size."""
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
        return self._outputs.apply({"mu": mu, "logvar": logvar})

    def encode_parts(self, parts: Sequence[Frames], max_value: float) -> Arrays:
        """Encode arrays of frames as one batch, on this thread, without copying them together.

        It keeps clear of torch, whose calls hand over the GIL and are slow in a cold cache.
        """
        outs, constants = [], self._constants(max_value)
        for part in parts:
            if part.dtype.char != "B" or part.shape[1:] != self._shape:
                raise ValueError(
                    f"encode: expected uint8 frames of {self._shape}, got {part.dtype} {part.shape}"
                )
            outs.append(out := np.empty((2, len(part), self._latent_size), np.float32))
            source, target = _cpu.address_of(part), _cpu.address_of(out)
            self._kernel.encode(source, len(part), part.strides, constants, target, 1)
        latents = dict(zip(("mu", "logvar"), np.concatenate(outs, 1), strict=True))
        # A VAE refuses `normalize`, so choosing the fields is all that is left.
        return {name: latents[name] for name in self._outputs.fields or latents}
