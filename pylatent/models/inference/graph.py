"""Tracing a module's forward into a graph, and editing the graph.

torch.fx's own tracer patches nn.Module for the whole process, which breaks any model that another
thread is running. This one touches only the module that it is given.
"""

from collections.abc import Collection
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import fx, nn


def folded_graph(module: nn.Module, opaque: Collection[nn.Module] = ()) -> fx.GraphModule:
    """Trace a module, and fold its BatchNorms. Raise what its forward does on a symbolic input.

    The `opaque` layers are called, as torch's own are, and not traced.
    """
    network = _trace(module, opaque)
    # `view` refuses most channels_last tensors, and `reshape` takes them all.
    for node in network.graph.find_nodes(op="call_method", target="view"):
        node.target = "reshape"
    _fold_batch_norms(network)
    network.delete_all_unused_submodules()
    network.recompile()
    return network


def _trace(module: nn.Module, opaque: Collection[nn.Module]) -> fx.GraphModule:
    tracer = _Tracer(module)
    layers = {
        name: x for name, x in module.named_modules() if name and (_is_leaf(x) or x in opaque)
    }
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


def is_ordinary(layer: object) -> TypeGuard[nn.Conv2d]:
    """Tell whether a layer is an ordinary Conv2d, padded with a number of zeros."""
    return (
        type(layer) is nn.Conv2d
        and layer.padding_mode == "zeros"
        and not isinstance(layer.padding, str)
    )


def _fold_batch_norms(network: fx.GraphModule) -> None:
    for node in list(network.graph.nodes):
        convolution, after = layer_at(network, node), only_user(node)
        if after is None or not is_ordinary(convolution):
            continue
        norm = layer_at(network, after)
        if type(norm) is nn.BatchNorm2d and norm.running_var is not None:
            replace_layer(network, node, nn.utils.fuse_conv_bn_eval(convolution, norm), "folded")
            absorb(node, after)


def layer_at(network: fx.GraphModule, node: fx.Node) -> nn.Module | None:
    """Return the layer that a node calls, if it calls one."""
    return network.get_submodule(str(node.target)) if node.op == "call_module" else None


def only_user(node: fx.Node) -> fx.Node | None:
    """Return the node that uses this one's value, if no other does."""
    return next(iter(node.users)) if len(node.users) == 1 else None


def replace_layer(network: fx.GraphModule, node: fx.Node, layer: nn.Module, kind: str) -> None:
    """Replace it for this call alone, since the same layer may be called elsewhere too."""
    node.target = f"_{kind}_{node.name}"
    network.add_module(node.target, layer)


def absorb(node: fx.Node, after: fx.Node) -> None:
    """Remove `after`, whose value `node` now gives."""
    after.replace_all_uses_with(node)
    node.graph.erase_node(after)
