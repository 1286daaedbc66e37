"""Reading images with Pillow, whatever the caller has set `LOAD_TRUNCATED_IMAGES` to."""

import io
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

from .bitmap import Bitmap, check_size

# Not all of Pillow's: for EPS it would run Ghostscript. Those without a signature come last.
_FORMATS = (
    *("PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF", "QOI"),
    *("PCX", "DIB", "TGA"),
)
# The keys of `Image.info` that may hold an orientation.
ORIENTATION_KEYS = frozenset({"exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif"})
# Their writers often leave an unused alpha channel at zero.
_ALPHA_MAY_BE_PADDING = ("BMP", "DIB", "TGA")
# For each raw mode of 16-bit colour, the ending that unpacks the other byte of each sample.
_OTHER_BYTE = {"16B": "16L", "16L": "16B", "16N": "16B" if np.little_endian else "16L"}


@cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def read(data: bytes) -> Bitmap:
    """Decode the first frame of any format that has no reader of its own."""
    image = open_image(data)
    load(image)
    return as_bitmap(image)._replace(has_more_frames=partial(is_animated, image))


def open_image(data: bytes) -> ImageFile.ImageFile:
    """Parse the header and check the size, without decoding pixels."""
    image = Image.open(io.BytesIO(data), formats=_formats())
    check_size(*image.size)
    return image


def new_decoder(image: Any, tile: Any) -> Any:
    """Return Pillow's decoder for one tile of an image whose memory is allocated."""
    codec, extents, _, arguments = tile
    decoder = Image._getdecoder(image.mode, codec, arguments, image.decoderconfig)
    decoder.setimage(image.im, extents)
    return decoder


def load(image: Any) -> None:
    """Decode the pixels. Raise OSError unless all of them are there."""
    has_own_loop = image.format in ("WEBP", "AVIF") or getattr(image, "use_load_libtiff", False)
    # With the flag set, Pillow's shared loop hides the errors of the decoders that it runs.
    if ImageFile.LOAD_TRUNCATED_IMAGES and not has_own_loop:
        image.load_prepare()
        for tile in image.tile:
            _decode_tile(image, tile)
        image.tile = []
        image.load_end()
    image.load()


def _decode_tile(image: Any, tile: Any) -> None:
    getattr(image, "load_seek", image.fp.seek)(tile[2])
    read_more = getattr(image, "load_read", image.fp.read)
    decoder = new_decoder(image, tile)
    try:
        if decoder.pulls_fd:
            decoder.setfd(image.fp)
            status = decoder.decode(b"")[1]
        else:
            pending, consumed = b"", 0
            while consumed >= 0:
                if not (more := read_more(image.decodermaxblock)):
                    raise OSError("image file is truncated")
                pending = pending[consumed:] + more
                consumed, status = decoder.decode(pending)
    finally:
        decoder.cleanup()
    if status < 0:
        raise OSError(f"decoder error {status}")


def as_bitmap(image: Image.Image) -> Bitmap:
    """Split a loaded image into colour and alpha."""
    mode, format, orientation = image.mode, image.format, _orientation(image)
    if mode in ("L", "RGB") and "transparency" not in image.info:
        return Bitmap(image, orientation=orientation)
    # Pillow gives 16-bit PNG and PGM files as 32-bit integers.
    if mode.startswith("I;16") or (mode == "I" and format in ("PNG", "PPM")):
        return Bitmap(np.asarray(image), bits=16, orientation=orientation)
    if mode in ("I", "F"):
        return Bitmap(np.asarray(image), bits=None, orientation=orientation)
    alpha = None
    if image.has_transparency_data:
        with_alpha = "LA" if mode in ("1", "L", "LA", "La") else "RGBA"
        image = image if mode == with_alpha else image.convert(with_alpha)
        alpha = image.getchannel("A")
        if format in _ALPHA_MAY_BE_PADDING and not alpha.getbbox():
            alpha = None
    if image.mode not in ("L", "RGB"):
        image = image.convert("L" if image.mode in ("1", "LA") else "RGB")
    return Bitmap(image, alpha, bits=1 if mode == "1" else 8, orientation=orientation)


def _orientation(image: Image.Image) -> int:
    if not ORIENTATION_KEYS.isdisjoint(image.info):
        with suppress(Exception):  # broken metadata leaves the pixels valid
            return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def is_animated(image: Image.Image) -> bool:
    """Return whether the file has more than one frame."""
    try:
        return bool(getattr(image, "is_animated", False))
    except Exception:  # a GIF's second frame begins, but is damaged
        return True


def low_bytes(data: bytes) -> Image.Image:
    """Decode the bytes that Pillow drops from a PNG or TIFF of 16-bit colour."""
    image: Any = open_image(data)
    arguments = image.tile[0][3]  # the raw mode, such as "RGB;16B", alone or first
    channels, _, width = (arguments if isinstance(arguments, str) else arguments[0]).partition(";")
    # Pillow has no other order for grey with alpha, whose four bytes can pass for RGBA.
    other = "RGBA" if channels == "LA" else f"{channels.upper()};{_OTHER_BYTE[width]}"
    for number, tile in enumerate(image.tile):
        fields = (*tile[:3], other if isinstance(tile[3], str) else (other, *tile[3][1:]))
        image.tile[number] = tile._make(fields)
    load(image)
    bands = image.split()
    return Image.merge("RGB", [bands[1]] * 3 if channels == "LA" else bands[:3])
