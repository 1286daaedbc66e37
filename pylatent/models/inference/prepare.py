"""Choosing a model's fastest form: native, a fused graph, layer by layer, or the plain module."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import fx, nn

from ...common.tensors import CPU, Images
from ...common.threads import serial_if_forked, use_one_core
from ...errors import PylatentError, cause
from .convolution import FusedConvolution, is_fusable
from .copies import in_eval_mode, private_copy
from .encodable import Encodable, Encode, Latents, agree_on_noise, encode_with
from .graph import fused_graph
from .identity import is_from_library, is_hooked, is_self_contained
from .native import INSTRUCTION_SETS, NativeEncoder, has_native_layers, native_problem
from .precision import precision_context

T = TypeVar("T")


class Prepared(NamedTuple, Generic[T]):
    """A model's optimised form, its name, and a sentence for each faster form that was not used."""

    run: T
    name: str
    fallbacks: tuple[str, ...] = ()


def prepare_for_cpu(
    model: Encodable, dtype: torch.dtype = torch.float32, bytes_only: bool = True
) -> Prepared[Encode]:
    """Make the fastest CPU encoder, from a copy of the weights. Threads may share it.

    With `bytes_only`, it is never given float frames.
    """
    fallbacks = []
    if has_native_layers(model):
        if dtype != torch.float32 or not bytes_only:
            problem: str | None = "it takes uint8 pixels and runs in float32 only"
        elif not (problem := native_problem(model)):
            return Prepared(NativeEncoder(model), f"native {INSTRUCTION_SETS[0]}")
        fallbacks.append(f"The native encoder was not used: {problem}.")
    # Once it has freed a block this large, glibc keeps such memory for reuse. Otherwise every
    # batch faults its activations in afresh, which takes up to a fifth of the time.
    torch.empty(31 * 2**20, dtype=torch.uint8, device=CPU)
    network = prepare_network(model, CPU, dtype)
    fallbacks += network.fallbacks
    encode: Encode = partial(encode_with, network.run, model.input, CPU, dtype)
    if not (isinstance(network.run, fx.GraphModule) or is_self_contained(model)):
        encode = _one_batch_at_a_time(encode)
        fallbacks.append("Batches run one at a time: the model's own code may keep its batch.")
    return Prepared(encode, network.name, tuple(fallbacks))


def prepare_network(
    model: Encodable, device: torch.device, dtype: torch.dtype
) -> Prepared[nn.Module]:
    """Make a frozen copy on `device`, in the fastest torch form that gives the model's results."""
    onednn = device == CPU and dtype == torch.float32 and torch.backends.mkldnn.is_available()
    if not (self_contained := is_self_contained(model)):
        _check_copies_stand_alone(model)
    unused = model.decoder_layers() if self_contained else []
    is_tested = all(is_from_library(type(layer), tested=True) for layer in model.modules())

    def copy() -> nn.Module:
        return private_copy(model, unused).to(device)

    def optimised(optimise: Callable[[nn.Module, bool], nn.Module]) -> nn.Module:
        if any(map(is_hooked, model.modules())):
            raise ValueError("a layer has a forward hook or a replaced method")
        network: nn.Module = optimise(copy(), onednn)._apply(_channels_last)
        # A trace silently takes the wrong branch where a forward asks what type its input has.
        if not (is_tested or agree_on_noise(network.forward, copy(), model.input, device)):
            raise ValueError("its latents differ from the module's")
        return network

    fallbacks = []
    with precision_context(device):
        for name, optimise in _TORCH_FORMS.items():
            try:
                network = optimised(optimise)
                break
            except Exception as error:  # a forward that does not suit the form may raise anything
                fallbacks.append(f'The "{name}" encoder was not used: {cause(error).rstrip(".")}.')
        else:
            name, network = "plain module", copy()
    # Not Module.to, which would make complex weights real.
    network._apply(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
    return Prepared(network, name, tuple(fallbacks))


def _layer_by_layer(network: nn.Module, onednn: bool) -> nn.Module:
    for layer in filter(is_fusable, network.modules() if onednn else ()):
        vars(layer)["forward"] = FusedConvolution(layer).forward
    return network


_TORCH_FORMS = {"fused torch graph": fused_graph, "torch layer by layer": _layer_by_layer}


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _check_copies_stand_alone(model: Encodable) -> None:
    """Raise if a copy's hook still fills the original's attribute: it would repeat one output."""
    original = in_eval_mode(model)
    original.run_on_blanks(model.input)
    if not agree_on_noise(private_copy(model), original, model.input, model.device):
        raise PylatentError(
            "a copy of the module gives other outputs than the module does, so nothing was stored. "
            "Leave out what is random, and make its hooks methods of the module."
        )


def _one_batch_at_a_time(encode: Encode) -> Encode:
    """Make threads take turns, and give each turn every core."""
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
