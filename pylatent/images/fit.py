"""The resize rule: how images are cropped, resized and converted to a model's input shape."""

import math
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from PIL import Image, ImageColor

from ..common.threads import parallel_map
from ..errors import PylatentError
from .resize import resize_as_pillow, resize_as_tf1, resize_image, to_grey

# (N, H, W, C), uint8 or float32, from 0 to their source's `max_value`.
Frames = npt.NDArray[Any]
Size = int | Sequence[int] | str  # as text, "256", "192x256" or "192,256"

FITS = ("squash", "crop", "resize-crop", "top-left", "tf1")
FILTERS = ("nearest", "box", "bilinear", "hamming", "bicubic", "lanczos")
CHANNEL_ORDERS = ("rgb", "bgr")
MAX_SIDE = 16384
MAX_PIXELS = 1 << 27  # of an image before or during fitting
_GROUP_BYTES = 256 << 10  # images are fitted in groups that stay in a core's cache


class _Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    def crop(self, images: Frames) -> Frames:
        return images[:, self.top : self.top + self.height, self.left : self.left + self.width]


class _Steps(NamedTuple):
    """Every fit is a crop, a resize and a crop."""

    before: _Box
    size: tuple[int, int]
    after: _Box


@dataclass(frozen=True)
class Fitting:
    """A resize rule. A side or channel count of None is left as it is."""

    height: int | None = None
    width: int | None = None
    channels: int | None = None
    fit: str = "squash"
    resize: str = "bilinear"  # a Pillow filter
    # Resize to size / crop_fraction, and keep the centre. "crop" and "top-left" ignore it.
    crop_fraction: float = 1.0
    channel_order: str = "rgb"  # "bgr" reverses the channels
    # The colour that transparent image files are laid over. "none" drops their alpha.
    background: str = "white"

    def __post_init__(self) -> None:
        for name, choices in ("fit", FITS), ("resize", FILTERS), ("channel_order", CHANNEL_ORDERS):
            if (value := getattr(self, name)) not in choices:
                raise PylatentError(f"`{name}` is {value!r}. Use one of {', '.join(choices)}.")
        if not all(side is None or 0 < side <= MAX_SIDE for side in (self.height, self.width)):
            raise PylatentError(
                f"`size` is {self.height}x{self.width}. Use sides from 1 to {MAX_SIDE:,}."
            )
        if self.channels is not None and self.channels < 1:
            raise PylatentError(f"`channels` is {self.channels}. Use 1 for grey, or 3 for colour.")
        if not 0 < self.crop_fraction < math.inf:
            raise PylatentError(f"`crop_fraction` is {self.crop_fraction}. Use a positive number.")
        object.__setattr__(self, "background", _background_name(self.background))

    def overridden(self, **options: Any) -> "Fitting":
        """Return this rule with the user's options in place of its own. None changes nothing.

        `size` stands for `height` and `width`.
        """
        options = {name: value for name, value in options.items() if value is not None}
        if "size" in options:
            options["height"], options["width"] = parse_size(options.pop("size"))
        if options.get("fit", self.fit) != self.fit:
            options.setdefault("crop_fraction", 1.0)  # it belongs to the fit that is replaced
        return replace(self, **options)

    def check(self, shape: Sequence[int]) -> None:
        """Raise ValueError unless images of this (..., H, W, C) shape can be fitted."""
        rows, columns, channels = shape[-3:]
        wanted = self.channels or channels
        if (channels != wanted and {channels, wanted} != {1, 3}) or 0 in shape[-3:]:
            raise ValueError(
                f"the images have shape {tuple(shape)}, but the model takes (N, H, W, C) with "
                f"C = {wanted}{', channels last' if rows in (1, 3, wanted) else ''}"
            )
        before, size, after = self._steps(rows, columns)
        too_small = before.height > rows or before.width > columns or min(after) < 0
        if too_small or math.prod(size) > max(MAX_PIXELS, rows * columns):
            raise ValueError(
                f"an image of {rows}x{columns} is too {'small' if too_small else 'narrow'} to be "
                f"fitted to {after.height}x{after.width} by {self.fit}"
            )

    def shape_of(self, shape: Sequence[int]) -> tuple[int, int, int]:
        """Return the (H, W, C) that images of this (..., H, W, C) shape are fitted to."""
        return self.height or shape[-3], self.width or shape[-2], self.channels or shape[-1]

    def changes(self, shape: Sequence[int]) -> bool:
        """Return whether `apply` changes images of this shape at all."""
        full = _Box(0, 0, *shape[-3:-1])
        return (
            self._steps(*shape[-3:-1]) != (full, full[2:], full)
            or self.channels not in (None, shape[-1])
            or self.channel_order != "rgb"
            or self.fit == "tf1"
        )

    def dtype_of(self, dtype: npt.DTypeLike, resized: bool, max_value: float) -> np.dtype[Any]:
        """Return the output dtype: float32 for floats, "tf1" and resized 0/1 masks, or uint8."""
        exact = np.dtype(dtype) != np.uint8 or self.fit == "tf1" or (resized and max_value < 255)
        return np.dtype(np.float32 if exact else np.uint8)

    def resizes(self, shape: Sequence[int]) -> bool:
        """Return whether images of this shape are resampled, and not only cropped."""
        steps = self._steps(*shape[-3:-1])
        return steps.size != steps.before[2:]

    def apply(self, images: Frames, max_value: float | None = None) -> Frames:
        """Fit (N, H, W, C) images; may return a view. `max_value` is 255 or 1 by default."""
        if self.channel_order == "bgr":
            images = images[..., ::-1]
        white = max_value or (255.0 if images.dtype == np.uint8 else 1.0)
        shape = self.shape_of(images.shape)
        if not len(images):
            return np.empty((0, *shape), self.dtype_of(images.dtype, False, white))
        self.check(images.shape)
        before, size, after = self._steps(*images.shape[1:3])
        resized = size != before[2:]
        dtype = self.dtype_of(images.dtype, resized, white)
        images = before.crop(images)
        if not resized and images.shape[3] == shape[2]:
            return after.crop(images).astype(dtype, copy=False)
        fitted = np.empty((len(images), *shape), dtype)
        step = max(1, _GROUP_BYTES // max(images[0].nbytes, fitted[0].nbytes))

        def fit_group(start: int) -> None:
            group = images[start : start + step]
            if self.fit != "tf1" or group.dtype != np.uint8:
                group = group.astype(dtype, copy=False)
            if shape[2] < group.shape[3]:
                group = to_grey(group)
            if self.fit == "tf1":
                group = resize_as_tf1(group, *size)
            else:
                group = resize_as_pillow(group, *size, self.resize)
                if dtype != np.uint8 and self.resize in ("bicubic", "lanczos"):  # they overshoot
                    group = group.clip(0, white)
            fitted[start : start + step] = after.crop(group)

        parallel_map(fit_group, range(0, len(images), step))
        return fitted

    def apply_to_image(self, image: Image.Image) -> Frames:
        """Fit one Pillow image of mode L or RGB as `apply` would, but faster."""
        if self.fit == "tf1" or self.channel_order != "rgb":
            pixels = np.asarray(image).reshape(1, image.height, image.width, -1)
            return np.asarray(self.apply(pixels)[0])
        before, size, after = _checked_steps(self, (image.height, image.width, len(image.mode)))
        if self.channels == 1 and image.mode != "L":
            image = image.convert("L")
        if before[2:] != image.size[::-1]:
            top, left, height, width = before
            image = image.crop((left, top, left + width, top + height))
        pixels = after.crop(resize_image(image, *size, self.resize))[0]
        return np.asarray(pixels.repeat(3, 2) if pixels.shape[2] < (self.channels or 0) else pixels)

    def _steps(self, rows: int, columns: int) -> _Steps:
        height, width = target = self.height or rows, self.width or columns
        full, corner = _Box(0, 0, rows, columns), _Box(0, 0, height, width)
        if self.height is None and self.width is None:
            return _Steps(full, target, full)
        if self.fit == "top-left":
            return _Steps(corner, target, corner)
        if self.fit == "crop":
            scale = min(rows / height, columns / width)
            inner = max(1, round(height * scale)), max(1, round(width * scale))
            return _Steps(_centred(inner, (rows, columns)), target, corner)
        tall, wide = size = int(height / self.crop_fraction), int(width / self.crop_fraction)
        if self.fit == "tf1":
            sides = np.array([rows, columns], np.float32)
            sides = np.ceil(sides * (np.array(size, np.float32) / sides).max())
            tall, wide = max(tall, int(sides[0])), max(wide, int(sides[1]))
            centre = _Box((tall - height) // 2, (wide - width) // 2, *target)
            return _Steps(full, (tall, wide), centre)
        if self.fit == "resize-crop" and tall == wide:  # torchvision truncates the long side
            short = min(rows, columns)
            size = int(tall * rows / short), int(wide * columns / short)
        elif self.fit == "resize-crop":  # and timm, for other targets, rounds it
            ratio = min(rows / tall, columns / wide)
            size = round(rows / ratio), round(columns / ratio)
        return _Steps(full, size, _centred(target, size))


def parse_size(size: Size) -> tuple[int, int]:
    """Return the height and width that one side, or a pair of them, stands for."""
    try:
        parts: Any = map(int, re.split("[xX,]", size)) if isinstance(size, str) else np.ravel(size)
        sides = [operator.index(side) for side in parts]
    except (TypeError, ValueError):
        sides = []
    if len(sides) not in (1, 2) or not all(1 <= side <= MAX_SIDE for side in sides):
        raise PylatentError(
            f"`size={size!r}`: must be one side, as in 64, or HEIGHTxWIDTH, as in 64x48. "
            f"Use sides from 1 to {MAX_SIDE:,}."
        )
    return sides[0], sides[-1]


def _background_name(colour: Any) -> str:
    """Return the canonical name of a background: "none", "white", "black" or "#rrggbb"."""
    if isinstance(colour, str) and colour.strip().lower() == "none":
        return "none"
    try:
        if not isinstance(colour, str):
            levels = [float(level) for level in colour]
        elif colour.count(",") == 2 and "(" not in colour:
            levels = [float(level) for level in colour.split(",")]
        else:
            levels = list(ImageColor.getrgb(colour.strip()))
    except (TypeError, ValueError):
        levels = []
    if levels[3:] not in ([], [255]) or len(levels) < 3 or not set(levels) <= set(range(256)):
        raise PylatentError(
            f"`background` is {colour!r}. Use none, or an opaque colour: a name such as white, "
            "#rrggbb, or R,G,B as whole numbers from 0 to 255."
        )
    code = "#" + bytes(map(int, levels[:3])).hex()
    return {"#ffffff": "white", "#000000": "black"}.get(code, code)


@lru_cache(1024)
def _checked_steps(fitting: Fitting, shape: tuple[int, int, int]) -> _Steps:
    fitting.check(shape)
    return fitting._steps(*shape[:2])


def _centred(inner: tuple[int, int], outer: tuple[int, int]) -> _Box:
    """Centre a box as torchvision's CenterCrop does, rounding a half to the even side."""
    return _Box(round((outer[0] - inner[0]) / 2), round((outer[1] - inner[1]) / 2), *inner)
