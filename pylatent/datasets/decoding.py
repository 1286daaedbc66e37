"""From the bytes of an image file to fitted pixels."""

import io
import re
from contextlib import suppress
from functools import cache

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ..errors import cause
from ..fitting import MAX_PIXELS, Fitting, Frames
from .options import BYTES, Ambiguous, Range
from .pixels import Pixels, maybe_a_mask

# Pillow cannot read the last three, but a photo must fail by name and not be passed over.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".jp2", ".pbm", ".pgm", ".pnm", ".ppm", ".heic", ".heif", ".jxl"),
)
MAX_FILE_BYTES = 1 << 30
# Not all of Pillow's: for EPS it would run Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF", "HEIF")
# Where an orientation may be. Pillow turns a TIFF as it loads it.
_ORIENTING = frozenset({"exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif"})
_BITS_PER_SAMPLE = 258
_WORDS: Range = (0.0, 65535.0)
# Pillow's names for 16 bits a channel. Of a colour image it keeps only the top bytes.
_WIDE_SAMPLES = re.compile(";16[BLN]")


@cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


class BadImage(ValueError):
    """Its message lacks only the image's name."""


def decode(
    data: bytes, fitting: Fitting, pixel_range: Range | None, upright: bool = True
) -> Frames:
    """One (H, W, C) frame, in RGB unless `fitting` asks for grey."""
    try:
        image = Image.open(io.BytesIO(data), formats=_formats())
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        is_wide = image.format in ("PNG", "TIFF") and bool(
            _WIDE_SAMPLES.search(str(image.tile[:1]))
        )
        image.load()
        if upright and not _ORIENTING.isdisjoint(image.info):
            with suppress(Exception):  # broken metadata leaves the pixels sound
                ImageOps.exif_transpose(image, in_place=True)
        plain = _as_bytes(image, pixel_range, is_wide)
    except Ambiguous as error:
        raise BadImage(str(error)) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise BadImage(f"is over the limit of {MAX_PIXELS:,} pixels. Save it smaller.") from None
    except UnidentifiedImageError:
        problem = "is not an image that Pillow reads" if data else "is empty"
        raise BadImage(f"{problem}. Convert it, or move it out of the source.") from None
    except Exception as error:  # each of Pillow's decoders raises its own
        raise BadImage(
            f"is damaged or unreadable ({cause(error)}). Restore it, or move it out of the source."
        ) from error
    try:
        frame = fitting.apply_to_image(plain)
    except ValueError as error:
        raise BadImage(f"{error}. Use another --fit or model.") from None
    return frame.repeat(3, 2) if frame.shape[2] == 1 and fitting.channels is None else frame


def _as_bytes(image: Image.Image, pixel_range: Range | None, is_wide: bool) -> Image.Image:
    """Mode L or RGB. Alpha is dropped."""
    mode, format = image.mode, image.format
    # Pillow gives 16-bit PNG and PGM files as 32-bit integers.
    if mode.startswith("I;16") or (mode == "I" and format in ("PNG", "PPM")):
        return _scaled(image, pixel_range) if pixel_range else _top_bytes(image)
    if mode in ("I", "F"):
        return _scaled(image, pixel_range)
    if mode in ("P", "PA"):
        image = image.convert("RGBA")
    if mode not in ("L", "RGB"):
        image = image.convert("L" if mode in ("1", "LA") else "RGB")
    if is_wide:
        if pixel_range != _WORDS and (pixel_range or not image.getbbox()):
            raise Ambiguous(
                "has 16 bits a channel, of which only the top 8 can be read. Say --pixel-range "
                "0,65535 if 65535 is white, or else save it with 8 bits."
            )
    elif pixel_range is None:
        if format != "JPEG" and _is_mask(image):
            raise maybe_a_mask()
    elif mode != "1" and pixel_range != BYTES and pixel_range[1] <= 255:
        return _scaled(image, pixel_range)
    return image


def _is_mask(image: Image.Image) -> bool:
    corner = image.getpixel((0, 0))  # which spares most images the pass
    brightest = max(corner) if isinstance(corner, tuple) else corner or 0
    return brightest <= 1 and int(np.asarray(image).max()) == 1


def _scaled(image: Image.Image, pixel_range: Range | None) -> Image.Image:
    values = np.asarray(image)
    pixels = Pixels.of(values.dtype, pixel_range)
    scaled = pixels.convert(values) * np.float32(255 / pixels.max_value)
    return Image.fromarray(scaled.round().astype(np.uint8))


def _top_bytes(image: Image.Image) -> Image.Image:
    bits = getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, [16])[0]  # a TIFF may have 12
    values = np.asarray(image)
    top = (values >> (bits - 8)).astype(np.uint8)
    if not top.any() and values.any():
        raise Ambiguous(
            f"has {bits} bits a pixel, but none is over {values.max()}. "
            f"Say what white is with --pixel-range, as in 0,255 or 0,{2**bits - 1}."
        )
    return Image.fromarray(top)
