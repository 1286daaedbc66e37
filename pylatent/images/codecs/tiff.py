"""Reading TIFFs. Where Pillow would misread the samples, it is used only to decompress them."""

import io
import math
import struct
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, TiffTags, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2 as Directory
from PIL.TiffImagePlugin import TiffImageFile

from ...common.rows import Array
from . import pillow
from .bitmap import BadImage, Bitmap, check_size

_UNSTATED, _WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _CMYK, _YCBCR = -1, 0, 1, 2, 5, 6
_COLOUR_SAMPLES = {_WHITE_IS_ZERO: 1, _BLACK_IS_ZERO: 1, _RGB: 3, _CMYK: 4}
_UNSPECIFIED, _PREMULTIPLIED, _ALPHA = 0, 1, 2
_NUMBER_KINDS = {1: "u", 2: "i", 3: "f"}
_UNCOMPRESSED, _PACKBITS = 1, 32773
_WITH_PREDICTOR = (5, 8, 32946, 34925, 50000)  # LZW, Deflate twice, LZMA and Zstandard
_HORIZONTAL_PREDICTOR, _FLOAT_PREDICTOR = 2, 3
_REDUCED, _MASK = 1, 4  # bits of NewSubfileType
_IMAGE_DEPTH = 32997
_MAX_SAMPLES = 8
_MAX_PAGES_SEARCHED = 256


class _Page(NamedTuple):
    """How a page stores its samples. A strip counts as a tile that is as wide as the image."""

    tags: Directory
    width: int
    height: int
    tile_width: int
    tile_height: int
    offsets: tuple[int, ...]
    samples: int
    planes: int
    bits: int
    number_kind: str  # NumPy's, or empty if the samples differ
    photometric: int
    extras: tuple[int, ...]  # the meaning of each sample after the colour
    compression: int

    @classmethod
    def of(cls, tags: Directory) -> "_Page":
        width, height = tags[Tag.ImageWidth], tags[Tag.ImageLength]
        samples: int = tags.get(Tag.SamplesPerPixel, 1)
        photometric: int = tags.get(Tag.PhotometricInterpretation, _UNSTATED)
        depths, formats = tags.get(Tag.BitsPerSample, (1,)), tags.get(Tag.SampleFormat, (1,))
        is_uniform = len(set(depths[:samples])) == len(set(formats)) == 1
        unnamed = min(samples, _MAX_SAMPLES) - _COLOUR_SAMPLES.get(photometric, samples)
        return cls(
            tags=tags,
            width=width,
            height=height,
            tile_width=tags.get(Tag.TileWidth, width),
            tile_height=tags.get(Tag.TileLength, min(tags.get(Tag.RowsPerStrip) or height, height)),
            offsets=tags.get(Tag.StripOffsets) or tags.get(Tag.TileOffsets, ()),
            samples=samples,
            planes=samples if tags.get(Tag.PlanarConfiguration) == 2 else 1,
            bits=depths[0],
            number_kind=_NUMBER_KINDS.get(formats[0], "") if is_uniform else "",
            photometric=photometric,
            extras=tags.get(Tag.ExtraSamples) or (_ALPHA,) * unnamed,
            compression=tags.get(Tag.Compression, _UNCOMPRESSED),
        )

    @property
    def tile_grid(self) -> tuple[int, int]:
        return math.ceil(self.height / self.tile_height), math.ceil(self.width / self.tile_width)

    @property
    def is_grey(self) -> bool:
        return self.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO)


def read(data: bytes) -> Bitmap:
    """Decode the first page of a TIFF."""
    tags = next(_directories(data), None)
    if not tags or Tag.ImageWidth not in tags or Tag.ImageLength not in tags:
        raise OSError("its directory is missing or truncated")
    page = _Page.of(tags)
    check_size(page.width, page.height)
    check_size(page.tile_width, page.tile_height)
    has_more_pages = partial(_has_more_pages, data, page)
    if tags.get(Tag.NewSubfileType, 0) & _REDUCED and (Tag.SubIFDs in tags or has_more_pages()):
        raise BadImage("starts with a preview, as raw photos do. Export the full image.")
    if page.is_grey and page.samples > 2:
        raise BadImage(
            f"has {page.samples} bands that are not marked as RGB. Save those that you want as a "
            "grey or RGB image, or all as an array."
        )
    if page.compression == _UNCOMPRESSED and (
        0 in page.offsets or len(page.offsets) < page.planes * math.prod(page.tile_grid)
    ):
        raise OSError("some of its strips or tiles are missing")
    if _can_unpack(page) and not _pillow_is_right(page):
        bitmap = _as_bitmap(page, _samples(data, page))
    else:
        bitmap = _read_with_pillow(data, page)
    return bitmap._replace(has_more_frames=has_more_pages)


def _directories(data: bytes) -> Iterator[Directory]:
    header, stream, seen = data[: 16 if data[2] == 43 else 8], io.BytesIO(data), set[int]()
    offset = Directory(header).next
    while 0 < offset < len(data) and offset not in seen and len(seen) < _MAX_PAGES_SEARCHED:
        seen.add(offset)
        stream.seek(offset)
        (tags := Directory(header)).load(stream)
        yield tags
        offset = tags.next


def _has_more_pages(data: bytes, first: _Page) -> bool:
    """Return whether there is another page that is not a thumbnail, pyramid level or mask."""

    def is_full(tags: Directory) -> bool:
        # Slide scanners do not mark their pyramid levels.
        is_level = Tag.TileWidth in tags and tags.get(Tag.ImageWidth, 0) < first.width
        is_marked = tags.get(Tag.NewSubfileType, 0) & (_REDUCED | _MASK)
        return not (is_level or is_marked or tags.get(Tag.SubfileType) == 2)

    next(others := _directories(data))
    try:
        return first.tags.get(_IMAGE_DEPTH, 1) > 1 or any(map(is_full, others))
    except Exception:  # another page begins, but is damaged
        return True


def _pillow_is_right(page: _Page) -> bool:
    """Return whether Pillow gives the right values for this page."""
    if page.number_kind != "u":
        is_one_band = page.photometric in (_BLACK_IS_ZERO, _UNSTATED) and page.samples == 1
        is_float32 = (page.number_kind, page.bits, page.tags.prefix) == ("f", 32, b"II")
        return is_one_band and is_float32
    if page.planes > 1 or (page.is_grey and page.samples > 1):
        return False
    if page.photometric == _YCBCR and page.compression == _UNCOMPRESSED:
        return False
    return page.bits <= 8 or (page.bits <= 16 and page.photometric != _WHITE_IS_ZERO)


def _can_unpack(page: _Page) -> bool:
    """Return whether `_samples` can read this page."""
    number = f"{page.number_kind}{page.bits}"
    return (
        number in ("u8", "u16", "u32", "i8", "i16", "i32", "f16", "f32", "f64")
        and page.compression in (_UNCOMPRESSED, _PACKBITS, *_WITH_PREDICTOR)
        and page.tags.get(Tag.Predictor, 1) in (1, _HORIZONTAL_PREDICTOR, _FLOAT_PREDICTOR)
        and page.photometric in _COLOUR_SAMPLES
        and _COLOUR_SAMPLES[page.photometric] + len(page.extras) == page.samples <= _MAX_SAMPLES
        and (page.photometric != _CMYK or number == "u8")
        and (page.number_kind != "i" or not any(page.extras))
    )


def _read_with_pillow(data: bytes, page: _Page) -> Bitmap:
    # libtiff puts planes of colour bytes together itself, for JPEG too.
    uses_libtiff = (page.number_kind, page.bits) == ("u", 8) and page.compression != _UNCOMPRESSED
    if not (_pillow_is_right(page) or (uses_libtiff and (page.planes == 1 or not page.is_grey))):
        raise _unsupported(page)
    try:
        image: Any = pillow.open_image(data)
    except UnidentifiedImageError:
        raise _unsupported(page) from None
    if page.samples == 1 and page.tags.get(Tag.PlanarConfiguration) == 2:
        # Pillow would take the one plane for bytes, whatever its depth.
        image.tag_v2[Tag.PlanarConfiguration] = 1
        image._setup()
    pillow.load(image)  # which also makes it upright
    bitmap = pillow.as_bitmap(image)
    if bitmap.bits == 16:
        return bitmap._replace(bits=page.bits)
    if page.bits == 16:
        return bitmap._replace(low_bytes=partial(pillow.low_bytes, data))
    return bitmap


def _unsupported(page: _Page) -> BadImage:
    return BadImage(
        f"is a kind of TIFF that cannot be read ({page.samples} x {page.bits} bits, photometric "
        f"interpretation {page.photometric}, compression {page.compression}). Convert it to PNG."
    )


def _samples(data: bytes, page: _Page) -> Array:
    """Return the stored values as (H, W, samples)."""
    order = "<" if page.tags.prefix == b"II" else ">"
    dtype = np.dtype(f"{order}{page.number_kind}{page.bits // 8}")
    across, per_plane = page.tile_grid[1], page.samples // page.planes
    row_bytes = page.tile_width * per_plane * dtype.itemsize
    rows = np.concatenate([_plane(data, page, plane, row_bytes) for plane in range(page.planes)])
    predictor = page.tags.get(Tag.Predictor) if page.compression in _WITH_PREDICTOR else None
    if predictor == _HORIZONTAL_PREDICTOR:
        steps = rows.view(f"{order}u{dtype.itemsize}").reshape(len(rows), -1, per_plane)
        rows = steps.cumsum(1, f"u{dtype.itemsize}").astype(steps.dtype, copy=False)
    elif predictor == _FLOAT_PREDICTOR:  # a row has all highest bytes first, then the next
        rows = rows.reshape(len(rows), -1, per_plane).cumsum(1, np.uint8)
        rows = rows.reshape(len(rows), dtype.itemsize, -1).swapaxes(1, 2).copy()
        dtype = dtype.newbyteorder(">")
    tile_height = page.tile_height if Tag.TileWidth in page.tags else page.height
    tiles = rows.view(dtype).reshape(
        page.planes, -1, across, tile_height, page.tile_width, per_plane
    )
    values = tiles.transpose(1, 3, 2, 4, 0, 5).reshape(-1, across * page.tile_width, page.samples)
    return values[: page.height, : page.width].astype(dtype.newbyteorder("="), copy=False)


def _plane(data: bytes, page: _Page, plane: int, row_bytes: int) -> Array:
    """Decompress one plane's tiles, one below the other, as the strips of a TIFF of bytes."""
    count = math.prod(page.tile_grid)
    height = count * page.tile_height if Tag.TileWidth in page.tags else page.height
    check_size(page.tile_width, height // 4)  # tiles may reach past the image, but not far
    sizes = page.tags.get(Tag.StripByteCounts) or page.tags.get(Tag.TileByteCounts, ())
    tiles = slice(plane * count, (plane + 1) * count)
    offsets, sizes = page.offsets[tiles], sizes[tiles]
    if len(offsets) != count or len(sizes) != count:
        raise OSError("some of its strips or tiles are missing")
    fields = {
        Tag.ImageWidth: row_bytes,
        Tag.ImageLength: height,
        Tag.BitsPerSample: 8,
        Tag.Compression: page.compression,
        Tag.PhotometricInterpretation: _BLACK_IS_ZERO,
        Tag.FillOrder: page.tags.get(Tag.FillOrder, 1),
        Tag.StripOffsets: offsets,
        Tag.RowsPerStrip: page.tile_height,
        Tag.StripByteCounts: sizes,
    }
    if max(map(sum, zip(offsets, sizes, strict=True))) > len(data):
        raise OSError("image file is truncated")
    image = TiffImageFile(io.BytesIO(_with_directory(data, fields)))
    # Allocated here, since Pillow would hold each byte against its limit on pixels.
    image.im = Image.new("L", image.size).im
    pillow.load(image)
    return np.asarray(image)


def _with_directory(data: bytes, fields: dict[Tag, Any]) -> bytes:
    """Return a TIFF with the same data at the same offsets, and a directory of these integers."""
    entries, arrays = [], b""
    for tag, value in fields.items():
        values = np.array(value, "<u4", ndmin=1)
        inline = values[0] if len(values) == 1 else len(data) + len(arrays)
        entries.append(struct.pack("<HHII", tag, TiffTags.LONG, len(values), inline))
        arrays += values.tobytes()
    header = struct.pack("<4sI", b"II*\0", len(data) + len(arrays))
    directory = struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4)
    return b"".join([header, memoryview(data)[len(header) :], arrays, directory])


def _as_bitmap(page: _Page, values: Array) -> Bitmap:
    count = _COLOUR_SAMPLES[page.photometric]
    stored = values[..., 0] if count == 1 else values[..., :count]
    colour: Image.Image | Array = stored
    if page.photometric == _CMYK:
        colour = Image.frombytes("CMYK", (page.width, page.height), stored.tobytes()).convert("RGB")
    elif values.dtype == np.uint8:
        colour = Image.fromarray(stored)
    elif page.number_kind == "i":
        colour = stored.astype(np.int32)  # as Pillow has it, which decides how it is rounded
    alpha, meaning = None, next(filter(None, page.extras), _UNSPECIFIED)
    if meaning != _UNSPECIFIED:
        opacity = values[..., count + page.extras.index(meaning)]
        if page.number_kind == "f":
            opacity = (np.nan_to_num(opacity).clip(0, 1).astype(np.float32) * 255).round()
        else:
            opacity = opacity >> (page.bits - 8)
        alpha = Image.fromarray(opacity.astype(np.uint8))
    return Bitmap(
        colour=colour,
        alpha=alpha,
        bits=page.bits if page.number_kind == "u" and page.bits <= 16 else None,
        white_is_zero=page.photometric == _WHITE_IS_ZERO,
        is_premultiplied=meaning == _PREMULTIPLIED,
        orientation=page.tags.get(Tag.Orientation, 1),
    )
