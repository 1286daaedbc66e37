"""The resize rule: how images are cropped, resized and converted to a model's input shape."""

import math
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from PIL import ImageColor

from .. import _cpu
from ..common.threads import parallel_map, usable_threads
from ..errors import PylatentError
from . import resize
from .buckets import BUCKET_OPTIONS, Buckets, find_buckets
from .crops import Crops

# (N, H, W, C), uint8 or float32, from 0 to their source's `max_value`.
Frames = npt.NDArray[Any]
Size = int | Sequence[int] | str  # as text, "256", "192x256" or "192,256"

Rule = tuple[int, int, int, int, int, float, bool, int, Buckets]  # as in csrc/image/rule.h

FITS = ("squash", "crop", "resize-crop", "top-left", "tf1", "resize-crop-floor", "adm", "buckets")
_DEFAULT_FILTERS = {"adm": "bicubic", "buckets": "lanczos"}
_WITHOUT_FRACTION = ("crop", "top-left", "adm", "buckets")
FILTERS = ("nearest", "box", "bilinear", "hamming", "bicubic", "lanczos")
CHANNEL_ORDERS = ("rgb", "bgr")
MAX_SIDE = 16384
MAX_PIXELS = _cpu.MAX_PIXELS  # of an image before or during fitting
_GROUP_BYTES = 256 << 10  # floats are fitted in groups that stay in a core's cache


class _Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    def crop(self, images: Frames) -> Frames:
        return images[:, self.top : self.top + self.height, self.left : self.left + self.width]


class _Steps(NamedTuple):
    """Every fit is a crop, a resize and a crop. csrc/image/rule.cpp works them out."""

    before: _Box
    size: tuple[int, int]
    after: _Box
    halvings: int  # by a box filter, before the resize
    problem: str  # "small" or "narrow" if the image is too much so, or else empty


@dataclass(frozen=True)
class Fitting:
    """A resize rule. A side or channel count of None is left as it is."""

    height: int | None = None
    width: int | None = None
    channels: int | None = None
    fit: str = "squash"
    resize: str = "bilinear"  # a Pillow filter
    # Resize to size / crop_fraction, and keep the centre. Some fits ignore it.
    crop_fraction: float = 1.0
    channel_order: str = "rgb"  # "bgr" reverses the channels
    # The colour that transparent image files are laid over. "none" drops their alpha.
    background: str = "white"
    # For "buckets", as in `Buckets`. None stands for the default.
    bucket_step: int | None = None
    min_side: int | None = None
    max_side: int | None = None
    upscale: bool | None = None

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
        if self.fit == "adm" and self.height != self.width:
            raise PylatentError(
                f"`size` is {self.height}x{self.width}, but `fit='adm'` gives squares. Give a side."
            )
        object.__setattr__(self, "background", _background_name(self.background))

    @cached_property
    def buckets(self) -> Buckets | None:
        """The bucket options with their defaults, if each image gets a shape of its own."""
        if self.fit != "buckets" or not (self.height and self.width):
            return None
        given = (getattr(self, name) for name in BUCKET_OPTIONS)
        return find_buckets(self.height, self.width, *given)

    @property
    def has_one_shape(self) -> bool:
        """Whether images of any size come to the same shape."""
        return self.height is not None and not self.buckets

    def at_full_size(self) -> "Fitting":
        """Return the rule itself, or in place of buckets one that gives exactly its size."""
        return self.overridden(fit="resize-crop") if self.buckets else self

    @cached_property
    def native(self) -> Rule:
        """The rule as the native code takes it."""
        shape = self.height or 0, self.width or 0, self.channels or 0
        names = FITS.index(self.fit), FILTERS.index(self.resize)
        is_bgr, buckets = self.channel_order == "bgr", self.buckets or Buckets(1, 1, 1, True)
        return *shape, *names, self.crop_fraction, is_bgr, resize.PASS_ORDER, buckets

    def overridden(self, **options: Any) -> "Fitting":
        """Return this rule with the user's options in place of its own. None changes nothing.

        `size` stands for `height` and `width`.
        """
        options = {name: value for name, value in options.items() if value is not None}
        if "size" in options:
            options["height"], options["width"] = parse_size(options.pop("size"))
        fit, unused = options.get("fit", self.fit), options.keys() & BUCKET_OPTIONS
        # Without a size or a fit, the rule is still to be combined with a model's.
        if unused and fit != "buckets" and (self.height or "fit" in options):
            raise PylatentError(
                f"`{min(unused)}`: does nothing with `fit={fit!r}`. Use `fit='buckets'`."
            )
        if fit != self.fit:  # these belong to the fit that is replaced
            own: dict[str, Any] = {
                "crop_fraction": 1.0,
                "resize": _DEFAULT_FILTERS.get(fit, self.resize),
            }
            options = own | dict.fromkeys(BUCKET_OPTIONS) | options
        rule = replace(self, **options)
        _ = rule.buckets  # which checks them
        if options.get("crop_fraction", 1) != 1 and rule.fit in _WITHOUT_FRACTION:
            raise PylatentError(
                f"`crop_fraction`: does nothing with `fit={rule.fit!r}`. Use `fit='resize-crop'`."
            )
        if options.get("crop_fraction", 1) > 1:
            raise PylatentError(
                f"`crop_fraction` is {rule.crop_fraction}. Use at most 1, as in 0.875."
            )
        return rule

    def check(self, shape: Sequence[int]) -> None:
        """Raise ValueError unless images of this (..., H, W, C) shape can be fitted."""
        rows, columns, channels = shape[-3:]
        wanted = self.channels or channels
        if (channels != wanted and {channels, wanted} != {1, 3}) or 0 in shape[-3:]:
            raise ValueError(
                f"the images have shape {tuple(shape)}, but the model takes (N, H, W, C) with "
                f"C = {wanted}{', channels last' if rows in (1, 3, wanted) else ''}"
            )
        _, _, after, _, problem = self._steps(rows, columns)
        if problem:
            raise ValueError(
                f"an image of {rows}x{columns} is too {problem} to be fitted to "
                f"{after.height}x{after.width} by {self.fit}"
            )

    def shape_of(self, shape: Sequence[int]) -> tuple[int, int, int]:
        """Return the (H, W, C) that images of this (..., H, W, C) shape are fitted to."""
        channels = self.channels or shape[-1]
        if self.buckets and shape[-3] and shape[-2]:
            return *self._steps(*shape[-3:-1]).after[2:], channels
        return self.height or shape[-3], self.width or shape[-2], channels

    def crop_top_left(self, rows: int, columns: int, mirrored: bool = False) -> tuple[int, int]:
        """Return where the kept part of an image of this size starts, in resized pixels.

        `mirrored` gives the place of that same part in the image's mirror image.
        """
        before, (height, width), after, *_ = self._steps(rows, columns)
        if mirrored:
            before = before._replace(left=columns - before.left - before.width)
            after = after._replace(left=width - after.left - after.width)
        return (
            after.top + round(before.top * height / before.height),
            after.left + round(before.left * width / before.width),
        )

    def changes(self, shape: Sequence[int]) -> bool:
        """Return whether `apply` changes images of this shape at all."""
        full = _Box(0, 0, *shape[-3:-1])
        return (
            self._steps(*shape[-3:-1]) != (full, full[2:], full, 0, "")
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

    def apply(
        self, images: Frames, max_value: float | None = None, crops: Crops | None = None
    ) -> Frames:
        """Fit (N, H, W, C) images; may return a view. `max_value` is 255 or 1 by default.

        Random `crops` need a rule that has a size and that squashes.
        """
        white = max_value or (255.0 if images.dtype == np.uint8 else 1.0)
        shape = self.shape_of(images.shape)
        if not len(images):
            return np.empty((0, *shape), self.dtype_of(images.dtype, False, white))
        self.check(images.shape)
        before, size, after, *_ = self._steps(*images.shape[1:3])
        resized = size != before[2:] or crops is not None
        dtype = self.dtype_of(images.dtype, resized, white)
        ordered = images[..., ::-1] if self.channel_order == "bgr" else images
        if not resized and images.shape[3] == shape[2]:
            return after.crop(before.crop(ordered)).astype(dtype, copy=False)
        fitted = np.empty((len(images), *shape), dtype)
        if dtype == np.uint8:
            options = crops, fitted, resize.instruction_set, usable_threads()
            _cpu.fit_images(images, self.native, *options)
            return fitted
        step = 1 if crops else max(1, _GROUP_BYTES // max(images[0].nbytes, fitted[0].nbytes))

        def fit_group(start: int) -> None:
            group = crops.cut(ordered, start) if crops else ordered[start : start + step]
            fitted[start : start + step] = self._to_floats(group, white)

        parallel_map(fit_group, range(0, len(images), step))
        return fitted

    def _to_floats(self, images: Frames, white: float) -> Frames:
        before, size, after, halvings, _ = self._steps(*images.shape[1:3])
        images = before.crop(images)
        if self.fit != "tf1" or images.dtype != np.uint8:
            images = images.astype(np.float32, copy=False)
        if self.channels == 1 < images.shape[3]:
            images = resize.to_grey(images)
        if self.fit == "tf1":
            return after.crop(resize.resize_as_tf1(images, *size))
        for _ in range(halvings):
            images = resize.resize_floats(images, images.shape[1] // 2, images.shape[2] // 2, "box")
        images = after.crop(resize.resize_floats(images, *size, self.resize))
        overshoots = self.resize in ("bicubic", "lanczos")
        return images.clip(0, white) if overshoots else images

    def _steps(self, rows: int, columns: int) -> _Steps:
        return _steps_for(self.native, rows, columns)


@lru_cache(1024)
def _steps_for(rule: Rule, rows: int, columns: int) -> _Steps:
    before, size, after, halvings, problem = _cpu.fit_steps(rule, rows, columns)
    return _Steps(_Box(*before), size, _Box(*after), halvings, ("", "small", "narrow")[problem])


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
