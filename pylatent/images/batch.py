"""Decoding and fitting a batch of images in one call."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..common.rows import Array, Int64s
from ..common.threads import cancellation_check, parallel_map, usable_threads
from ..errors import PylatentError
from ..io.ranges import Ranges
from . import resize
from .codecs import jpeg
from .codecs.bitmap import BadImage, Bitmap
from .crops import Crops
from .decode import DecodedImage, damaged, decode, fit_pixels, rescales
from .files import read_file
from .fit import Fitting, Frames
from .pixels import Range

try:
    from .. import _jpeg
except ImportError:  # there was no libjpeg-turbo when it was built, or there is none now
    libjpeg_version = None
else:
    libjpeg_version = _jpeg.LIBJPEG_VERSION

# As Status in csrc/image/jpeg/status.h, where 0 is an image that is done.
_FOR_PILLOW = 1
_DAMAGE = {2: jpeg.TRUNCATED, 3: "its pixel data is corrupt"}
# With no size given, a batch up to this large takes its first header's, and others the commonest.
_TRUSTED_PIXELS = 1 << 26


# An image file's bytes or its path, pixels that a user's code decoded, or the error of reading it.
Image = bytes | memoryview | str | Bitmap | Exception


def size_in_memory(image: Image) -> int:
    """Return about how many bytes an image takes."""
    if isinstance(image, (memoryview, bytes)):  # a union would be built anew for each image
        return len(image)
    if isinstance(image, Bitmap):
        colour = image.colour
        return colour.nbytes if isinstance(colour, np.ndarray) else 4 * colour.width * colour.height
    return 0


class Encoded(NamedTuple):
    """Some images, each of a size of its own."""

    data: Sequence[Image]
    pixel_range: Range | None = None
    upright: bool = True  # whether to follow EXIF's orientation
    versions: Int64s | None = None  # of the files that the bytes were fetched from

    @property
    def nbytes(self) -> int:
        """About how much memory they take."""
        if isinstance(self.data, Ranges):
            return int(self.data.extents[:, 1].sum())
        return sum(map(size_in_memory, self.data))

    def part(self, rows: slice) -> "Encoded":
        """Return some of the images."""
        versions = None if self.versions is None else self.versions[rows]
        return self._replace(data=self.data[rows], versions=versions)


class Decoded(NamedTuple):
    """Fitted frames, and what was found on the way, by position in the batch."""

    frames: Frames  # without the images that failed
    errors: dict[int, Exception]
    animated: list[int]  # the images that have further frames or pages, which are not read
    versions: Int64s  # (N, 4): the `Version` of each image that was given by its path, or fetched
    original_sizes: Int64s  # (N, 2): the upright height and width of each that did not fail


def decode_batch(images: Encoded, fitting: Fitting, crops: Crops | None = None) -> Decoded:
    """Read, decode and fit images on all cores. One that is damaged fails alone.

    One native call does the plain JPEGs. Pillow then does the rest, to the same bytes.
    """
    frames, statuses, versions, sizes = _decode_natively(images, fitting, crops)
    if images.versions is not None:
        versions = images.versions
    errors: dict[int, Exception] = {}
    animated: list[int] = []
    if not np.count_nonzero(statuses):
        return Decoded(frames, errors, animated, versions, sizes)

    check_cancelled = cancellation_check()

    def decode_at(position: int) -> Frames | Exception:
        check_cancelled()
        data, crop = images.data[position], crops and crops.take([position])
        if isinstance(data, Exception):
            return data
        if problem := _DAMAGE.get(statuses[position]):
            return damaged(problem)
        try:
            if isinstance(data, str):
                data, versions[position] = read_file(data)
            frame, sizes[position], has_more_frames = _decode_one(
                data if isinstance(data, Bitmap) else bytes(data), images, fitting, crop
            )
        except PylatentError as error:
            return error
        except BadImage as error:
            return BadImage(str(error))  # without its traceback, which holds the pixels
        animated.extend([position] * has_more_frames)
        return frame

    rest = np.flatnonzero(statuses).tolist()
    shape = frames.shape[1:] if len(rest) < len(statuses) else None
    good: dict[int, Frames] = {}
    for position, result in zip(rest, parallel_map(decode_at, rest), strict=True):
        if isinstance(result, Exception):
            errors[position] = result
        elif result.shape != (shape := shape or result.shape):
            errors[position] = BadImage(other_shape(result.shape, shape))
        else:
            good[position] = result
    if good and len(rest) == len(statuses):
        frames = np.stack(list(good.values()))
    else:
        for position, frame in good.items():
            frames[position] = frame
        frames = np.delete(frames, list(errors), 0) if errors else frames
    return Decoded(frames, errors, sorted(animated), versions, sizes)


def _decode_natively(
    images: Encoded, fitting: Fitting, crops: Crops | None
) -> tuple[Frames, Array, Int64s, Int64s]:
    """Return a batch with the plain JPEGs in it, and each image's status, version and size."""
    count, (height, width, channels) = len(images.data), fitting.shape_of((0, 0, 3))

    def call(count: int, crops: Crops | None, out: Frames) -> tuple[Array, Int64s, Int64s]:
        options = fitting.native, crops, out, resize.instruction_set, usable_threads()
        data = images.data[:count]
        items, extents = (data.data, data.extents) if isinstance(data, Ranges) else (data, None)
        return _jpeg.decode_images(items, extents, images.upright, *options, cancellation_check())

    def header_shapes(count: int) -> Int64s:
        nowhere = np.empty((count, 0, 0, channels), np.uint8)
        return call(count, crops and crops.take(np.arange(count)), nowhere)[1][:, :2]

    is_native = (
        libjpeg_version and count and fitting.fit != "tf1" and not rescales(images.pixel_range)
    )
    if is_native and not (height and width and fitting.has_one_shape):
        height, width = header_shapes(1)[0].tolist()
        if count * height * width > _TRUSTED_PIXELS:
            shapes, counts = np.unique(header_shapes(count), axis=0, return_counts=True)
            height, width = shapes[counts.argmax()].tolist()
    frames = np.empty((count, height, width, channels), fitting.dtype_of(np.uint8, False, 255))
    if not (is_native and height):
        versions, sizes = np.zeros((count, 4), np.int64), np.zeros((count, 2), np.int64)
        return frames, np.full(count, _FOR_PILLOW), versions, sizes
    statuses, shapes, versions = call(count, crops, frames)
    return frames, statuses, versions, shapes[:, 2:]


def _decode_one(
    data: bytes | Bitmap, images: Encoded, fitting: Fitting, crop: Crops | None
) -> DecodedImage:
    if fitting.fit != "tf1":
        return decode(data, fitting, images.pixel_range, images.upright, crop)
    # That fit gives floats, so only the decoding can be native.
    whole = decode_batch(
        images._replace(data=[data], versions=None), Fitting(background=fitting.background)
    )
    if whole.errors:
        raise whole.errors[0]
    pixels = whole.frames[0]
    return DecodedImage(fit_pixels(pixels, fitting, crop), pixels.shape[:2], bool(whole.animated))


def other_shape(shape: Sequence[int], others: Sequence[int]) -> str:
    """Return the message for an image that does not fit into one array with the others."""
    remedy = "Give a `size` without buckets, or read them separately."
    return f"is {shape}, but other images are {others}. {remedy}"


def interleaved(frames: Frames) -> Frames:
    """Return planar frames with each pixel's channels together, faster than a strided copy."""
    is_planar = frames.shape[3] > 1 and frames.strides[3] > frames.strides[2] > 0
    return np.stack(list(np.moveaxis(frames, 3, 0)), 3) if is_planar else frames
