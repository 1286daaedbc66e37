"""What a model takes."""

from dataclasses import dataclass
from functools import cached_property

from ..fitting import Fitting


@dataclass(frozen=True)
class InputSpec:
    """The last four members are those of `Fitting`: the model's rule for other images."""

    height: int
    width: int
    channels: int
    mean: float | tuple[float, ...] = 0.0
    std: float | tuple[float, ...] = 1.0
    resize: str = "bilinear"
    fit: str = "squash"
    crop_fraction: float = 1.0
    channel_order: str = "rgb"

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    @cached_property
    def fitting(self) -> Fitting:
        return Fitting(*self.shape, self.fit, self.resize, self.crop_fraction, self.channel_order)
