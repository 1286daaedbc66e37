"""Reading PNGs: the checksums, large metadata and colour keys that Pillow does not handle."""

import struct
import zlib
from contextlib import suppress
from functools import partial

import deflate
import numpy as np
from PIL import Image

from . import pillow
from .bitmap import Bitmap

_SIGNATURE_BYTES = 8
_BIT_DEPTH_OFFSET = 24
# Pillow rejects the whole image if one of these inflates to more than a megabyte.
_COMPRESSIBLE = (b"iCCP", b"iTXt", b"zTXt")
_MAX_TEXT_BYTES = 16 << 20


def read(data: bytes) -> Bitmap:
    """Decode the first frame of a PNG."""
    data, metadata = _strip_metadata(data)
    image = pillow.open_image(data)
    bits = data[_BIT_DEPTH_OFFSET]
    pillow.load(image)
    for keyword, (kind, body) in metadata.items():
        with suppress(zlib.error):  # broken metadata leaves the pixels valid
            image.info[keyword] = _text(kind, body)
    key = None if image.mode in ("1", "P") else image.info.pop("transparency", None)
    bitmap = pillow.as_bitmap(image)._replace(has_more_frames=partial(pillow.is_animated, image))
    if bits == 16 and bitmap.bits == 8:
        bitmap = bitmap._replace(low_bytes=partial(pillow.low_bytes, data))
    return bitmap if key is None else bitmap._replace(alpha=_alpha_of_key(bitmap, key, bits))


def _strip_metadata(data: bytes) -> tuple[bytes, dict[str, tuple[bytes, bytes]]]:
    """Remove the compressible chunks, and return those that may hold an orientation by keyword.

    Raise OSError if pixel data does not match its checksum.
    """
    view, kept, metadata = memoryview(data), [], {}
    kept_from, start, kind = 0, _SIGNATURE_BYTES, b""
    while kind != b"IEND" and start + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        if (stop := start + length + 12) > len(data) or not kind.isalnum():
            break  # the decoder finds out whether pixels are missing
        if kind == b"IDAT":
            if deflate.crc32(view[start + 4 : stop - 4]) != int.from_bytes(view[stop - 4 : stop]):
                raise OSError("its pixel data does not match its checksum")
        elif kind in _COMPRESSIBLE:
            keyword, _, body = data[start + 8 : stop - 4].partition(b"\0")
            if (name := keyword.decode("latin-1")) in pillow.ORIENTATION_KEYS:
                metadata[name] = kind, body
            kept.append(view[kept_from:start])
            kept_from = stop
        start = stop
    return b"".join([*kept, view[kept_from:]]) if kept else data, metadata


def _text(kind: bytes, body: bytes) -> str:
    """Return the text of a zTXt or iTXt chunk, given what follows its keyword."""
    text = body[2:].split(b"\0", 2)[-1] if kind == b"iTXt" else body[1:]
    if kind != b"iTXt" or body.startswith(b"\1"):
        text = zlib.decompressobj().decompress(text, _MAX_TEXT_BYTES)
    return text.decode("latin-1")


def _alpha_of_key(bitmap: Bitmap, key: int | tuple[int, ...], bits: int) -> Image.Image:
    """Return the alpha that hides one colour, which is given at the file's own bit depth."""
    values = np.atleast_3d(np.asarray(bitmap.colour))
    if bitmap.low_bytes:
        values = values.astype(np.uint16) << 8 | np.asarray(bitmap.low_bytes())
    elif bits < 8:
        values = values >> (8 - bits)
    return Image.fromarray((values != np.array(key)).any(2)).convert("L")
