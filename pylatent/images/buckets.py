"""The options of aspect-ratio buckets. csrc/image/rule.cpp chooses each image's bucket."""

import operator
from typing import NamedTuple

from ..errors import PylatentError

_MAX_SIDE = 32768
_STEP = 64


class Buckets(NamedTuple):
    """The shapes that images may come to. They have at most the area of the rule's size."""

    bucket_step: int  # each side is a multiple of it
    min_side: int
    max_side: int
    upscale: bool  # without it, images are only shrunk and cropped, and the sides have no limits


BUCKET_OPTIONS = Buckets._fields


def usual_step(multiple: int) -> int:
    """Return the default step for a network whose sides must be multiples of this."""
    return max(_STEP // multiple, 1) * multiple


def find_buckets(
    height: int,
    width: int,
    step: int | None,
    min_side: int | None,
    max_side: int | None,
    upscale: bool | None,
) -> Buckets:
    """Check the options, and fill in those that are None.

    The defaults are those of kohya's sd-scripts, and widen for sizes up to 256 or over 512.
    """
    short, long = sorted((height, width))
    for name, value in zip(BUCKET_OPTIONS, (step, min_side, max_side), strict=False):
        if value is not None and not 0 < operator.index(value) <= _MAX_SIDE:
            raise PylatentError(f"`{name}` is {value}. Use from 1 to {_MAX_SIDE:,} pixels.")
    if (step := int(step or _STEP)) > short:
        raise PylatentError(
            f"`bucket_step` is {step}, which is more than the size of {height}x{width}. "
            "Use a smaller one."
        )
    if not (upscale := upscale is None or bool(upscale)) and (min_side or max_side):
        raise PylatentError(
            f"`{'min_side' if min_side else 'max_side'}`: does nothing with `upscale=False`, "
            "where each image's own size decides. Leave it out."
        )
    least = max(int(min_side or (256 if short > 256 else short // 2)) // step, 1) * step
    most = -(-int(max_side or max(1024, 2 * long)) // step) * step
    if least > short or most < long:
        raise PylatentError(
            f"`size` is {height}x{width}, but the buckets' sides are from {least} to {most}. "
            "Set `min_side` and `max_side` around the size."
        )
    return Buckets(step, least, most, upscale)
