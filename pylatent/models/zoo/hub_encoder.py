"""What timm's and transformers' networks share: `features`, `patches`, and sizes in patches."""

import math
from collections.abc import Sequence

import torch

from ..base import InputSpec
from .hubs import HubModel


class HubEncoder(HubModel):
    """A library's network that gives an embedding, and its last layer's tokens if asked."""

    weights_name = "model.safetensors"
    prefers_shards = False
    optional_fields = ("patches",)
    cpu_batch_pixels, gpu_batch_pixels = 8 * 224 * 224, 256 * 224 * 224

    @property
    def wants_patches(self) -> bool:
        """Whether `forward` must return `patches`."""
        return "patches" in (self.outputs.fields or ())

    def field_names(self) -> list[str]:
        """Return them without running the network."""
        return ["features"]

    def use_patch_size(self, size: int | Sequence[int]) -> None:
        """Note that the network takes any size that is a whole number of patches."""
        self.size_step = size if isinstance(size, int) else math.lcm(*size)

    def size_problem(self, spec: InputSpec) -> str | None:
        """Refuse sides whose last pixels would belong to no patch."""
        if (step := self.size_step) == 1:
            return super().size_problem(spec)
        if not (side := next((x for x in spec.shape[:2] if x % step), None)):
            return None
        near = max(round(side / step), 1) * step
        return f"each side must be a multiple of the patch size {step}, such as {near}"


class _FirstToken(torch.nn.Module):
    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return tokens[:, :1]


def on_first_token(layer: torch.nn.Module) -> torch.nn.Module:
    """Return a layer that runs `layer` on the class token alone, for a sum to broadcast."""
    return torch.nn.Sequential(_FirstToken(), layer)
