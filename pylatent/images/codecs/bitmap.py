"""What the reader of each image format returns or raises."""

from collections.abc import Callable
from typing import NamedTuple

from PIL import Image

from ...common.rows import Array
from ..fit import MAX_PIXELS


class BadImage(ValueError):
    """An image that cannot be used. Its message lacks only the image's name."""


class Bitmap(NamedTuple):
    """The first frame of a file, before it is scaled, laid over a background and turned."""

    # Bytes are an image of mode L or RGB. Other values are an array, (H, W) or (H, W, 3).
    colour: Image.Image | Array
    alpha: Image.Image | None = None
    # White is 2**bits - 1. None where the type does not show what white is.
    bits: int | None = 8
    # Pillow keeps only the top bytes of 16-bit colour. This decodes the others.
    low_bytes: Callable[[], Image.Image] | None = None
    white_is_zero: bool = False
    is_premultiplied: bool = False
    # As in EXIF.
    orientation: int = 1
    has_more_frames: Callable[[], bool] = lambda: False


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError
