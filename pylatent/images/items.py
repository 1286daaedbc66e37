"""Images as users hand them over: paths, bytes, Pillow images and arrays, of any sizes."""

import os
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
import numpy.typing as npt
import torch
from PIL import Image

from ..common.messages import notes_log
from ..common.tensors import Images
from ..common.threads import parallel_map
from ..errors import PylatentError, cause, failed, is_from_system
from .batch import Encoded, decode_batch, other_shape
from .codecs.bitmap import BadImage
from .crops import Crops
from .decode import fit_opened, fit_pixels
from .fit import Fitting, Frames, Size, parse_size

Item = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | Images
_FILE_TYPES = str, os.PathLike, bytes, bytearray, memoryview
SINGLE_TYPES = *_FILE_TYPES, Image.Image  # which are one image, and never a batch


def decode_images(
    items: Iterable[Item],
    size: Size,
    fit: str = "squash",
    resize: str | None = None,
    crop_fraction: float = 1.0,
    crops: npt.ArrayLike | None = None,
) -> Frames:
    """Decode image files, given as paths or bytes, to one uint8 array of shape (N, H, W, 3).

    The bytes are those that Pillow gives, with EXIF's orientation followed and transparency laid
    over white. It uses as many cores as torch does, and raises an error that names the bad images.

    size, fit, resize, crop_fraction: how the images are fitted, as in `open_dataset`.
        The filter is bilinear by default, and bicubic for "adm".
    crops: (N, 4) top, left, bottom and right of the part of each upright image that is fitted.
    """
    shape: Sequence[int] = getattr(items, "shape", ())
    if isinstance(items, SINGLE_TYPES) or (len(shape) == 3 and shape[2] in (1, 3, 4)):
        raise TypeError("decode_images: items must be a list. Put a single image in brackets.")
    items = list(items)
    fitting = Fitting(channels=3).overridden(
        size=parse_size(size), fit=fit, resize=resize, crop_fraction=crop_fraction
    )
    return fit_items(items, fitting, None if crops is None else _given_crops(crops, len(items)))


def _given_crops(crops: npt.ArrayLike, count: int) -> Crops | None:
    corners = np.asarray(crops)
    if not count and not corners.size:
        return None
    if corners.shape != (count, 4) or corners.dtype.kind not in "iu":
        raise PylatentError(
            f"`crops` is {corners.dtype} {corners.shape}. Give integers of shape ({count}, 4): "
            "the top, left, bottom and right of each image's crop."
        )
    corners = np.ascontiguousarray(corners, np.int64)
    is_bad = ((corners[:, :2] < 0) | (corners[:, 2:] <= corners[:, :2])).any(1)
    for number in np.flatnonzero(is_bad)[:1]:
        raise PylatentError(
            f"`crops` has {tuple(corners[number].tolist())} for image {number}. Give top, left, "
            "bottom and right, from 0 on, with at least one pixel between them."
        )
    return Crops(corners)


def fit_items(
    items: Sequence[Item],
    fitting: Fitting,
    crops: Crops | None = None,
    max_value: float = 255.0,
    first: int = 0,
) -> Frames:
    """Return the items as one fitted batch. Errors count them from `first`."""

    def name_of(position: int) -> str:
        return path if isinstance(path := files.get(position), str) else f"image {first + position}"

    def fit_other(position: int) -> Frames | Exception:
        try:
            return _fit_other(items[position], fitting, crops and crops.take([position]), max_value)
        except BadImage as error:
            return error

    files = {n: _as_file(item) for n, item in enumerate(items) if isinstance(item, _FILE_TYPES)}
    if files and max_value != 255:
        raise ValueError("max_value is for arrays. Leave it out for image files.")
    places = np.fromiter(files, np.int64)
    decoded = decode_batch(Encoded(list(files.values())), fitting, crops and crops.take(places))
    errors = {int(places[at]): error for at, error in decoded.errors.items()}
    # An image that is given several times stays on one thread, since Pillow loads it lazily.
    others: dict[int, list[int]] = {}
    for position in range(len(items)) if len(files) < len(items) else ():
        if position not in files:
            others.setdefault(id(items[position]), []).append(position)
    results = parallel_map(lambda same: list(map(fit_other, same)), list(others.values()))
    frames: dict[int, Frames] = {}
    for position, result in zip(chain(*others.values()), chain(*results), strict=True):
        if isinstance(result, Exception):
            errors[position] = result
        else:
            frames[position] = result
    if errors:
        raise failed({str(at): _message(name_of(at), errors[at]) for at in sorted(errors)})
    for at in decoded.animated:
        notes_log.warning(
            "%s: has several frames, and only the first is read.", name_of(places[at])
        )
    if not frames:
        return decoded.frames
    frames |= zip(files, decoded.frames, strict=True)
    shape = frames[0].shape
    if odd := [at for at in sorted(frames) if frames[at].shape != shape]:
        raise failed({str(x): f"{name_of(x)}: {other_shape(frames[x].shape, shape)}" for x in odd})
    return np.stack([frames[position] for position in range(len(items))])


def _message(name: str, error: Exception) -> str:
    """Return the line for a bad image. A source's remedies, such as `exclude`, do not apply."""
    if not isinstance(error, PylatentError):
        return f"{name}: {error}"
    if os.path.isdir(name):  # noqa: PTH112
        return f"{name}: is a folder. List its images, or read it with open_dataset."
    if is_from_system(error.__cause__):
        return f"{name}: cannot be read ({cause(error.__cause__ or error)}). Check the path."
    return str(error)


def _as_file(item: str | os.PathLike[str] | bytes | bytearray | memoryview) -> str | bytes:
    if isinstance(item, str | os.PathLike):
        return os.path.expanduser(os.fsdecode(item))  # noqa: PTH111, since a Path is slow to make
    return bytes(item)


def _fit_other(item: object, fitting: Fitting, crop: Crops | None, max_value: float) -> Frames:
    if isinstance(item, Image.Image) and max_value == 255:
        return fit_opened(item, fitting, crop)
    pixels = item.numpy(force=True) if isinstance(item, torch.Tensor) else item
    if not isinstance(pixels, np.ndarray):
        raise BadImage(
            f"is of type {type(item).__name__}. Give a path, bytes, a Pillow image or an array; "
            "with `max_value`, only arrays."
        )
    is_scaled = pixels.dtype == np.float32 and max_value == 1
    if pixels.ndim not in (2, 3) or not (pixels.dtype == np.uint8 or is_scaled):
        raise BadImage(f"is {pixels.dtype} {pixels.shape}. Give uint8 pixels of shape (H, W, C).")
    return fit_pixels(np.atleast_3d(pixels), fitting, crop, max_value)
