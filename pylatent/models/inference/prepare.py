"""Snapshots of a model that are made for speed."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import fx, nn

from ...common.tensors import CPU, Images, as_tensor
from ...common.threads import serial_if_forked, use_one_core
from ...errors import PylatentError
from ...kernels import preprocess
from ..inputs import InputSpec
from .convolution import FusedConvolution, is_plain_convolution
from .copies import in_eval_mode, private_copy
from .graph import allow_any_layout, fold_batch_norms, fuse_convolutions, trace
from .identity import is_hooked, is_self_contained
from .precision import precision_context

if TYPE_CHECKING:
    from ..base import Model

T = TypeVar("T")

Latents = dict[str, torch.Tensor]
# From NHWC frames at the model's size, and their max_value, to fresh latents.
Encode = Callable[[Images, float], Latents]
Function = Callable[[torch.Tensor], Latents]

# The fast forms of other layers are first tried on a sample.
_TESTED = "pylatent.", "torch.nn.", "diffusers."


class Prepared(NamedTuple, Generic[T]):
    """A model's optimised form, its name, and why each faster form was not used."""

    run: T
    name: str
    fallbacks: tuple[str, ...] = ()


def prepare_for_cpu(model: "Model", dtype: torch.dtype, bytes_only: bool) -> Prepared[Encode]:
    return Prepared(cpu_encoder(model, dtype, bytes_only), "torch")


def prepare_network(
    model: "Model", device: torch.device, dtype: torch.dtype
) -> Prepared[nn.Module]:
    return Prepared(fast_copy(model, device, dtype), "torch")


def cpu_encoder(
    model: "Model", dtype: torch.dtype = torch.float32, bytes_only: bool = False
) -> Encode:
    """A snapshot of the model. Threads may share it; each uses its own count of torch threads."""
    from ..native import native_encoder  # which imports the models, as they import this

    spec = model.input
    if dtype != torch.float32 or (native := native_encoder(model)) is None:
        # Once it has freed a block this large, glibc keeps such memory for reuse. Otherwise every
        # batch faults its activations in afresh, which takes up to a fifth of the time.
        torch.empty(31 << 20, dtype=torch.uint8, device=CPU)
        network = fast_copy(model, CPU, dtype)
        fast = partial(encode_with, network, spec, CPU, dtype)
        stateless = isinstance(network, fx.GraphModule) or is_self_contained(model)
        return fast if stateless else _one_at_a_time(fast)
    if bytes_only:
        return native
    for_floats = partial(encode_with, private_copy(model, model.decoder_layers()), spec, CPU, dtype)

    def encode(frames: Images, max_value: float) -> Latents:
        return (native if frames.itemsize == 1 else for_floats)(frames, max_value)

    return encode


def _one_at_a_time(encode: Encode) -> Encode:
    """A user's hook or forward may keep its batch in an attribute. Each turn gets every core."""
    turn = threading.Lock()
    with serial_if_forked():
        cores = torch.get_num_threads()

    def encode_in_turn(frames: Images, max_value: float) -> Latents:
        with turn:
            if torch.get_num_threads() > 1 or cores == 1:
                return encode(frames, max_value)
            torch.set_num_threads(cores)
            try:
                return encode(frames, max_value)
            finally:
                use_one_core()

    return encode_in_turn


def encode_with(
    network: Function,
    spec: InputSpec,
    device: torch.device,
    dtype: torch.dtype,
    frames: Images,
    max_value: float,
) -> Latents:
    if torch.is_tensor(frames) or device != CPU:
        frames = as_tensor(frames).to(device)
    with precision_context(device):
        x = preprocess(frames, spec.mean, spec.std, max_value, memory_format=torch.channels_last)
        return {name: values.contiguous() for name, values in network(x.to(dtype)).items()}


def fast_copy(model: "Model", device: torch.device, dtype: torch.dtype) -> nn.Module:
    """A frozen copy in the fastest form that gives the model's results."""
    onednn = device == CPU and dtype == torch.float32 and torch.backends.mkldnn.is_available()
    if not (self_contained := is_self_contained(model)):
        _check_copies_stand_alone(model)
    unused = model.decoder_layers() if self_contained else []
    tested = all(type(layer).__module__.startswith(_TESTED) for layer in model.modules())
    hooked = any(map(is_hooked, model.modules()))

    def copy() -> nn.Module:
        return private_copy(model, unused).to(device)

    with precision_context(device):
        for form in () if hooked else (_fused, _layer_by_layer):
            with suppress(Exception):  # a forward that does not suit the form may raise anything
                network = form(copy(), onednn)._apply(_channels_last)
                if tested or _agree(network.forward, copy(), model.input, device):
                    break
        else:
            network = copy()
    # Not Module.to, which would make complex weights real.
    network._apply(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
    return cast(nn.Module, network)


def _check_copies_stand_alone(model: "Model") -> None:
    """A copy whose hook still fills the original's attribute would repeat its last output."""
    original = in_eval_mode(model)
    original.run_on_blanks()
    if not _agree(private_copy(model), original, model.input, model.device):
        raise PylatentError(
            "a copy of the module gives other outputs than the module does, so nothing was stored. "
            "Leave out what is random, and make its hooks methods of the module."
        )


def _fused(network: nn.Module, onednn: bool) -> nn.Module:
    graph = trace(network)
    allow_any_layout(graph)
    fold_batch_norms(graph)
    if onednn:
        fuse_convolutions(graph)
    return graph


def _layer_by_layer(network: nn.Module, onednn: bool) -> nn.Module:
    for layer in filter(is_plain_convolution, network.modules() if onednn else ()):
        vars(layer)["forward"] = FusedConvolution(layer).forward
    return network


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _agree(fast: Function, plain: Function, spec: InputSpec, device: torch.device) -> bool:
    """A trace silently takes the wrong turn where a forward asks what type its input has."""
    frames = np.random.default_rng(0).integers(0, 256, (2, *spec.shape), np.uint8)
    found, wanted = (
        encode_with(network, spec, device, torch.float32, frames, 255) for network in (fast, plain)
    )
    return list(found) == list(wanted) and all(
        found[name].shape == values.shape
        and _size(found[name].float() - values.float()) <= 5e-5 * _size(values.float())
        and found[name].isfinite().equal(values.isfinite())
        for name, values in wanted.items()
    )


def _size(values: torch.Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).norm())
