"""The plain float32 model, with none of pylatent's kernels: what faster forms are compared with."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ...common import gpus
from ...common.rows import Arrays
from ...common.tensors import CPU
from ...errors import PylatentError, cause
from ...images.fit import Frames
from ...kernels import preprocess
from .copies import converted, map_weights, move_attributes, private_copy
from .encodable import Encodable, Function, Latents
from .precision import precision_context

# Runs a function of a GPU's name where that GPU is, which may be another process.
GpuCaller = Callable[[Callable[[str], Arrays]], Arrays]

# Weights times pixels. Up to a ResNet-50 or a ViT-S, one core checks 8 images in a few seconds.
_LARGE = 2 * 10**12


def is_large(model: Encodable) -> bool:
    """Tell whether a few images would keep a CPU busy for long."""
    weights = sum(weight.numel() for weight in model.parameters())
    return weights * model.input.height * model.input.width > _LARGE


class Reference:
    """Runs a model that is on the CPU and in eval mode, wherever it can.

    The CPU comes first, since it also checks the GPU, unless the model is large.
    """

    def __init__(self, model: Encodable, on_gpu: GpuCaller | None = None) -> None:
        self.model, self._on_gpu = model, on_gpu

    def latents(self, frames: Frames, max_value: float, gpu_first: bool = False) -> Arrays:
        """Return the float32 latents of fitted frames."""
        model, on_gpu = self.model, self._on_gpu
        ways = {"on the CPU": partial(_in_batches, model, model, CPU, frames, max_value)}
        if on_gpu:
            gpu = {"on the GPU": partial(on_gpu, partial(_on_gpu, model, frames, max_value))}
            ways = gpu | ways if gpu_first or is_large(model) else ways | gpu
        problems = []
        for place, way in ways.items():
            try:
                return way()
            except Exception as error:  # a user's forward may raise anything
                problems.append(f"{place} ({cause(error)})")
                last = error
        remedy = "Check the model." if on_gpu else "If it needs a GPU, use one."
        raise PylatentError(
            f"the model fails in float32 {' and '.join(problems)}. {remedy}"
        ) from last


def _on_gpu(model: Encodable, frames: Frames, max_value: float, name: str) -> Arrays:
    device = gpus.open_gpu(name)
    with torch.cuda.device(device):
        try:
            return _in_batches(streamed(model, device), model, device, frames, max_value)
        except Exception:  # TorchScript and extensions read their weights unseen
            twin = private_copy(model, share_weights=True)
        network = converted(twin, device, torch.float32)
        return _in_batches(network, model, device, frames, max_value)


def _in_batches(
    network: Function, model: Encodable, device: torch.device, frames: Frames, max_value: float
) -> Arrays:
    spec, step, parts = model.input, model.batch_size_on(CPU), []
    for start in range(0, len(frames), step):
        some = frames[start : start + step]
        x = preprocess(some, spec.mean, spec.std, max_value, backend="reference")
        with precision_context(device, tune=False):
            latents = network(x.to(device))
        # Copied, since a module may return the same tensor each time.
        parts.append({name: y.to(CPU, torch.float32, copy=True) for name, y in latents.items()})
    return {name: np.concatenate([part[name].numpy() for part in parts]) for name in parts[0]}


def streamed(network: nn.Module, device: torch.device) -> Function:
    """Return a function that runs a CPU network on `device`, which holds one weight at a time."""
    twin = private_copy(network, share_weights=True)
    map_weights(twin, lambda x: x if isinstance(x, nn.Parameter) else x.to(device))
    move_attributes(twin, device)

    def run(x: torch.Tensor) -> Latents:
        with _UploadingWeights(device):
            latents: Latents = twin(x)
        return latents

    return run


class _UploadingWeights(TorchFunctionMode):
    """Hooks on layers would miss a weight that another layer's forward reads."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        arguments, keywords = tree_map_only(
            nn.Parameter, lambda weight: weight.to(self._device, copy=True), (arguments, keywords)
        )
        return function(*arguments, **keywords or {})
