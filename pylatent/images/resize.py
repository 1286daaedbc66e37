"""Resizing a batch of (N, H, W, C) images to floats. Bytes are resized by csrc/image."""

import numpy as np
import PIL
from PIL import Image

from ..common.rows import Array

instruction_set = 0  # of the native resize, as a position in `_cpu.resize_sets()`
# As PassOrder in csrc/image/rule.h: the releases of Pillow differ in which axis they resize first.
_PILLOW = tuple(map(int, PIL.__version__.split(".")[:2]))
PASS_ORDER = (_PILLOW >= (12, 2)) + (_PILLOW >= (13, 0))


def resize_floats(images: Array, height: int, width: int, filter: str) -> Array:
    """Resize float32 images with Pillow, a channel at a time."""
    count, rows, columns, channels = images.shape
    planes = np.moveaxis(images, 3, 1).reshape(-1, rows, columns)
    resample = Image.Resampling[filter.upper()]
    outputs = (Image.fromarray(plane).resize((width, height), resample) for plane in planes)
    resized: Array = np.stack([np.asarray(output) for output in outputs])
    return np.moveaxis(resized.reshape(count, channels, height, width), 1, 3)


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
