"""What Taskonomy's encoder and its student share: input, the final GroupNorm, and decoding."""

import math
from functools import partial
from pathlib import Path

import torch
from torch import nn

from ....common.tensors import Images
from ...base import Decoding, Floats, Function, InputSpec, Latents, Model
from ...inference.cache import encode_images
from ...inference.copies import shallow_copy
from .decoder import CHANNELS, LazyDecoder, TaskonomyDecoder, task_decoder
from .weights import AbsentWeights

INPUT = InputSpec(256, 256, 3, mean=0.5, std=0.5, fit="crop")
_STRIDE = 16


class MidLevelEncoder(Model):
    """An encoder to `features`: 8 channels, at a sixteenth of the input's height and width."""

    option_names = ("group_norm",)
    gpu_batch_pixels = 128 * 256 * 256
    groupnorm: nn.GroupNorm
    lazy_decoder: LazyDecoder | None = None

    def __init__(self, group_norm: bool) -> None:
        super().__init__()
        self.input = INPUT
        self.group_norm = group_norm

    def unnormalized(self, x: torch.Tensor) -> torch.Tensor:
        """Return the features before the final GroupNorm."""
        raise NotImplementedError

    def forward(self, x: torch.Tensor) -> Latents:
        """Return `features`, normalised if `group_norm` is on."""
        # torch's channels_last GroupNorm loses digits where the mean is large beside the spread.
        x = self.unnormalized(x).contiguous()
        return {"features": self.groupnorm(x) if self.group_norm else x}

    def size_problem(self, spec: InputSpec) -> str | None:
        """Refuse sides that would leave fewer than two cells."""
        small = min(spec.height, spec.width) < 2 * _STRIDE
        return f"each side must be at least {2 * _STRIDE}" if small else None

    def latent_bounds(self, field: str) -> tuple[float, float]:
        """Return the bounds that the last ReLU or the GroupNorm sets."""
        if not self.group_norm:
            return 0.0, math.inf
        # None of n standardised values lies more than sqrt(n - 1) from zero.
        cells = math.prod(math.ceil(side / _STRIDE) for side in self.input.shape[:2])
        reach = math.sqrt(cells * CHANNELS / self.groupnorm.num_groups)
        if self.groupnorm.affine:
            if not self.frozen:
                return -math.inf, math.inf
            reach = (reach * self.groupnorm.weight.abs() + self.groupnorm.bias.abs()).max().item()
        return -reach, reach

    def use_task_decoder(self, task: str, source: str | Path) -> None:
        """Decode with a task's decoder, which is loaded from a folder or URL when first used."""
        self.lazy_decoder = LazyDecoder(partial(task_decoder, task, source))

    def decode(self, features: Floats) -> torch.Tensor:
        """Return the task's output, from features that were encoded without the GroupNorm."""
        return self.load_decoder().decode(features)

    def load_decoder(self) -> TaskonomyDecoder:
        """Return the decoder, on this model's device."""
        if self.lazy_decoder is None:
            raise AbsentWeights(
                f"{self.file or self.architecture}: has no decoder. "
                "Name one: load_model(..., decoder='taskonomy:TASK'), or decoder=FILE."
            )
        return self.lazy_decoder().to(self.device)

    def export_functions(self) -> tuple[Function, Decoding | None]:
        """Return both functions. With a decoder, the encoder also gives `unnormalized` for it."""
        try:
            decoder = self.load_decoder()
        except AbsentWeights:
            return self.__call__, None

        def encode(x: torch.Tensor) -> Latents:
            x = self.unnormalized(x)
            features = self.groupnorm(x) if self.group_norm else x.clone()
            return {"features": features, "unnormalized": x}

        return encode, Decoding("unnormalized", lambda z: {"output": decoder(z)}, decoder)

    def reconstruct(self, images: Images, *, max_value: float = 255.0) -> torch.Tensor:
        """Return the task's output for the images, bypassing the GroupNorm."""
        encoder = shallow_copy(self)
        encoder.group_norm = False
        latents = encode_images(encoder, images, max_value, None, optimise=False)
        return self.decode(latents["features"])
