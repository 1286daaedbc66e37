"""The input that a model takes."""

import operator
from dataclasses import asdict, dataclass, replace
from functools import cached_property

import torch

from ..common.tensors import Images
from ..images.fit import Fitting
from ..kernels.checks import per_channel_mean
from ..kernels.constants import channel_constants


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

    def with_fitting(self, fitting: Fitting) -> "InputSpec":
        """Return it with that rule. The background is left out, since it belongs to the source."""
        rule = asdict(fitting)
        del rule["background"]
        return replace(self, **rule)

    @cached_property
    def _untouched_shape(self) -> tuple[int, int, int] | None:
        return None if self.fitting.changes(self.shape) else self.shape

    def fit_images(self, images: Images, max_value: float) -> Images:
        """Fit (N, H, W, C) images. Those that the rule would not change stay on their device."""
        if images.shape[1:] == self._untouched_shape:
            return images
        return self.fitting.apply(
            images.numpy(force=True) if torch.is_tensor(images) else images, max_value
        )
