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


# The filters that run natively: each one's reach, and its weight at a distance within that.
_KERNELS: dict[str, tuple[int, Callable[[Array], Array]]] = {
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (2, _bicubic),
    "lanczos": (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}


def resize_as_pillow(images: Array, height: int, width: int, filter: str) -> Array:
    """The same bits as Pillow gives for each image, and for bytes several times as fast."""
    count, rows, columns, channels = images.shape
    if images.dtype != np.uint8 or filter not in _KERNELS:
        # As planes: Pillow would take a fourth channel for alpha.
        planes = np.moveaxis(images, 3, 1).reshape(-1, rows, columns)
        resample = Image.Resampling[filter.upper()]
        pictures = (Image.fromarray(plane).resize((width, height), resample) for plane in planes)
        resized: Array = np.stack([np.asarray(picture) for picture in pictures])
        return np.moveaxis(resized.reshape(count, channels, height, width), 1, 3)
    passes = [(2, width), (1, height)]
    if _MAY_START_ALONG_Y and rows - height > max(0, 2 * (columns - width)):
        passes.reverse()
    for axis, length in passes:
        if images.shape[axis] != length:
            images = _resample(np.ascontiguousarray(images), axis, length, filter)
    return images


def resize_image(image: Image.Image, height: int, width: int, filter: str) -> Array:
    """One image of mode L or RGB, as a batch."""
    if filter not in _KERNELS or image.width * image.height > _PIXELS_WORTH_COPYING:
        image = image.resize((width, height), Image.Resampling[filter.upper()])
    pixels = np.frombuffer(image.tobytes(), np.uint8).reshape(1, image.height, image.width, -1)
    unchanged = image.size == (width, height)
    return pixels if unchanged else resize_as_pillow(pixels, height, width, filter)


def _resample(images: Array, axis: int, length: int, filter: str) -> Array:
    outer, before, inner = images.shape[:axis], images.shape[axis], images.shape[axis + 1 :]
    out = np.empty((*outer, length, *inner), np.uint8)
    _cpu.resample(
        _cpu.address_of(images), math.prod(outer), before, math.prod(inner),
        *_windows(before, length, filter), _cpu.address_of(out),
    )  # fmt: skip
    return out


@lru_cache(2048)
def _windows(before: int, after: int, filter: str) -> tuple[bytes, bytes]:
    """Each output's first input and its weights, as `Windows` in csrc/cpu/resize.h has them."""
    reach, weight_at = _KERNELS[filter]
    stretch = max(before / after, 1.0)
    centres = (np.arange(after)[:, None] + 0.5) * (before / after)
    starts = np.maximum((centres - reach * stretch + 0.5).astype(np.int64), 0)
    stops = np.minimum((centres + reach * stretch + 0.5).astype(np.int64), before)
    taps = int((stops - starts).max())
    firsts = np.minimum(starts, before - taps)
    inputs = firsts + np.arange(taps)
    distances = np.abs((inputs - centres + 0.5) * (1 / stretch))
    weights = weight_at(distances) * ((starts <= inputs) & (inputs < stops) & (distances < reach))
    weights /= weights.cumsum(1)[:, -1:]  # summed in order, unlike by sum()
    fixed = weights * (1 << 22) + np.copysign(0.5, weights)
    return firsts.astype(np.int32).tobytes(), fixed.astype(np.int32).tobytes()


def resize_as_tf1(images: Array, height: int, width: int) -> Array:
    """TensorFlow 1's bilinear: no half-pixel offset, no antialiasing, and a float32 result."""

    def neighbours(before: int, after: int) -> tuple[Array, Array, Array]:
        positions = np.arange(after, dtype=np.float32) * (np.float32(before) / np.float32(after))
        lower = positions.astype(np.intp)
        return lower, np.minimum(lower + 1, before - 1), positions - np.floor(positions)

    top, bottom, down = neighbours(images.shape[1], height)
    left, right, across = neighbours(images.shape[2], width)

    def blended(rows: Array) -> Array:
        first, second = (rows.take(side, 2).astype(np.float32) for side in (left, right))
        return np.asarray(first + (second - first) * across[:, None])

    above, below = blended(images[:, top]), blended(images[:, bottom])
    return np.asarray(above + (below - above) * down[:, None, None])


def to_grey(images: Array) -> Array:
    """ITU-R 601 luma, as Pillow's mode L."""
    if images.dtype != np.uint8:
        return np.asarray(images @ np.array([[0.299], [0.587], [0.114]], np.float32))
    stacked = Image.fromarray(np.ascontiguousarray(images).reshape(-1, *images.shape[2:]))
    return np.asarray(stacked.convert("L")).reshape(*images.shape[:3], 1)
