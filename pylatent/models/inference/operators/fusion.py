"""Putting the operators into a graph, and fusing their neighbours in."""

import operator
from typing import Any

import torch
from torch import fx, nn

from ..graph import absorb, layer_at, only_user, replace_layer
from .convolution import Convolution, Padding
from .group_norm import GroupNorm
from .layers import operator_for, replace_layers
from .values import Activation, Operator

_ACTIVATIONS: dict[object, Activation] = {
    **dict.fromkeys([nn.ReLU, nn.functional.relu, torch.relu, torch.relu_], Activation.RELU),
    **dict.fromkeys(["relu", "relu_"], Activation.RELU),
    **dict.fromkeys([nn.SiLU, nn.functional.silu], Activation.SILU),
}
_SUMS = operator.add, torch.add, "add"


def fuse_operators(network: fx.GraphModule) -> None:
    """Put the operators into a graph, and let each take over what it can of its neighbours."""
    for node in list(network.graph.nodes):
        layer = layer_at(network, node)
        if type(layer) is nn.Dropout:  # in eval mode it returns its input itself
            absorb(node.all_input_nodes[0], node)
        elif len(node.args) == 1 and not node.kwargs and (native := operator_for(layer)):
            if isinstance(native, Convolution) and (padding := _take_padding(network, node)):
                assert isinstance(layer, nn.Conv2d)
                native = Convolution(layer, padding)
            replace_layer(network, node, native, "native")
    for node, convolution in _calls_of(network, Convolution):
        _fuse_after_convolution(network, node, convolution)
    for node in network.graph.find_nodes(op="call_method", target="contiguous"):
        source = node.all_input_nodes[0]
        if (
            only_user(source)
            and _is_only_convolved(network, node)
            and _is_left_alone(network, node)
        ):
            absorb(source, node)
    for node, norm in _calls_of(network, GroupNorm):
        if (after := only_user(node)) and (activation := _activation(network, after)):
            norm.activation = activation
            absorb(node, after)
    for node, norm in _calls_of(network, GroupNorm):
        norm.is_deferred = _is_only_convolved(network, node) and _is_left_alone(network, node)
    for node, convolution in _calls_of(network, Convolution):
        convolution.overwrites_shortcut = len(node.args) == 2 and _can_overwrite(network, node)
    for node, convolution in _calls_of(network, Convolution):
        _pass_moments(network, node, convolution)
    network.delete_all_unused_submodules()
    replace_layers(network)  # inside the layers that were not traced
    network.recompile()


def takes_bytes(network: nn.Module) -> bool:
    """Tell whether the network's input may be `Scaled` bytes."""
    if not isinstance(network, fx.GraphModule):
        return False
    return _is_only_convolved(network, next(iter(network.graph.nodes)))


def _calls_of(network: fx.GraphModule, kind: type) -> list[tuple[fx.Node, Any]]:
    calls = ((node, layer_at(network, node)) for node in network.graph.nodes)
    return [(node, layer) for node, layer in calls if isinstance(layer, kind)]


def _activation(network: fx.GraphModule, node: fx.Node) -> Activation | None:
    layer = layer_at(network, node)
    return _ACTIVATIONS.get(node.target if layer is None else type(layer))


def _take_padding(network: fx.GraphModule, node: fx.Node) -> Padding | None:
    """Remove the zero padding that comes just before a convolution, and return it."""
    before = node.prev
    if type(layer := layer_at(network, before)) is not nn.ZeroPad2d or layer.value:
        return None
    if only_user(before) is not node or len(layer.padding) != 4 or min(layer.padding) < 0:
        return None
    absorb(before.all_input_nodes[0], before)
    return layer.padding


def _fuse_after_convolution(network: fx.GraphModule, node: fx.Node, layer: Convolution) -> None:
    # The shortcut must be ready by then, and nothing may run between.
    total = only_user(node)
    is_sum = total is node.next and total.target in _SUMS and not total.kwargs
    if total and is_sum and len(total.args) == len(total.all_input_nodes) == 2:
        node.args = (*node.args, *set(total.all_input_nodes) - {node})
        absorb(node, total)
    # diffusers divides each sum by a factor, which is nearly always 1.
    if (after := only_user(node)) and after.target is operator.truediv and after.args == (node, 1):
        absorb(node, after)
    if (after := only_user(node)) and _activation(network, after) == Activation.RELU:
        layer.relu = True
        absorb(node, after)


def _is_only_convolved(network: fx.GraphModule, value: fx.Node) -> bool:
    return all(
        isinstance(layer_at(network, user), Convolution) and value not in user.args[1:]
        for user in value.users
    )


def _is_left_alone(network: fx.GraphModule, node: fx.Node) -> bool:
    """Tell whether no torch code that might write to a node's input runs before its last user."""
    last = max(node.users, default=node)
    between = (other for other in network.graph.nodes if node < other < last)
    return all(isinstance(layer_at(network, other), Operator) for other in between)


def _can_overwrite(network: fx.GraphModule, node: fx.Node) -> bool:
    """Tell whether only earlier operators have seen the shortcut, so no view of it is alive."""
    source, shortcut = node.args
    assert isinstance(shortcut, fx.Node)
    readers = [user for user in shortcut.users if user is not node]
    for reader in list(readers):
        if isinstance(norm := layer_at(network, reader), GroupNorm) and norm.is_deferred:
            readers += reader.users
    return shortcut is not source and all(
        isinstance(layer_at(network, other), Operator) and other < node
        for other in (shortcut, *readers)
    )


def _pass_moments(network: fx.GraphModule, node: fx.Node, layer: Convolution) -> None:
    """Have a convolution find the moments for a norm that is the first to use its output."""
    norm = min(node.users, default=node)
    if not isinstance(layer_at(network, norm), GroupNorm):
        return
    layer.gives_moments, users = True, list(node.users)
    with network.graph.inserting_after(node):
        images, moments = (network.graph.call_function(operator.getitem, (node, n)) for n in (0, 1))
    for user in users:
        user.replace_input_with(node, images)
    norm.args = images, moments
