"""What the reader of each image format returns or raises."""

from collections.abc import Callable
from typing import NamedTuple

from PIL import Image

from ...common.rows import Array
from ..fit import MAX_PIXELS


class BadImage(ValueError):
    """An image that cannot be used. The caller puts the image's name before the message."""


class Bitmap(NamedTuple):
    """The first frame of a file, before it is scaled, laid over a background and made upright."""

    # An image of mode L or RGB if it has 8 bits, and otherwise an array: (H, W) or (H, W, 3).
    colour: Image.Image | Array
    alpha: Image.Image | None = None
    bits: int | None = 8  # white is 2**bits - 1; None if the type does not show what white is
    # Pillow keeps only the top bytes of 16-bit colour. This decodes the others.
    low_bytes: Callable[[], Image.Image] | None = None
    white_is_zero: bool = False
    is_premultiplied: bool = False
    orientation: int = 1  # as in EXIF
    has_more_frames: Callable[[], bool] = lambda: False


def check_size(width: int, height: int) -> None:
    """Raise before decoding an image of more than `MAX_PIXELS`."""
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError
