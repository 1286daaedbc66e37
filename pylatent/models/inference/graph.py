"""Tracing a module's forward into a graph, and fusing the graph's layers.

torch.fx's own tracer patches nn.Module for the whole process, which breaks any model that another
thread is running. This one touches only the module that it is given.
"""

import operator
from functools import partial
from typing import Any

import torch
from torch import fx, nn

from .convolution import FusedConvolution, is_fusable

_RELUS = (torch.relu, torch.relu_, nn.functional.relu, "relu", "relu_")
_SUMS = (operator.add, torch.add, "add")


def fused_graph(module: nn.Module, onednn: bool) -> fx.GraphModule:
    """Trace a module and fuse its layers. Raise what its forward does on a symbolic input."""
    network = _trace(module)
    # `view` refuses most channels_last tensors, and `reshape` takes them all.
    for node in network.graph.find_nodes(op="call_method", target="view"):
        node.target = "reshape"
    _fold_batch_norms(network)
    if onednn:
        _fuse_convolutions(network)
    network.delete_all_unused_submodules()
    network.recompile()
    return network


def _trace(module: nn.Module) -> fx.GraphModule:
    tracer = _Tracer(module)
    layers = {name: layer for name, layer in module.named_modules() if name and _is_leaf(layer)}
    try:
        for name, layer in layers.items():
            vars(layer)["forward"] = partial(tracer.record, name)
        result = module(tracer.create_proxy("placeholder", "x", (), {}))
    finally:
        for layer in layers.values():
            del vars(layer)["forward"]
    tracer.graph.output(tracer.create_arg(result))
    return fx.GraphModule(tracer.targets | layers, tracer.graph)


def _is_leaf(layer: nn.Module) -> bool:
    containers = nn.Sequential | nn.ModuleList | nn.ModuleDict | nn.Identity
    return type(layer).__module__.startswith("torch.nn.") and not isinstance(layer, containers)


class _Tracer(fx.proxy.GraphAppendingTracer):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(fx.Graph())
        self.targets: dict[str, Any] = {}
        self._weights = {id(x) for x in (*module.parameters(), *module.buffers())}

    def record(self, name: str, *arguments: Any, **keywords: Any) -> fx.Proxy:
        return self.create_proxy("call_module", name, arguments, keywords)

    def create_arg(self, a: Any) -> Any:
        if not isinstance(a, torch.Tensor):
            return super().create_arg(a)
        if id(a) not in self._weights:  # it might be another on the next call, or be written to
            raise fx.proxy.TraceError("the forward makes a tensor that its input does not decide")
        name = f"_weight{len(self.targets)}"
        self.targets[name] = a
        return self.graph.get_attr(name)


def _fold_batch_norms(network: fx.GraphModule) -> None:
    for node in list(network.graph.nodes):
        convolution, after = _layer(network, node), _only_user(node)
        if after is None or not is_fusable(convolution):
            continue
        norm = _layer(network, after)
        if type(norm) is nn.BatchNorm2d and norm.running_var is not None:
            _replace_layer(network, node, nn.utils.fuse_conv_bn_eval(convolution, norm), "folded")
            _absorb(node, after)


def _fuse_convolutions(network: fx.GraphModule) -> None:
    """Merge each convolution with the shortcut's sum and the ReLU that follow it."""
    for node in list(network.graph.nodes):
        convolution = _layer(network, node)
        if not is_fusable(convolution) or node.kwargs:
            continue
        fused = FusedConvolution(convolution)
        _replace_layer(network, node, fused, "fused")
        if (after := _only_user(node)) and (shortcut := _shortcut(node, after)):
            node.args = (*node.args, shortcut)
            _absorb(node, after)
        if (after := _only_user(node)) and _is_relu(network, after):
            fused.relu = True
            _absorb(node, after)
    for node in network.graph.nodes:
        if isinstance(layer := _layer(network, node), FusedConvolution) and len(node.args) == 2:
            layer.overwrites_shortcut = _can_overwrite(network, node.args[1], node)


def _shortcut(node: fx.Node, total: fx.Node) -> fx.Node | None:
    """Return what `total` adds to `node`, if that is ready by then and nothing runs between."""
    if total.target in _SUMS and not total.kwargs and len(total.all_input_nodes) == 2:
        (other,) = set(total.all_input_nodes) - {node}
        if node.next is total:
            return other
    return None


def _can_overwrite(network: fx.GraphModule, value: fx.Node, last: fx.Node) -> bool:
    """Tell whether only earlier convolutions have seen `value`, so no view of it is alive."""
    return value is not last.args[0] and all(
        isinstance(_layer(network, node), FusedConvolution) and node <= last
        for node in (value, *value.users)
    )


def _is_relu(network: fx.GraphModule, node: fx.Node) -> bool:
    if node.op == "call_module":
        return type(_layer(network, node)) is nn.ReLU
    return node.target in _RELUS


def _layer(network: fx.GraphModule, node: fx.Node) -> nn.Module | None:
    return network.get_submodule(str(node.target)) if node.op == "call_module" else None


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _replace_layer(network: fx.GraphModule, node: fx.Node, layer: nn.Module, kind: str) -> None:
    """Replace it for this call alone, since the same layer may be called elsewhere too."""
    node.target = f"_{kind}_{node.name}"
    network.add_module(node.target, layer)


def _absorb(node: fx.Node, after: fx.Node) -> None:
    after.replace_all_uses_with(node)
    node.graph.erase_node(after)
