"""From an autoencoder's stored latents to those that a diffusion model takes, and back."""

from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from ..common.rows import Array
from ..errors import PylatentError
from ..io.locations import Location
from .manifest import Manifest

if TYPE_CHECKING:
    import torch

Floats = TypeVar("Floats", Array, "torch.Tensor")


class Scaling(NamedTuple):
    """The formula ((z - mean) / std - shift) * factor, for latents of shape (..., C, H, W)."""

    shift: float
    factor: float
    mean: list[float] | None  # for each channel
    std: list[float] | None

    def apply(self, z: Floats) -> Floats:
        """Return the latents as a diffusion model takes them."""
        if self.mean and self.std:
            z = (z - _per_channel(self.mean, z)) / _per_channel(self.std, z)
        return (z - self.shift) * self.factor

    def undo(self, z: Floats) -> Floats:
        """Return the latents as the decoder takes them."""
        z = z / self.factor + self.shift
        if self.mean and self.std:
            z = z * _per_channel(self.std, z) + _per_channel(self.mean, z)
        return z


def scaling_of(folder: Location, manifest: Manifest) -> Scaling:
    """Return the scaling that a store records. Raise if it is unknown."""
    model = manifest["recipe"].get("model", {})
    if model.get("latent_scale") is None:
        raise PylatentError(
            f"{folder}: its model states no scale for its latents. Leave out scaled=True, and "
            "multiply z by the factor that your diffusion model expects."
        )
    statistics = model.get("latents_mean"), model.get("latents_std")
    return Scaling(model.get("latent_shift") or 0.0, model["latent_scale"], *statistics)


def _per_channel(values: list[float], z: Any) -> Any:
    if z.ndim < 3 or z.shape[-3] != len(values):  # or else it might broadcast
        raise ValueError(f"z must have shape (..., {len(values)}, H, W), got {tuple(z.shape)}")
    vector = np.array(values, z.dtype) if isinstance(z, np.ndarray) else z.new_tensor(values)
    return vector.reshape(-1, 1, 1)
