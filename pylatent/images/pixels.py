"""Interpreting an array as images: its axis order, and the values of black and white."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..common.rows import Array
from ..errors import Ambiguous

Range = tuple[float, float]
BYTES: Range = (0.0, 255.0)
UNIT: Range = (0.0, 1.0)

_CHANNELS = (1, 2, 3, 4)
_TOLERANCE = 1e-5  # how far rounding may carry a float outside the range, as a fraction of it


def find_layout(shape: Sequence[int]) -> str:
    """Return the axis order of a shape, such as "NHWC". Raise Ambiguous if it is not clear."""
    if len(shape) == 4 and (shape[3] in _CHANNELS) != (shape[1] in _CHANNELS):
        return "NHWC" if shape[3] in _CHANNELS else "NCHW"
    if len(shape) == 3 and shape[2] not in _CHANNELS and shape[0] != 3:
        return "NHW"
    likely = {2: "HW", 3: "NHW, HWC or CHW", 4: "NHWC, NCHW or HWCN"}.get(len(shape))
    flat = " If each row is an image, save it as (N, H, W)." * (len(shape) == 2)
    if likely is None:
        raise Ambiguous(f"the shape {tuple(shape)} is not that of images. Save (N, H, W, C).")
    raise Ambiguous(
        f"the shape {tuple(shape)} does not show which axis is which. "
        f"Say so with `layout`: {likely}.{flat}"
    )


def as_nhwc(array: Array, layout: str) -> Array:
    """Return a view of `array`, whose axis order is `layout`, as (N, H, W, C)."""
    axes = layout + "".join(axis for axis in "NC" if axis not in layout)
    return array[(..., *[None] * (4 - len(layout)))].transpose([axes.index(a) for a in "NHWC"])


class Pixels(NamedTuple):
    """A conversion of stored values: bytes stay uint8, and all else becomes float32 in [0, 1]."""

    black: float
    white: float
    dtype: np.dtype[Any]
    is_assumed: bool  # the range was guessed from the dtype

    @classmethod
    def of(cls, stored: np.dtype[Any], given: Range | None) -> "Pixels":
        """Return the conversion for a stored dtype, and the `pixel_range` if one was given."""
        if stored.kind not in "buif":
            raise Ambiguous(f"its values are {stored}, which are not pixels. Save uint8 or floats.")
        if given is None and stored.kind in "ui" and stored != np.uint8:
            raise Ambiguous(
                f"its values are {stored.name}, which does not show what white is. "
                "Say so, as in `pixel_range='0,255'` or `pixel_range='0,65535'`."
            )
        black, white = given or (BYTES if stored == np.uint8 else UNIT)
        is_bytes = stored.kind != "f" and black == 0 and white <= 255
        dtype = np.dtype(np.uint8 if is_bytes else np.float32)
        return cls(black, white, dtype, given is None and stored.kind != "b")

    @property
    def max_value(self) -> float:
        """The value of white after conversion."""
        return self.white if self.dtype == np.uint8 else 1.0

    def convert(self, values: Array) -> Array:
        """Convert stored values. Raise Ambiguous if any is outside the range."""
        if values.size and (values.dtype != np.uint8 or (self.black, self.white) != BYTES):
            self._check(float(values.min()), float(values.max()))
        if self.dtype == np.uint8 or (self.black, self.white) == UNIT:
            return values.astype(self.dtype, copy=False)
        wide = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
        return np.asarray((wide - self.black) / (self.white - self.black), np.float32)

    def _check(self, low: float, high: float) -> None:
        if not np.isfinite([low, high]).all():
            raise Ambiguous("some of its pixels are NaN or infinite. Replace those.")
        margin = _TOLERANCE * (self.white - self.black) * (self.dtype != np.uint8)
        if low < self.black - margin or high > self.white + margin:
            raise Ambiguous(
                f"it has pixels from {low:g} to {high:g}, outside {self.black:g} to "
                f"{self.white:g}. Give black and white with `pixel_range`, as in 0,255 or -1,1."
            )


def mask_error() -> Ambiguous:
    """Return the error for uint8 images whose values are all 0 or 1."""
    return Ambiguous(
        "its pixels are all 0 or 1. Say `pixel_range='0,1'` if 1 is white, "
        "or `pixel_range='0,255'` if it is nearly black."
    )
