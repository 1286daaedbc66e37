"""Resizing a batch of (N, H, W, C) images, uint8 or float32."""

from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image

Array = npt.NDArray[Any]


def resize_as_pillow(images: Array, height: int, width: int, filter: str) -> Array:
    """The same bits as Pillow gives for each image alone.

    Pillow resizes along x and then along y. So a batch takes two calls, whatever its length: one
    on the images stacked above each other, and one on the results side by side.
    """
    resample = Image.Resampling[filter.upper()]

    def resized(image: Array, height: int, width: int) -> Array:
        picture = Image.fromarray(np.ascontiguousarray(image))
        return np.asarray(picture.resize((width, height), resample))

    count, rows, columns, channels = images.shape
    is_rgb = channels == 3 and images.dtype == np.uint8
    if rows - height > max(0, columns - width):  # here some releases of Pillow start along y
        if is_rgb:
            return np.stack([resized(image, height, width) for image in images])
        each = np.moveaxis(images, 3, 1).reshape(-1, rows, columns)
        each = np.stack([resized(plane, height, width) for plane in each])
        return np.moveaxis(each.reshape(count, channels, height, width), 1, 3)
    if columns != width:
        if is_rgb:
            stacked = resized(images.reshape(-1, columns, 3), count * rows, width)
            images = stacked.reshape(count, rows, width, 3)
        else:  # as planes: Pillow would take a fourth channel for alpha
            planes = np.moveaxis(images, 3, 0).reshape(-1, columns)
            stacked = resized(planes, len(planes), width)
            images = np.moveaxis(stacked.reshape(channels, count, rows, width), 0, 3)
    if rows != height:
        beside = images.swapaxes(0, 1).reshape(rows, -1)
        beside = resized(beside, height, beside.shape[1])
        images = beside.reshape(height, count, width, channels).swapaxes(0, 1)
    return images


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
