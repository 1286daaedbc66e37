"""`Model.encode`: the fastest encoder that is sure to be the model as it is now."""

from functools import partial
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ...common.tensors import CPU, Images, is_traced
from ...common.threads import parallel_map, use_one_core
from .copies import in_eval_mode
from .identity import Watch, has_global_hooks, is_self_contained
from .precision import precision_context
from .prepare import Encode, Latents, cpu_encoder, encode_with

if TYPE_CHECKING:
    from ..base import Model


class _Encoder(NamedTuple):
    encode: Encode
    batch_size: int
    watch: Watch | None = None  # of the model, if `encode` is a snapshot of it
    native: bool = False


# The native encoder shares out a batch itself, and keeps no activations for it.
# This limit only keeps resized frames few, and Ctrl-C quick.
_NATIVE_FRAMES_A_CORE = 768

# Beside the models rather than in them, so that no copy or pickle takes a snapshot along.
_snapshots: WeakKeyDictionary["Model", _Encoder] = WeakKeyDictionary()


def encode_batch(
    model: "Model", images: Images, max_value: float, batch_size: int | None, snapshot: bool
) -> Latents:
    """Without `snapshot` none is made, which suits a model that is used once."""
    encoder, spec = _current_encoder(model, snapshot), model.input
    cores = torch.get_num_threads()
    native = encoder.native and images.itemsize == 1 and not batch_size
    step = _NATIVE_FRAMES_A_CORE * cores if native else batch_size or encoder.batch_size
    if not len(images):  # which many layers refuse
        latents = encoder.encode(np.zeros((1, *spec.shape), np.uint8), max_value)
        return {name: values[:0] for name, values in latents.items()}
    if len(images) <= step:
        return encoder.encode(spec.fit_images(images, max_value), max_value)

    def encode(start: int) -> Latents:
        return encoder.encode(spec.fit_images(images[start : start + step], max_value), max_value)

    def encode_on_one_core(start: int) -> Latents:
        if torch.get_num_threads() > 1:
            use_one_core()
        return encode(start)

    starts = range(0, len(images), step)
    # A batch to a core beats splitting each batch, if that keeps nearly every core busy.
    if encoder.watch and not native and (len(starts) % cores == 0 or len(starts) > 3 * cores):
        with precision_context(CPU):
            parts = parallel_map(encode_on_one_core, starts)
    else:
        parts = [encode(start) for start in starts]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _current_encoder(model: "Model", snapshot: bool) -> _Encoder:
    if is_traced() or has_global_hooks():  # both must see the model's own layers run
        snapshot = False
    elif (known := _snapshots.get(model)) and known.watch and known.watch.unchanged(model):
        return known
    else:
        _snapshots.pop(model, None)
    device, dtype = model.device, model.dtype
    batch_size = model.batch_size_on(device)
    if not (snapshot and device == CPU and dtype == torch.float32 and is_self_contained(model)):
        encode = partial(encode_with, in_eval_mode(model), model.input, device, dtype)
        return _Encoder(encode, batch_size)
    from ..native import is_served  # which imports the models, as they import this

    watch = Watch(model, ignored=model.decoder_layers())
    encoder = _snapshots[model] = _Encoder(cpu_encoder(model), batch_size, watch, is_served(model))
    return encoder
