"""From the bytes of an image file to fitted pixels."""

from .bitmap import BadImage
from .frames import decode, looks_like_mask
from .signatures import HEAD_BYTES, SUFFIXES, looks_like_image

MAX_FILE_BYTES = 1 << 30

__all__ = [
    "HEAD_BYTES",
    "MAX_FILE_BYTES",
    "SUFFIXES",
    "BadImage",
    "decode",
    "looks_like_image",
    "looks_like_mask",
]
