"""What is to be done to each photo, and the checks that a library has done it."""

import io
import math
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from pylatent.images.fit import Frames

from ..harness.contest import SHORTCUTS
from .sources import as_jpeg

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
RESIZED, SIDE = 256, 224
_RAMP_BLUE = 200

Box = tuple[float, float, float, float]  # left, top, right and bottom


class Job(NamedTuple):
    """Resize a box of each photo to a square. `box` takes the photo's width and height."""

    side: int
    box: Callable[[int, int], Box]
    augments: bool = False  # also flips at random, and normalises to float32 NCHW

    def whole_box(self, width: int, height: int) -> list[int]:
        return [round(edge) for edge in self.box(width, height)]

    def crop(self, image: Frames) -> Frames:
        left, top, right, bottom = self.whole_box(image.shape[1], image.shape[0])
        return image[top:bottom, left:right]


def _resized(width: int, height: int) -> tuple[int, int, int, int]:
    """Return the size that torchvision's Resize gives, and the corner of its CenterCrop."""
    wide, tall = (int(RESIZED * side / min(width, height)) for side in (width, height))
    return wide, tall, round((wide - SIDE) / 2), round((tall - SIDE) / 2)


def _centre_box(width: int, height: int) -> Box:
    wide, tall, left, top = _resized(width, height)
    x, y = width / wide, height / tall
    return left * x, top * y, (left + SIDE) * x, (top + SIDE) * y


def _random_box(width: int, height: int) -> Box:
    """Draw a box as torchvision's RandomResizedCrop does, without the cost of its tensors."""
    for _ in range(10):
        area, ratio = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        wide, tall = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < wide <= width and 0 < tall <= height:
            left, top = random.randint(0, width - wide), random.randint(0, height - tall)
            return left, top, left + wide, top + tall
    return _centre_box(width, height)


def _full_box(width: int, height: int) -> Box:
    return 0, 0, width, height


CENTRE_CROP = Job(SIDE, _centre_box)
RANDOM_CROP = Job(SIDE, _random_box, augments=True)
SQUASH = Job(64, _full_box)


def reference(jpegs: Sequence[bytes], job: Job) -> Frames:
    """Do the centre crop or the squash in plain Pillow."""

    def fit(jpeg: bytes) -> Image.Image:
        image = Image.open(io.BytesIO(jpeg)).convert("RGB")
        wide, tall, left, top = _resized(*image.size) if job == CENTRE_CROP else (64, 64, 0, 0)
        image = image.resize((wide, tall), Image.Resampling.BILINEAR)
        return image.crop((left, top, left + job.side, top + job.side))

    return np.stack([np.asarray(fit(jpeg)) for jpeg in jpegs])


def check_pixels(name: str, images: Frames, expected: Frames) -> None:
    """Raise unless the images differ from Pillow's less than Pillow's do when moved by a pixel.

    Libraries round a crop's corners differently, and what that changes depends on the photos.
    """
    assert (images.dtype, images.shape) == (expected.dtype, expected.shape), name
    exact = expected.astype(np.int16)
    error = np.abs(images - exact).mean()
    allowed = np.abs(exact[:, 1:, 1:] - exact[:, :-1, :-1]).mean()
    allowed *= 2 if name.startswith(SHORTCUTS) else 1
    assert error <= allowed, f"{name} is {error:.1f} levels from Pillow, not {allowed:.1f} or less"


def antialiases(squash: Callable[[Sequence[Frames]], Frames]) -> bool:
    """Return whether a function that does `SQUASH` turns stripes of one pixel into grey."""
    stripes = Image.fromarray(np.tile(np.array([0, 255], np.uint8), (300, 170)))
    return bool(squash([np.frombuffer(bytearray(as_jpeg(stripes)), np.uint8)]).std() < 30)


def ramp() -> bytes:
    """Return a JPEG whose red is each pixel's column and whose green is its row."""
    rows, columns = np.indices((256, 256), np.uint8)
    pixels = np.dstack([columns, rows, np.full_like(rows, _RAMP_BLUE)])
    return as_jpeg(Image.fromarray(pixels), quality=95, subsampling="4:4:4")


def check_random_crops(name: str, images: Frames) -> None:
    """Read each crop and flip from 64 or more results for `ramp`, and check how they are spread."""
    assert (images.dtype.name, *images.shape[1:]) == ("float32", 3, SIDE, SIDE), name
    red, green, blue = (255 * (images[:, n] * STD[n] + MEAN[n]) for n in range(3))
    widths = (red[:, :, -1] - red[:, :, 0]).mean(1)  # negative where it is flipped
    heights = (green[:, -1] - green[:, 0]).mean(1)
    areas, ratios = abs(widths) * heights / 255**2, abs(widths) / heights
    checks = {
        "normalisation": abs(blue - _RAMP_BLUE).mean() < 2,
        "flips": 0.15 < (widths < 0).mean() < 0.85,
        "areas": 0.07 < areas.min() < 0.25 < areas.mean() < 0.65 < areas.max(),
        "aspect ratios": 0.7 < ratios.min() < 0.9 and 1.1 < ratios.max() < 1.43,
        "positions": green[:, 0].min() < 20 and green[:, 0, 0].max() > 60,
    }
    assert all(checks.values()), f"{name} has the wrong {[x for x in checks if not checks[x]]}"
