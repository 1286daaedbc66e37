"""Resizing a batch of (N, H, W, C) images, uint8 or float32."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import PIL
from PIL import Image

from .. import _cpu
from ..common.rows import Array

# Pillow rounds to bytes between its two passes, so their order shows in the last bit.
_MAY_START_ALONG_Y = int(PIL.__version__.partition(".")[0]) >= 13
# A larger image takes longer to copy out of Pillow than to resize there.
_PIXELS_WORTH_COPYING = 1 << 20


def _bicubic(x: Array) -> Array:
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)


# The filters that run natively: each one's support, and its weight at a distance within that.
_KERNELS: dict[str, tuple[int, Callable[[Array], Array]]] = {
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (2, _bicubic),
    "lanczos": (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}


def resize_as_pillow(images: Array, height: int, width: int, filter: str) -> Array:
    """Resize to the same bits as Pillow gives for each image; for uint8 several times as fast."""
    count, rows, columns, channels = images.shape
    if images.dtype != np.uint8 or filter not in _KERNELS:
        # As planes: Pillow would take a fourth channel for alpha.
        planes = np.moveaxis(images, 3, 1).reshape(-1, rows, columns)
        resample = Image.Resampling[filter.upper()]
        outputs = (Image.fromarray(plane).resize((width, height), resample) for plane in planes)
        resized: Array = np.stack([np.asarray(output) for output in outputs])
        return np.moveaxis(resized.reshape(count, channels, height, width), 1, 3)
    passes = [(2, width), (1, height)]
    if _MAY_START_ALONG_Y and rows - height > max(0, 2 * (columns - width)):
        passes.reverse()
    for axis, length in passes:
        if images.shape[axis] != length:
            images = _resample(np.ascontiguousarray(images), axis, length, filter)
    return images


def resize_image(image: Image.Image, height: int, width: int, filter: str) -> Array:
    """Resize a Pillow image of mode L or RGB, and return it as (1, H, W, C)."""
    if filter not in _KERNELS or image.width * image.height > _PIXELS_WORTH_COPYING:
        image = image.resize((width, height), Image.Resampling[filter.upper()])
    pixels = np.frombuffer(image.tobytes(), np.uint8).reshape(1, image.height, image.width, -1)
    unchanged = image.size == (width, height)
    return pixels if unchanged else resize_as_pillow(pixels, height, width, filter)


def _resample(images: Array, axis: int, length: int, filter: str) -> Array:
    outer, old, inner = images.shape[:axis], images.shape[axis], images.shape[axis + 1 :]
    out = np.empty((*outer, length, *inner), np.uint8)
    _cpu.resample(
        _cpu.address_of(images), math.prod(outer), old, math.prod(inner),
        *_windows(old, length, filter), _cpu.address_of(out),
    )  # fmt: skip
    return out


@lru_cache(2048)
def _windows(old: int, new: int, filter: str) -> tuple[bytes, bytes]:
    """Return each output's first input and its weights, as the native `Windows` has them."""
    support, weight_at = _KERNELS[filter]
    scale = max(old / new, 1.0)
    centres = (np.arange(new)[:, None] + 0.5) * (old / new)
    starts = np.maximum((centres - support * scale + 0.5).astype(np.int64), 0)
    stops = np.minimum((centres + support * scale + 0.5).astype(np.int64), old)
    taps = int((stops - starts).max())
    firsts = np.minimum(starts, old - taps)
    inputs = firsts + np.arange(taps)
    distances = np.abs((inputs - centres + 0.5) * (1 / scale))
    weights = weight_at(distances) * ((starts <= inputs) & (inputs < stops) & (distances < support))
    weights /= weights.cumsum(1)[:, -1:]  # summed in order, unlike by sum()
    fixed = weights * (1 << 22) + np.copysign(0.5, weights)
    return firsts.astype(np.int32).tobytes(), fixed.astype(np.int32).tobytes()


def resize_as_tf1(images: Array, height: int, width: int) -> Array:
    """Resize to float32 as TensorFlow 1's bilinear: no half-pixel offset and no antialiasing."""

    def neighbours(old: int, new: int) -> tuple[Array, Array, Array]:
        positions = np.arange(new, dtype=np.float32) * (np.float32(old) / np.float32(new))
        lower = positions.astype(np.intp)
        return lower, np.minimum(lower + 1, old - 1), positions - np.floor(positions)

    top, bottom, down = neighbours(images.shape[1], height)
    left, right, across = neighbours(images.shape[2], width)

    def blended(rows: Array) -> Array:
        first, second = (rows.take(side, 2).astype(np.float32) for side in (left, right))
        return np.asarray(first + (second - first) * across[:, None])

    above, below = blended(images[:, top]), blended(images[:, bottom])
    return np.asarray(above + (below - above) * down[:, None, None])


def to_grey(images: Array) -> Array:
    """Convert RGB to ITU-R 601 luma, as Pillow's mode L does."""
    if images.dtype != np.uint8:
        return np.asarray(images @ np.array([[0.299], [0.587], [0.114]], np.float32))
    stacked = Image.fromarray(np.ascontiguousarray(images).reshape(-1, *images.shape[2:]))
    return np.asarray(stacked.convert("L")).reshape(*images.shape[:3], 1)
