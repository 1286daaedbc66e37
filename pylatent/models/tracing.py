"""A module's forward as a graph.

torch.fx's own tracer patches nn.Module for the whole process, which breaks any model that another
thread is running. This one touches only the module that it is given.
"""

from functools import partial
from typing import Any

import torch
from torch import fx, nn


def trace(module: nn.Module) -> fx.GraphModule:
    """Raises whatever the forward does when it is given a stand-in for its input."""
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
