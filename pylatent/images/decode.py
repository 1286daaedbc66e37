"""Decoding one image of any format with Pillow, to uint8 pixels: opaque, upright and resized."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ..common.rows import Array
from ..errors import Ambiguous, cause
from .codecs import heic, jpeg, pillow, png, tiff
from .codecs.bitmap import BadImage, Bitmap, check_size
from .crops import Crops
from .fit import MAX_PIXELS, Fitting, Frames
from .pixels import BYTES, Pixels, Range
from .signatures import codec_of

_READERS = {"jpeg": jpeg.read, "png": png.read, "tiff": tiff.read, "heic": heic.read}
_UINT16: Range = (0.0, 65535.0)
# What makes an image of each EXIF orientation upright.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class DecodedImage(NamedTuple):
    """One fitted image, and what its file holds."""

    frame: Frames
    original_size: tuple[int, ...]  # its upright height and width
    has_more_frames: bool  # or further full pages


def decode(
    data: bytes | Bitmap,
    fitting: Fitting,
    pixel_range: Range | None,
    upright: bool = True,
    crop: Crops | None = None,
) -> DecodedImage:
    """Decode the first frame with Pillow, and fit it to (H, W, C): RGB, unless grey is asked for.

    Raise BadImage if it is unusable.
    """
    if not data:
        raise BadImage("is empty. Convert it, or move it out of the source.")
    with _as_bad_image():
        bitmap = data if isinstance(data, Bitmap) else _read(data)
        pixels = _upright_pixels(bitmap, fitting.background, pixel_range, upright)
    frame = fit_pixels(pixels, fitting, crop)
    frame = frame.repeat(3, 2) if frame.shape[2] == 1 and fitting.channels is None else frame
    return DecodedImage(frame, pixels.shape[:2], bitmap.has_more_frames())


def fit_opened(image: Image.Image, fitting: Fitting, crop: Crops | None) -> Frames:
    """Fit a user's Pillow image as its file would be."""
    with _as_bad_image():
        check_size(*image.size)
        image.load()
        pixels = _upright_pixels(pillow.as_bitmap(image), fitting.background, None, True)
    return fit_pixels(pixels, fitting, crop)


def fit_pixels(
    pixels: Frames, fitting: Fitting, crop: Crops | None, max_value: float = 255.0
) -> Frames:
    """Fit one (H, W, C) image, or raise BadImage."""
    try:
        return np.asarray(
            fitting.apply(crop.cut(pixels[None], 0) if crop else pixels[None], max_value)[0]
        )
    except ValueError as error:
        raise BadImage(f"{error}. Use another {'crop or ' * bool(crop)}`fit` or model.") from None


def rescales(pixel_range: Range | None) -> bool:
    """Return whether this range changes the values of an image of 8 bits."""
    return pixel_range is not None and pixel_range != BYTES and pixel_range[1] <= 255


def damaged(problem: str) -> BadImage:
    """Return the error for a file that has this problem."""
    return BadImage(
        f"is damaged or unreadable ({problem}). Restore it, or move it out of the source."
    )


@contextmanager
def _as_bad_image() -> Iterator[None]:
    try:
        yield
    except (Ambiguous, BadImage) as error:
        raise BadImage(str(error)) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise BadImage(f"is over the limit of {MAX_PIXELS:,} pixels. Save it smaller.") from None
    except UnidentifiedImageError:
        problem = "is not an image that Pillow reads"
        raise BadImage(f"{problem}. Convert it, or move it out of the source.") from None
    except Exception as error:  # each of Pillow's decoders raises its own
        raise damaged(cause(error)) from error


def _upright_pixels(
    bitmap: Bitmap, background: str, pixel_range: Range | None, upright: bool
) -> Frames:
    image = _to_uint8(bitmap, pixel_range)
    if bitmap.alpha and background != "none":
        image = _composite(image, bitmap.alpha, background)
    if upright and bitmap.orientation in _TRANSPOSES:
        image = image.transpose(_TRANSPOSES[bitmap.orientation])
    return np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, -1)


def looks_like_mask(data: bytes) -> bool | None:
    """Return whether this is an 8-bit image, other than a JPEG, whose brightest value is 1.

    The result is None where the file gives no evidence: it is all zero, 1-bit or undecodable.
    """
    if codec_of(data) == "jpeg":
        return False
    try:
        bitmap = _read(data)
        values = np.asarray(bitmap.colour)
        if bitmap.bits == 1 or not (values.any() or _has_low_bytes(bitmap)):
            return None
    except Exception:  # it fails by name when it is decoded
        return None
    return bitmap.bits == 8 and not bitmap.low_bytes and int(values.max()) == 1


def _read(data: bytes) -> Bitmap:
    return _READERS.get(codec_of(data) or "", pillow.read)(data)


def _has_low_bytes(bitmap: Bitmap) -> bool:
    return bool(bitmap.low_bytes and bitmap.low_bytes().getbbox())


def _to_uint8(bitmap: Bitmap, pixel_range: Range | None) -> Image.Image:
    """Return the colour in mode L or RGB, with 0 for black and not multiplied by alpha."""
    image = bitmap.colour
    if not isinstance(image, Image.Image):
        bits = None if pixel_range else bitmap.bits
        image = _top_bytes(image, bits) if bits else _scale(image, pixel_range)
    elif bitmap.low_bytes:
        if pixel_range != _UINT16 and (pixel_range if image.getbbox() else _has_low_bytes(bitmap)):
            raise Ambiguous(
                "has 16 bits a channel, of which only the top 8 can be read. Use "
                "`pixel_range='0,65535'` if 65535 is white, or else save it with 8 bits."
            )
    elif rescales(pixel_range) and bitmap.bits != 1:
        image = _scale(np.asarray(image), pixel_range)
    if bitmap.alpha and bitmap.is_premultiplied:
        bands = (*image.convert("RGB").split(), bitmap.alpha)
        image = Image.merge("RGBa", bands).convert("RGBA").convert(image.mode)
    return ImageOps.invert(image) if bitmap.white_is_zero else image


def _scale(values: Array, pixel_range: Range | None) -> Image.Image:
    pixels = Pixels.of(values.dtype, pixel_range)
    scaled = pixels.convert(values) * np.float32(255 / pixels.max_value)
    return Image.fromarray(scaled.round().astype(np.uint8))


def _top_bytes(values: Array, bits: int) -> Image.Image:
    top = (values >> (bits - 8)).astype(np.uint8)
    if not top.any() and values.any():
        raise Ambiguous(
            f"has {bits} bits a pixel, but none is over {values.max()}. "
            f"Say what white is, as in `pixel_range='0,255'` or `pixel_range='0,{2**bits - 1}'`."
        )
    return Image.fromarray(top)


def _composite(image: Image.Image, alpha: Image.Image, background: str) -> Image.Image:
    if np.asarray(alpha).min() == 255:
        return image
    layer = image.convert("RGBA")
    layer.putalpha(alpha)
    return Image.alpha_composite(Image.new("RGBA", image.size, background), layer).convert("RGB")
