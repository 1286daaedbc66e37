"""`Model.encode`: batching, and a cache of optimised encoders that follows the model's changes."""

import math
from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ...common.messages import log
from ...common.tensors import CPU, Images, is_traced
from ...common.threads import parallel_map, serial_if_forked, use_one_core
from ...images.items import SINGLE_TYPES, Item, fit_items
from ...kernels.checks import check_images
from .copies import in_eval_mode
from .encodable import Encodable, Encode, Latents, encode_with
from .identity import Fingerprint, has_global_hooks, is_self_contained
from .native import NativeEncoder, has_native_layers
from .precision import precision_context
from .prepare import prepare_for_cpu

# The native encoder shares out a batch itself, and keeps no activations for it.
# This limit only keeps resized frames few, and Ctrl-C quick.
_NATIVE_FRAMES_PER_CORE = 768
_BLOCK_BYTES = 64 << 20  # of the fitted images of a list


class _Encoder(NamedTuple):
    encode: Encode
    batch_size: int
    fingerprint: Fingerprint | None = None  # of the model, if `encode` is an optimised copy


# By model, and by whether the native encoder is wanted. They are kept beside the models, so that
# no copy or pickle takes them along.
_encoders: WeakKeyDictionary[Encodable, dict[bool, _Encoder]] = WeakKeyDictionary()


def encode_images(
    model: Encodable, images: Images, max_value: float, batch_size: int | None, optimise: bool
) -> Latents:
    """Check, fit and encode images. Leave `optimise` off for a model that is used once."""
    if batch_size is None and (latents := _one_native_frame(model, images, max_value)):
        return latents
    check_images(images, "encode", max_value)
    fitting, is_bytes = model.input.fitting, images.itemsize == 1
    if images.shape[-3:] != model.input.shape:
        fitting.check(images.shape)
    if is_bytes and (max_value != 255 or fitting.fit == "tf1"):  # which fitting may make floats
        is_bytes = fitting.dtype_of(np.uint8, fitting.resizes(images.shape), max_value) == np.uint8
    with serial_if_forked():
        encoder = _current_encoder(model, is_bytes, optimise)
        if images.ndim == 4:
            return _in_batches(encoder, model, images, max_value, batch_size)
        latents = _in_batches(encoder, model, images[None], max_value, batch_size)
        return {name: values[0] for name, values in latents.items()}


def encode_items(
    model: Encodable, images: Item | Iterable[Item], max_value: float, batch_size: int | None
) -> Latents:
    """Decode, fit and encode one image that is not an array, or any number, a block at a time."""
    if isinstance(images, SINGLE_TYPES):
        return {
            name: x[0] for name, x in encode_items(model, [images], max_value, batch_size).items()
        }
    if not isinstance(images, Iterable):
        raise TypeError(
            "encode: images must be an array, a path, bytes, a Pillow image or a list of those, "
            f"got {type(images).__name__}"
        )
    spec, items, parts = model.input, iter(images), list[Latents]()
    step = max(_BLOCK_BYTES // math.prod(spec.shape), batch_size or 1)
    while (block := list(islice(items, step))) or not parts:
        frames = fit_items(block, spec.fitting, None, max_value, first=step * len(parts))
        with serial_if_forked():
            encoder = _current_encoder(model, frames.itemsize == 1, optimise=True)
            parts.append(_in_batches(encoder, model, frames, max_value, batch_size, is_fitted=True))
    return _joined(parts)


def _one_native_frame(model: Encodable, images: Images, max_value: float) -> Latents | None:
    """Encode an agent's next frame, if it needs no fitting and the native encoder is up to date.

    For so little work, the general path would add about a seventh to the time.
    """
    shape = model.input.untouched_shape
    if type(images) is not np.ndarray or images.dtype.char != "B" or max_value != 255:
        return None
    if images.shape != shape and (images.shape[1:] != shape or len(images) != 1):
        return None
    known = _encoders.get(model, {}).get(True)
    if not (known and isinstance(known.encode, NativeEncoder)):
        return None
    if _layers_are_watched() or not _keep_if_current(known, model):
        return None
    if images.ndim == 4:
        return known.encode(images, max_value)
    return {name: values[0] for name, values in known.encode(images[None], max_value).items()}


def _layers_are_watched() -> bool:
    """Tell whether a trace or a global hook must see the model's own layers run."""
    return is_traced() or has_global_hooks()


def _keep_if_current(encoder: _Encoder, model: Encodable) -> bool:
    """Tell whether a cached encoder still matches its model. If not, drop all of that model's."""
    if encoder.fingerprint and encoder.fingerprint.matches(model):
        return True
    _encoders.pop(model, None)
    return False


def _current_encoder(model: Encodable, is_bytes: bool, optimise: bool) -> _Encoder:
    wants_native = is_bytes and has_native_layers(model)
    if _layers_are_watched():
        optimise = False
    elif (known := _encoders.get(model, {}).get(wants_native)) and _keep_if_current(known, model):
        return known
    device, dtype = model.device, model.dtype
    batch_size = model.batch_size_on(device)
    if optimise and device == CPU and dtype == torch.float32:
        if is_self_contained(model):
            fingerprint = Fingerprint(model, ignored=model.decoder_layers())
            prepared = prepare_for_cpu(model, dtype, is_bytes)
            for fallback in prepared.fallbacks:
                log.info("encode: %s", fallback)
            encoder = _Encoder(prepared.run, batch_size, fingerprint)
            _encoders.setdefault(model, {})[wants_native] = encoder
            return encoder
        log.debug("encode: The plain module runs, since it has hooks or layers of your own.")
    encode = partial(encode_with, in_eval_mode(model), model.input, device, dtype)
    return _Encoder(encode, batch_size)


def _in_batches(
    encoder: _Encoder,
    model: Encodable,
    images: Images,
    max_value: float,
    batch_size: int | None,
    is_fitted: bool = False,
) -> Latents:
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"encode: batch_size must be at least 1, got {batch_size}")
    spec, cores = model.input, torch.get_num_threads()
    native = isinstance(encoder.encode, NativeEncoder) and not batch_size
    step = _NATIVE_FRAMES_PER_CORE * cores if native else batch_size or encoder.batch_size
    if not len(images):  # which many layers refuse
        latents = encoder.encode(np.zeros((1, *spec.shape), np.uint8), max_value)
        return {name: values[:0] for name, values in latents.items()}

    def encode(start: int) -> Latents:
        part = images if len(images) <= step else images[start : start + step]
        return encoder.encode(part if is_fitted else spec.fit_images(part, max_value), max_value)

    if len(images) <= step:
        return encode(0)

    def encode_on_one_core(start: int) -> Latents:
        if torch.get_num_threads() > 1:
            use_one_core()
        return encode(start)

    starts = range(0, len(images), step)
    # One batch per core beats splitting each batch, if that keeps nearly every core busy.
    fills_cores = len(starts) % cores == 0 or len(starts) > 3 * cores
    if encoder.fingerprint and not native and fills_cores:
        with precision_context(CPU):
            parts = parallel_map(encode_on_one_core, starts)
    else:
        parts = [encode(start) for start in starts]
    return _joined(parts)


def _joined(parts: list[Latents]) -> Latents:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
