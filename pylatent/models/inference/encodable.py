"""What a model tells the code that runs it, and how to run any form of it on frames."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import nn

from ...common.tensors import CPU, Images, as_tensor
from ...common.threads import serial_if_forked
from ...kernels import preprocess
from ..inputs import InputSpec
from ..outputs import Outputs
from .precision import precision_context

State = Mapping[str, torch.Tensor]
Latents = dict[str, torch.Tensor]
Function = Callable[[torch.Tensor], Latents]
# From NHWC frames at the model's size, and their max_value, to newly allocated latents.
Encode = Callable[[Images, float], Latents]


class NativeLayers(NamedTuple):
    """A VAE's encoder as the native kernel runs it. A ReLU follows each of `hidden`."""

    hidden: Sequence[nn.Module]  # 4x4 convolutions of stride 2 and one padding, then linear layers
    mu: Sequence[torch.Tensor]  # the weight and bias of a linear layer
    logvar: Sequence[torch.Tensor]


class Encodable(nn.Module):
    """The part of `Model` that inference needs. `forward` takes scaled NCHW and returns latents."""

    input: InputSpec
    outputs = Outputs()
    decoder_names: ClassVar[tuple[str, ...]] = ()  # the layers that `forward` never runs
    # Few enough for a CPU's cache to hold a batch's activations, and enough to fill a GPU.
    cpu_batch_pixels = 4 * 256 * 256
    gpu_batch_pixels = 64 * 256 * 256
    least_tolerance = 0.0  # for checks of a network that magnifies float32's own rounding

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Run `forward`, and return what `outputs` keeps of its latents."""
        return self.outputs.apply(super().__call__(*arguments, **keywords))

    @classmethod
    def sized_for(cls, state: State) -> Self:
        """Build a model with the sizes that `state` has. Only its keys and shapes may be read."""
        return cls()

    def native_layers(self) -> NativeLayers:
        """Describe `forward` to the native encoder. It is called on unmodified models only."""
        raise NotImplementedError

    def skip_unused_work(self) -> None:
        """Change a private copy, so that it leaves out work that its latents do not depend on."""

    def opaque_layers(self) -> list[nn.Module]:
        """Return the layers that cannot be traced, and that return one tensor."""
        return []

    def decoder_layers(self) -> list[nn.Module]:
        """Return the layers of `decoder_names`."""
        return [layer for name, layer in self.named_modules() if name in self.decoder_names]

    @property
    def device(self) -> torch.device:
        """The device of its weights."""
        return next((x.device for x in chain(self.parameters(), self.buffers())), CPU)

    @property
    def dtype(self) -> torch.dtype:
        """The floating type of its weights."""
        tensors = chain(self.parameters(), self.buffers())
        return next((x.dtype for x in tensors if x.is_floating_point()), torch.float32)

    def batch_size_on(self, device: torch.device) -> int:
        """Return the default number of frames in a batch."""
        pixels = self.cpu_batch_pixels if device.type == "cpu" else self.gpu_batch_pixels
        return min(max(pixels // (self.input.height * self.input.width), 1), 1024)

    def run_on_blanks(self, spec: InputSpec) -> Latents:
        """Run `forward` on two blank images of that size."""
        blank = torch.zeros((2, *spec.shape), dtype=self.dtype, device=self.device)
        # Under the program's own TF32 switches: `cudnn.flags` in a forward raises under ours,
        # until it has once set them itself.
        with serial_if_forked(), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            latents: Latents = self(blank.permute(0, 3, 1, 2).contiguous())
        return latents


def encode_with(
    network: Function,
    spec: InputSpec,
    device: torch.device,
    dtype: torch.dtype,
    frames: Images,
    max_value: float,
) -> Latents:
    """Scale frames that have the model's size, and run `network` on them."""
    if torch.is_tensor(frames) or device != CPU:
        frames = as_tensor(frames).to(device)
    with precision_context(device):
        x = preprocess(frames, spec.mean, spec.std, max_value, memory_format=torch.channels_last)
        return {name: values.contiguous() for name, values in network(x.to(dtype)).items()}


def agree_on_noise(
    network: Function,
    reference: Function,
    spec: InputSpec,
    device: torch.device,
    tolerance: float = 5e-5,
) -> bool:
    """Tell whether a float32 network gives the reference's latents, within a relative L2 error."""
    frames = np.random.default_rng(0).integers(0, 256, (2, *spec.shape), np.uint8)
    found = encode_with(network, spec, device, torch.float32, frames, 255)
    wanted = encode_with(reference, spec, device, torch.float32, frames, 255)
    return list(found) == list(wanted) and all(
        found[name].shape == values.shape
        and _norm(found[name].float() - values.float()) <= tolerance * _norm(values.float())
        and found[name].isfinite().equal(values.isfinite())
        for name, values in wanted.items()
    )


def _norm(values: torch.Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).norm())
