"""What a user can say about how a source is read."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import PylatentError
from ..images.pixels import Range


@dataclass(frozen=True)
class Options:
    """The options of `open_dataset` that formats look at, parsed."""

    split: str | None = None
    subset: str | None = None
    key: str | None = None
    label_key: str | None = None
    layout: str | None = None
    pixel_range: Range | None = None
    folders: tuple[str, ...] | None = None

    def given(self) -> dict[str, Any]:
        """Return those that are set."""
        return {name: value for name, value in vars(self).items() if value is not None}


def parse_layout(layout: str) -> str:
    """Return the names of an array's axes in upper case."""
    axes = layout.upper()
    if len(set(axes)) != len(axes) or not set("HW") <= set(axes) <= set("NHWC"):
        raise PylatentError(
            f"layout is {layout!r}. Name each axis with one of N, H, W and C, as in NCHW or NHW."
        )
    return axes


def parse_folders(folders: str) -> tuple[str, ...]:
    """Return what each level of folders is, from the source down."""
    levels = tuple(level.strip() for level in folders.lower().strip("/").split("/"))
    if levels == ("none",):
        return ()
    named = [level for level in levels if level != "any"]
    if not named or len(set(named)) < len(named) or not set(named) <= {"split", "class"}:
        raise PylatentError(
            f"folders is {folders!r}. Name each level split, class or any, as in split/class; or "
            "say none."
        )
    return levels


def parse_range(given: str | Sequence[float]) -> Range:
    """Return the values of black and white."""
    try:
        parts = re.split(r",|(?<=\d)-", given) if isinstance(given, str) else given
        low, high = map(float, parts)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise PylatentError(
            f"pixel_range is {given!r}. Give the values of black and white, as in 0,255 or -1,1."
        )
    return low, high
