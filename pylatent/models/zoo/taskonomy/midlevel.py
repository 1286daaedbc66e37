"""What Taskonomy's encoder and its student share: input, the final GroupNorm, and decoding."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ....common.tensors import Images
from ...base import Decoding, Model
from ...inference.copies import shallow_copy
from ...inference.prepare import Function, Latents
from ...inputs import InputSpec
from .decoder import CHANNELS, Features, TaskonomyDecoder
from .weights import AbsentWeights

INPUT = InputSpec(256, 256, 3, mean=0.5, std=0.5, fit="crop")
_STRIDE = 16


class DecoderSource:
    """Loads a decoder when it is first wanted. It is no part of the encoder's state."""

    def __init__(self, load: Callable[[], TaskonomyDecoder]) -> None:
        self._load = load
        self._decoder: TaskonomyDecoder | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return DecoderSource, (self._load,)

    def get(self) -> TaskonomyDecoder:
        self._decoder = self._decoder or self._load()
        return self._decoder


class MidLevelEncoder(Model):
    """Gives `features`: 8 channels, at a sixteenth of the input's height and width."""

    groupnorm: nn.GroupNorm
    task: str | None = None
    decoder_source: DecoderSource | None = None

    def __init__(self, group_norm: bool) -> None:
        super().__init__()
        self.input = INPUT
        self.group_norm = group_norm

    def unnormalized(self, x: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        # torch's channels_last GroupNorm loses digits where the mean is large beside the spread.
        x = self.unnormalized(x).contiguous()
        return {"features": self.groupnorm(x) if self.group_norm else x}

    def batch_size_on(self, device: torch.device) -> int:
        return self._frames_in(4 << 16 if device.type == "cpu" else 128 << 16)

    def size_problem(self) -> str | None:
        small = min(self.input.height, self.input.width) < 2 * _STRIDE
        return f"each side must be at least {2 * _STRIDE}" if small else None

    def latent_bounds(self, field: str) -> tuple[float, float]:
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

    def recipe(self) -> dict[str, Any]:
        return super().recipe() | {"group_norm": self.group_norm}

    def decode(self, features: Features) -> torch.Tensor:
        """The task's output, from features that were encoded without the GroupNorm."""
        return self.load_decoder().decode(features)

    def load_decoder(self) -> TaskonomyDecoder:
        if self.decoder_source is None:
            raise AbsentWeights(
                f"{self.file or self.architecture}: has no decoder. "
                "Name one: load_model(..., decoder='taskonomy:TASK'), or decoder=FILE."
            )
        return self.decoder_source.get().to(self.device)

    def graph_functions(self) -> tuple[Function, Decoding | None]:
        """With a decoder, the encoder also gives what that takes, under a name of its own."""
        try:
            decoder = self.load_decoder()
        except AbsentWeights:
            return self.__call__, None

        def encode(x: torch.Tensor) -> Latents:
            x = self.unnormalized(x)
            return {
                "features": self.groupnorm(x) if self.group_norm else x.clone(),
                "unnormalized": x,
            }

        return encode, Decoding("unnormalized", lambda z: {"output": decoder(z)}, decoder)

    def reconstruct(self, images: Images, *, max_value: float = 255.0) -> torch.Tensor:
        """The task's output. The decoder gets un-normalised features, whatever `group_norm` is."""
        encoder = shallow_copy(self)
        encoder.group_norm = False
        return self.decode(encoder._encode(images, max_value, None, snapshot=False)["features"])
