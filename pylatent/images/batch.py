"""Decoding and fitting a batch of images in one call."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ..common.rows import Int64s
from ..common.threads import parallel_map
from ..errors import PylatentError
from .codecs.bitmap import BadImage
from .decode import decode
from .files import read_file
from .fit import Fitting, Frames
from .pixels import Range


class Encoded(NamedTuple):
    """Some image files: each one's bytes, its path, or the error that reading it gave."""

    data: Sequence[bytes | str | Exception]
    pixel_range: Range | None = None
    upright: bool = True  # whether to follow EXIF's orientation


class Decoded(NamedTuple):
    """Fitted frames, and what was found on the way, by position in the batch."""

    frames: Frames  # without the images that failed
    errors: dict[int, Exception]
    animated: list[int]  # the images that have further frames or pages, which are not read
    versions: Int64s  # (N, 4): the `Version` of each image that was given by its path


def decode_batch(images: Encoded, fitting: Fitting) -> Decoded:
    """Decode and fit images on all cores. One that is damaged fails alone."""
    animated: list[int] = []
    versions = np.zeros((len(images.data), 4), np.int64)

    def decode_at(position: int) -> Frames | Exception:
        if isinstance(data := images.data[position], Exception):
            return data
        try:
            if isinstance(data, str):
                data, versions[position] = read_file(data)
            note = partial(animated.append, position)
            return decode(data, fitting, images.pixel_range, images.upright, note)
        except PylatentError as error:
            return error
        except BadImage as error:
            return BadImage(str(error))  # without its traceback, which holds the pixels

    frames: list[Frames] = []
    errors: dict[int, Exception] = {}
    for position, result in enumerate(parallel_map(decode_at, range(len(images.data)))):
        if isinstance(result, Exception):
            errors[position] = result
        elif frames and result.shape != frames[0].shape:
            errors[position] = BadImage(other_shape(result.shape, frames[0].shape))
        else:
            frames.append(result)
    shape = frames[0].shape if frames else fitting.shape_of((1, 1, 3))
    batch = np.array(frames, fitting.dtype_of(np.uint8, False, 255)).reshape(-1, *shape)
    return Decoded(batch, errors, sorted(animated), versions)


def other_shape(shape: Sequence[int], others: Sequence[int]) -> str:
    """Return the message for an image that does not fit into one array with the others."""
    return f"is {shape}, but other images are {others}. Give a `size`, or read them separately."


def interleaved(frames: Frames) -> Frames:
    """Return planar frames with each pixel's channels together, faster than a strided copy."""
    is_planar = frames.shape[3] > 1 and frames.strides[3] > frames.strides[2] > 0
    return np.stack(list(np.moveaxis(frames, 3, 0)), 3) if is_planar else frames
