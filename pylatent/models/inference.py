"""Snapshots of a model that are made for speed."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ..kernels import preprocess
from ..kernels.job import CPU, Images, as_tensor
from .convolution import FusedConvolution, is_plain_convolution
from .copies import in_eval_mode, private_copy
from .fusion import fold_batch_norms, fuse_convolutions
from .inputs import InputSpec
from .precision import arithmetic
from .tracing import trace
from .watch import Watch, is_hooked, is_self_contained

if TYPE_CHECKING:
    from .base import Model

Latents = dict[str, torch.Tensor]
# From NHWC frames at the model's size, and their max_value, to fresh latents.
Encode = Callable[[Images, float], Latents]

# Beside the models rather than in them, so that no copy or pickle takes a snapshot along.
_snapshots: WeakKeyDictionary["Model", tuple[Watch, Encode, int]] = WeakKeyDictionary()


def current_encoder(model: "Model") -> tuple[Encode, int]:
    """The fastest encoder that is sure to be the model as it is now, and its batch size."""
    if (snapshot := _snapshots.get(model)) and snapshot[0].unchanged():
        return snapshot[1:]
    _snapshots.pop(model, None)
    device, dtype = model.device, model.dtype
    batch_size = model.batch_size_on(device)
    if device != CPU or dtype != torch.float32 or not is_self_contained(model):
        return partial(_encode, in_eval_mode(model), model.input, device, dtype), batch_size
    watch = Watch(model, ignored=model.decoder_layers())
    encode = cpu_encoder(model)
    _snapshots[model] = watch, encode, batch_size
    return encode, batch_size


def cpu_encoder(model: "Model", dtype: torch.dtype = torch.float32) -> Encode:
    """A snapshot of the model. Threads may share it; each uses its own count of torch threads."""
    from .native import native_encoder  # which imports the models, as they import this

    spec = model.input
    if dtype != torch.float32 or (native := native_encoder(model)) is None:
        return partial(_encode, fast_copy(model, CPU, dtype), spec, CPU, dtype)
    for_floats = partial(_encode, private_copy(model, model.decoder_layers()), spec, CPU, dtype)

    def encode(frames: Images, max_value: float) -> Latents:
        return (native if frames.itemsize == 1 else for_floats)(frames, max_value)

    return encode


def _encode(
    network: nn.Module,
    spec: InputSpec,
    device: torch.device,
    dtype: torch.dtype,
    frames: Images,
    max_value: float,
) -> Latents:
    if torch.is_tensor(frames) or device != CPU:
        frames = as_tensor(frames).to(device)
    with arithmetic(device):
        x = preprocess(frames, spec.mean, spec.std, max_value, memory_format=torch.channels_last)
        latents: Latents = network(x.to(dtype))
        return {name: values.contiguous() for name, values in latents.items()}


def fast_copy(model: "Model", device: torch.device, dtype: torch.dtype) -> nn.Module:
    """A frozen copy for channels_last input, with its layers fused as far as they can be traced."""
    unused = model.decoder_layers() if is_self_contained(model) else []
    network: nn.Module = private_copy(model, unused).to(device)
    hooked = any(map(is_hooked, network.modules()))
    onednn = device == CPU and dtype == torch.float32 and torch.backends.mkldnn.is_available()
    with arithmetic(device):
        if not hooked and (fused := _fused(network, model.input, device, onednn)):
            network = fused
        elif onednn and not hooked:
            for layer in filter(is_plain_convolution, network.modules()):
                vars(layer)["forward"] = FusedConvolution(layer).forward
    # Not Module.to, which would cast integer and complex tensors or refuse 5-D weights.
    return network._apply(partial(_converted, dtype))  # type: ignore[no-any-return]


def _fused(
    network: nn.Module, spec: InputSpec, device: torch.device, onednn: bool
) -> nn.Module | None:
    with suppress(Exception):  # a forward that cannot be traced may raise anything
        graph = trace(network)
        fold_batch_norms(graph)
        if onednn:
            fuse_convolutions(graph)
        if _is_ours(network) or _agree(graph, network, spec, device):
            return graph
    return None


def _is_ours(network: nn.Module) -> bool:
    origins = (type(layer).__module__ for layer in network.modules())
    return all(origin.startswith(("pylatent.", "torch.nn.")) for origin in origins)


def _agree(first: nn.Module, second: nn.Module, spec: InputSpec, device: torch.device) -> bool:
    """A trace silently takes the wrong turn where a forward asks what type its input has."""
    noise = torch.Generator().manual_seed(0)
    frames = torch.randint(256, (2, *spec.shape), generator=noise, dtype=torch.uint8, device=CPU)
    found, wanted = (
        _encode(one, spec, device, torch.float32, frames, 255) for one in (first, second)
    )
    return list(found) == list(wanted) and all(
        found[name].shape == values.shape and (found[name] - values).norm() <= 5e-5 * values.norm()
        for name, values in wanted.items()
    )


def _converted(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    layout = torch.channels_last if tensor.ndim == 4 else torch.preserve_format
    return tensor.to(dtype, memory_format=layout)
