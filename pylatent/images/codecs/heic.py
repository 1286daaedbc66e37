"""Reading HEIC and HEIF with pillow-heif, without registering it with the caller's Pillow."""

import io

from PIL import Image

from ...errors import PylatentError, import_extra
from . import pillow
from .bitmap import BadImage, Bitmap, check_size


def read(data: bytes) -> Bitmap:
    """Decode the primary image of a HEIC file."""
    try:
        pillow_heif = import_extra("pillow_heif", "heic")
    except PylatentError as error:
        raise BadImage(f"is a HEIC image, but {error}") from None
    file = pillow_heif.open_heif(io.BytesIO(data), convert_hdr_to_8bit=True)
    check_size(*file.size)
    # libheif applies the orientation as it decodes, so EXIF's must not be applied again.
    pixels = file.data
    image = Image.frombytes(file.mode, file.size, pixels, "raw", file.mode, file.stride)
    return pillow.as_bitmap(image)._replace(has_more_frames=lambda: len(file) > 1)
