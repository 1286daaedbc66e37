"""What a model takes."""

import operator
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property

import numpy as np
import torch

from ..errors import PylatentError
from ..fitting import MAX_SIDE, Fitting
from ..kernels.constants import channel_constants
from ..kernels.job import Images
from ..kernels.layout import mean_for

Size = int | Sequence[int] | str  # as text, "256" or "192x256"


def height_and_width(size: Size) -> tuple[int, int]:
    if isinstance(size, str):
        texts = size.lower().split("x")
        sides = [int(text) if text.strip().isdecimal() else 0 for text in texts]
    else:
        sides = [operator.index(side) for side in np.ravel(size)]
    if len(sides) not in (1, 2) or not all(1 <= side <= MAX_SIDE for side in sides):
        raise PylatentError(
            f"--size {size}: must be SIDE or HEIGHTxWIDTH, each from 1 to {MAX_SIDE:,}."
        )
    return sides[0], sides[-1]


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

    def __post_init__(self) -> None:
        # Plain numbers, so that equal rules compare equal and can be written as JSON.
        for name in "height", "width", "channels":
            object.__setattr__(self, name, operator.index(getattr(self, name)))
        for name in "mean", "std":
            values = torch.as_tensor(getattr(self, name), dtype=torch.float64, device="cpu")
            numbers = tuple(values.flatten().tolist()) if values.ndim else values.item()
            object.__setattr__(self, name, numbers)
        object.__setattr__(self, "mean", mean_for(self.shape, self.mean))
        channel_constants(self.mean, self.std, 255.0, 0, self.shape)
        self.fitting.check(self.shape)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    @cached_property
    def fitting(self) -> Fitting:
        return Fitting(*self.shape, self.fit, self.resize, self.crop_fraction, self.channel_order)

    def with_fitting(self, fitting: Fitting) -> "InputSpec":
        """Return it with that rule. The background is left out, since it belongs to the source."""
        rule = asdict(fitting)
        del rule["background"]
        return replace(self, **rule)

    @cached_property
    def _untouched_shape(self) -> tuple[int, int, int] | None:
        return None if self.fitting.changes(self.shape) else self.shape

    def fit_images(self, images: Images, max_value: float) -> Images:
        """(N, H, W, C) by the rule. Those that it would not change stay on their device."""
        if images.shape[1:] == self._untouched_shape:
            return images
        return self.fitting.apply(
            images.numpy(force=True) if torch.is_tensor(images) else images, max_value
        )
