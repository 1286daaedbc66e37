"""A network and the scaling of its input as one function of frames, which can be compiled."""

from types import FunctionType

import torch
from torch import nn

from ...kernels import preprocess
from ..inputs import InputSpec
from .encodable import Function, Latents


def from_frames(
    network: nn.Module,
    spec: InputSpec,
    max_value: float,
    dtype: torch.dtype,
    memory_format: torch.memory_format,
    compiled: bool = False,
) -> Function:
    """Return a function from NHWC frames on the network's device to their latents.

    A compiled one is for a single shape. On a GPU its graph holds the Triton kernel.
    """
    mean, std = spec.mean, spec.std

    def encode(frames: torch.Tensor) -> Latents:
        in_graph = compiled and frames.is_cuda and frames.dtype == torch.uint8
        x = preprocess(
            frames, mean, std, max_value, dtype=dtype, memory_format=memory_format,
            backend="triton" if in_graph else "auto",
        )  # fmt: skip
        latents: Latents = network(x)
        return latents

    if not compiled:
        return encode
    # Its own code object, since torch stops compiling one after eight models, and only warns.
    own = FunctionType(encode.__code__.replace(), encode.__globals__, closure=encode.__closure__)
    return torch.compile(own, dynamic=False)
