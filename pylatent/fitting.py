"""How images of another size or channel count reach the one that is wanted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image

# (N, H, W, C): uint8, or float32 in [0, 1].
Frames = npt.NDArray[Any]

FITS = ("squash", "crop")
CHANNEL_ORDERS = ("rgb", "bgr")


@dataclass(frozen=True)
class Fitting:
    """A size or channel count of None is left as it is."""

    height: int | None = None
    width: int | None = None
    channels: int | None = None
    fit: str = "squash"
    resize: str = "bilinear"  # a Pillow filter
    crop_fraction: float = 1.0
    channel_order: str = "rgb"  # "bgr" reverses the channels

    def check(self, shape: Sequence[int]) -> None:
        """Raise ValueError unless images of this (..., H, W, C) shape can be fitted."""
        if self.channels not in (None, shape[-1]) or 0 in shape[-3:]:
            raise ValueError(
                f"the images have shape {tuple(shape)}, but the model takes "
                f"(N, H, W, C) with C = {self.channels}"
            )

    def shape_of(self, shape: Sequence[int]) -> tuple[int, int, int]:
        """The (H, W, C) that images of this (..., H, W, C) shape come to."""
        return self.height or shape[-3], self.width or shape[-2], self.channels or shape[-1]

    def apply(self, images: Frames) -> Frames:
        """May return a view of `images`."""
        if self.channel_order == "bgr":
            images = images[..., ::-1]
        height, width, channels = shape = self.shape_of(images.shape)
        if images.shape[1:] == shape:
            return images
        fitted = np.empty((len(images), *shape), images.dtype)
        resample = Image.Resampling[self.resize.upper()]
        # Other channel counts go a plane at a time: Pillow would take a fourth for alpha.
        groups = [slice(None)] if channels == 3 else range(channels)
        for image, target in zip(images, fitted, strict=True):
            for group in groups:
                resized = Image.fromarray(image[..., group]).resize((width, height), resample)
                target[..., group] = np.asarray(resized)
        return fitted
