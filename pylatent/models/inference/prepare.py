"""Choosing a model's fastest form: native, a fused graph, layer by layer, or the plain module."""

import threading
from typing import Generic, NamedTuple, TypeVar, cast

import torch
from torch import fx, nn

from ...common.tensors import CPU, Images
from ...common.threads import serial_if_forked, use_one_core
from ...errors import PylatentError, cause
from .copies import converted, in_eval_mode, lay_out_weights, private_copy
from .encodable import Encodable, Encode, Function, Latents, agree_on_noise
from .graph import folded_graph
from .identity import is_from_library, is_hooked, is_self_contained
from .native import INSTRUCTION_SETS, NativeEncoder, has_native_layers, native_problem
from .operators.encoder import OperatorEncoder
from .operators.functions import suits_native_functions
from .operators.fusion import fuse_operators
from .operators.layers import replace_layers
from .precision import precision_context
from .reference import streamed

T = TypeVar("T")

FUSED, PLAIN = "fused torch graph", "plain module"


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
    # Once it has freed a block this large, glibc keeps such memory for reuse. Otherwise every
    # episode that is inflated, and the activations of torch's own layers, are faulted in afresh.
    torch.empty(31 * 2**20, dtype=torch.uint8, device=CPU)
    fallbacks = []
    if has_native_layers(model):
        if dtype != torch.float32 or not bytes_only:
            problem: str | None = "it takes uint8 pixels and runs in float32 only"
        elif not (problem := native_problem(model)):
            return Prepared(NativeEncoder(model), f"native {INSTRUCTION_SETS[0]}")
        fallbacks.append(f"The native encoder was not used: {problem}.")
    network = prepare_network(model, dtype)
    fallbacks += network.fallbacks
    has_operators = bool(INSTRUCTION_SETS) and network.name != PLAIN
    native_functions = has_operators and suits_native_functions(model)
    encode: Encode = OperatorEncoder(network.run, model.input, dtype, native_functions)
    if not (isinstance(network.run, fx.GraphModule) or is_self_contained(model)):
        encode = _one_batch_at_a_time(encode)
        fallbacks.append("Batches run one at a time: the model's own code may keep its batch.")
    return Prepared(encode, network.name, tuple(fallbacks))


def prepare_network(
    model: Encodable, dtype: torch.dtype, operators: bool = True
) -> Prepared[nn.Module]:
    """Make a frozen CPU copy, in the fastest torch form that gives the model's results."""
    operators = operators and dtype == torch.float32
    fallbacks: list[str] = []
    for form in _TORCH_FORMS:
        try:
            return Prepared(
                network_in_form(model, form, CPU, dtype, operators), form, (*fallbacks,)
            )
        except Exception as error:  # a forward that does not suit the form may raise anything
            fallbacks.append(not_used(form, cause(error)))
    return Prepared(network_in_form(model, PLAIN, CPU, dtype), PLAIN, (*fallbacks,))


def not_used(encoder: str, reason: str) -> str:
    """Return the sentence that says why an encoder was not used."""
    return f'The "{encoder}" encoder was not used: {reason.rstrip(".")}.'


def network_in_form(
    model: Encodable, form: str, device: torch.device, dtype: torch.dtype, operators: bool = False
) -> nn.Module:
    """Copy a CPU model to `device` in that form, or raise if it does not suit the form."""
    unused = model.decoder_layers() if is_self_contained(model) else []
    network: nn.Module = private_copy(model, unused, share_weights=not operators)
    if form != PLAIN:
        if any(map(is_hooked, model.modules())):
            raise ValueError("a layer has a forward hook or a replaced method")
        cast(Encodable, network).skip_unused_work()
        with precision_context(CPU):
            network = _TORCH_FORMS[form](cast(Encodable, network), operators)
        # A trace silently takes the wrong branch where a forward asks what type its input has.
        if not all(is_from_library(type(layer), tested=True) for layer in model.modules()):
            pair: list[Function] = [network, private_copy(model, unused, True)]
            if device != CPU:
                pair = [streamed(network, device), streamed(model, device)]
            if not agree_on_noise(pair[0], pair[1], model.input, device):
                raise ValueError("its latents differ from the module's")
    return network if operators else converted(network, device, dtype)


def _fused_graph(network: Encodable, operators: bool) -> nn.Module:
    graph = folded_graph(network, network.opaque_layers())
    lay_out_weights(graph, torch.channels_last)
    if operators:
        fuse_operators(graph)
    return graph


def _layer_by_layer(network: Encodable, operators: bool) -> nn.Module:
    lay_out_weights(network, torch.channels_last)
    if operators:
        replace_layers(network)
    return network


_TORCH_FORMS = {FUSED: _fused_graph, "torch layer by layer": _layer_by_layer}


def check_copies_stand_alone(model: Encodable) -> None:
    """Raise if a copy's hook still fills the original's attribute: it would repeat one output."""
    if is_self_contained(model):
        return
    original = in_eval_mode(model)
    original.run_on_blanks(model.input)
    twin = private_copy(model, share_weights=True)
    if not agree_on_noise(twin, original, model.input, model.device):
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
