"""The files that are measured: photos, large photos, small frames and tar shards."""

import io
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from ..harness.subjects import example_frames


class Photos(NamedTuple):
    """The contents of some JPEG files, and a phrase that says where they came from."""

    jpegs: list[bytes]
    origin: str

    def describe(self) -> str:
        kilobytes = sum(map(len, self.jpegs)) / len(self.jpegs) / 1000
        return f"{len(self.jpegs):,} {self.origin}, of {kilobytes:,.0f} kB on average"


def as_jpeg(image: Image.Image, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", **options)
    return file.getvalue()


def usable_jpegs(folder: Path) -> Iterator[Path]:
    """Yield a tree's JPEGs, except CMYK and rotated ones, on which the libraries disagree."""
    for file in sorted(folder.rglob("*")):
        if file.suffix.lower() in (".jpg", ".jpeg") and _is_usable(file):
            yield file


def _is_usable(file: Path) -> bool:
    try:
        with Image.open(file, formats=["JPEG"]) as image:
            upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
            return upright and image.mode in ("RGB", "L")
    except OSError:
        return False


def load_photos(folder: Path | None, limit: int) -> Photos:
    """Read up to `limit` photos from the folder. Without a folder, generate some."""
    if folder:
        jpegs = [file.read_bytes() for file in islice(usable_jpegs(folder), limit)]
        return Photos(jpegs, f"JPEGs from the folder `{folder.resolve().name}`")
    # The grain slows decoding as a photo's detail would, and the tint tells red from blue.
    grain = np.random.default_rng(0).normal(0, 8, (375, 500, 1)) + np.array([30, 0, -30])
    smooth = (Image.fromarray(x).resize((500, 375)) for x in example_frames(256)[::8][:limit])
    pixels = ((np.asarray(image) + grain).clip(0, 255).astype(np.uint8) for image in smooth)
    return Photos([as_jpeg(Image.fromarray(x), quality=92) for x in pixels], "generated JPEGs")


def mosaics(photos: Photos, width: int, height: int, count: int) -> Photos:
    """Tile photos into large 4:2:0 ones, which keeps the detail that upscaling would lack."""
    tiles, jpegs = cycle(photos.jpegs), []
    for _ in range(count):
        canvas, top = Image.new("RGB", (width, height)), 0
        while top < height:
            left, row_height = 0, height
            while left < width:
                tile = Image.open(io.BytesIO(next(tiles)))
                canvas.paste(tile, (left, top))
                left, row_height = left + tile.width, min(row_height, tile.height)
            top += row_height
        jpegs.append(as_jpeg(canvas, quality=90, subsampling="4:2:0"))
    return Photos(jpegs, f"mosaics of {width}x{height} pixels")


def frame_jpegs(count: int, side: int = 64) -> list[bytes]:
    """Return CarRacing frames as JPEGs."""
    frames = example_frames(count)
    return [as_jpeg(Image.fromarray(frame).resize((side, side)), quality=90) for frame in frames]


def write_files(folder: Path, jpegs: Sequence[bytes], count: int) -> list[Path]:
    """Fill a new folder with `count` files, repeating the JPEGs by hard links."""
    folder.mkdir()
    files = [folder / f"{number:07}.jpg" for number in range(count)]
    for number, file in enumerate(files):
        if number < len(jpegs):
            file.write_bytes(jpegs[number])
        else:
            file.hardlink_to(files[number % len(jpegs)])
    return files


def write_shards(
    folder: Path, files: Sequence[Path], shards: int, fields: Mapping[str, bytes] = {}
) -> None:
    """Fill a new folder with tar shards that hold the files in order, each with these `fields`."""
    folder.mkdir()
    for number, part in enumerate(np.array_split(np.array(files), shards)):
        # The default format gives each member a second header, which slows Python's reader.
        with tarfile.open(folder / f"{number:04}.tar", "w", format=tarfile.USTAR_FORMAT) as shard:
            for file in part:
                for suffix, data in {file.suffix: file.read_bytes(), **fields}.items():
                    member = tarfile.TarInfo(file.stem + suffix)
                    member.size = len(data)
                    shard.addfile(member, io.BytesIO(data))
