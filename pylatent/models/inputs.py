"""The input that a model takes."""

import operator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import torch

from ..common.tensors import Images
from ..images.buckets import BUCKET_OPTIONS
from ..images.fit import Fitting
from ..kernels.checks import per_channel_mean
from ..kernels.constants import channel_constants

_SMALL_SIDE = 128  # which the usual networks can still halve often enough


@dataclass(frozen=True)
class InputSpec:
    """A model's input size and scaling, and its rule for other images, as in `Fitting`."""

    height: int
    width: int
    channels: int
    mean: float | tuple[float, ...] = 0.0
    std: float | tuple[float, ...] = 1.0
    resize: str = "bilinear"
    fit: str = "squash"
    crop_fraction: float = 1.0
    channel_order: str = "rgb"
    bucket_step: int | None = None
    min_side: int | None = None
    max_side: int | None = None
    upscale: bool | None = None

    def __post_init__(self) -> None:
        # Python numbers, so that equal rules compare equal and can be written as JSON.
        for name in "height", "width", "channels":
            object.__setattr__(self, name, operator.index(getattr(self, name)))
        for name in "mean", "std":
            values = torch.as_tensor(getattr(self, name), dtype=torch.float64, device="cpu")
            numbers = tuple(values.flatten().tolist()) if values.ndim else values.item()
            object.__setattr__(self, name, numbers)
        object.__setattr__(self, "mean", per_channel_mean(self.shape, self.mean))
        channel_constants(self.mean, self.std, 255.0, 0, self.shape)
        self.fitting.check(self.shape)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Height, width and channels."""
        return self.height, self.width, self.channels

    @cached_property
    def fitting(self) -> Fitting:
        """The rule that brings other images to this size."""
        return Fitting(**{k: v for k, v in asdict(self).items() if k not in ("mean", "std")})

    def to_json(self) -> dict[str, Any]:
        """Return its fields, with the bucket options only where they apply."""
        fields = {k: v for k, v in asdict(self).items() if k not in BUCKET_OPTIONS}
        if not (buckets := self.fitting.buckets):
            return fields
        unused = () if buckets.upscale else ("min_side", "max_side")
        return fields | {k: v for k, v in buckets._asdict().items() if k not in unused}

    def small_bucket(self) -> "InputSpec | None":
        """With buckets, return an input to try a model on, whose sides both differ from these."""
        if not (buckets := self.fitting.buckets):
            return None
        step = buckets.bucket_step
        side = -(-min(_SMALL_SIDE, self.height, self.width) // step) * step
        # Its area differs too, since that decides the number of a transformer's tokens.
        area = self.height * self.width
        while side == self.height or side + step == self.width or side * (side + step) == area:
            side += step
        rule = self.fitting.at_full_size().overridden(size=(side, side + step))
        return self.with_fitting(rule)

    def with_fitting(self, fitting: Fitting) -> "InputSpec":
        """Return it with that rule. The background is left out, since it belongs to the source."""
        rule = asdict(fitting)
        del rule["background"]
        return replace(self, **rule)

    @cached_property
    def untouched_shape(self) -> tuple[int, int, int] | None:
        """The shape of images that the rule leaves as they are, if there is one."""
        return None if self.fitting.changes(self.shape) else self.shape

    def fit_images(self, images: Images, max_value: float) -> Images:
        """Fit (N, H, W, C) images. Those that the rule would not change stay on their device."""
        if images.shape[1:] == self.untouched_shape:
            return images
        return self.fitting.apply(
            images.numpy(force=True) if torch.is_tensor(images) else images, max_value
        )
