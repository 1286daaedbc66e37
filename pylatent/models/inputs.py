"""What a model takes, and how images of another size are fitted to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import numpy.typing as npt
from PIL import Image


@dataclass(frozen=True)
class InputSpec:
    height: int
    width: int
    channels: int
    mean: float = 0.0
    std: float = 1.0
    # The Pillow filter that resizes the whole image, with no crop.
    resize: Literal["bilinear", "lanczos"] = "bilinear"

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    def check(self, shape: Sequence[int]) -> None:
        """Raise unless images of this (..., H, W, C) shape can be fitted."""
        if shape[-1] != self.channels or 0 in shape[-3:]:
            raise ValueError(
                f"the images have shape {tuple(shape)}, but the model takes "
                f"(N, H, W, C) with C = {self.channels}"
            )

    def fit(self, images: npt.NDArray[np.uint8]) -> npt.NDArray[np.uint8]:
        """(N, H, W, C) at the model's size."""
        if images.shape[1:] == self.shape:
            return images
        fitted = np.empty((len(images), *self.shape), np.uint8)
        size, resample = (self.width, self.height), Image.Resampling[self.resize.upper()]
        # Other channel counts go a plane at a time: Pillow would take a fourth for alpha.
        groups = [slice(None)] if self.channels == 3 else range(self.channels)
        for image, target in zip(images, fitted, strict=True):
            for group in groups:
                resized = Image.fromarray(image[..., group]).resize(size, resample)
                target[..., group] = np.asarray(resized)
        return fitted
