"""The part of each image that is cut out before the resize rule: given, or drawn at random."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from .. import _cpu
from ..common.rows import Int64s

Area = tuple[float, float]  # the least and the most, as fractions of the image's


class Crops(NamedTuple):
    """A crop for each image of a batch, in the form that the native code takes."""

    corners: Int64s | None  # (N, 4): top, left, bottom and right in the upright image
    ids: Int64s | None = None  # or else (N,), which decide the draws with the seed and the epoch
    seed: int = 0
    epoch: int = 0
    least_area: float = 0.0
    most_area: float = 0.0

    @classmethod
    def random(cls, ids: Int64s, seed: int, epoch: int, area: Area) -> "Crops":
        """Return crops from the distribution of torchvision's RandomResizedCrop."""
        return cls(None, ids, seed % 2**64, epoch % 2**64, *area)

    def take(self, positions: npt.ArrayLike) -> "Crops":
        """Return the crops of the images at these positions."""
        corners, ids = (x if x is None else x[np.asarray(positions)] for x in self[:2])
        return self._replace(corners=corners, ids=ids)

    def cut(self, images: npt.NDArray[np.generic], position: int) -> npt.NDArray[np.generic]:
        """Return one of (N, H, W, C) images, cropped, as (1, h, w, C). Raise if it is too small."""
        rows, columns = images.shape[1:3]
        top, left, height, width = _cpu.crop_box(self.take([position]), rows, columns)
        if top + height > rows or left + width > columns:
            corners = top, left, top + height, left + width
            raise ValueError(f"the crop {corners} does not lie in its {rows}x{columns} pixels")
        return images[position : position + 1, top : top + height, left : left + width]
