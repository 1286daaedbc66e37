"""A decoded frame as a player shows it: RGB, upright, and with square pixels."""

from fractions import Fraction
from typing import Any

import numpy as np

from ...errors import Ambiguous
from ..fit import MAX_SIDE, Frames

_HDR_TRANSFERS = {16: "PQ", 18: "HLG"}
_TO_SDR = "zscale=t=linear,tonemap=hable,zscale=p=bt709:t=bt709:m=bt709,format=yuv420p"


class ToRgb:
    """Converts one video's frames, by the colour matrix and range that each states."""

    def __init__(self, reformatter: Any, pixel_aspect: Fraction | None) -> None:
        self._reformatter, self._aspect = reformatter, pixel_aspect or 1
        self._matrix: list[int] | None = None

    def __call__(self, frame: Any) -> Frames:
        """Return (H, W, 3), which may be a strided view."""
        if self._matrix is None:
            self._matrix = _display_matrix(frame)
        if transfer := _HDR_TRANSFERS.get(frame.color_trc):
            raise _is_hdr(transfer)
        if not 0 < (width := round(frame.width * self._aspect)) <= MAX_SIDE:
            raise ValueError(f"its pixels' aspect ratio is {self._aspect}")
        # Bicubic is the ffmpeg command's filter.
        options = {"format": "rgb24", "interpolation": "BICUBIC", "threads": 1}
        image: Frames = self._reformatter.reformat(frame, width, **options).to_ndarray()
        a, b, c, d = self._matrix
        if abs(a) < abs(b):
            return image.swapaxes(0, 1)[:: np.sign(b), :: np.sign(c)]
        return image[:: np.sign(d), :: np.sign(a)]


def _display_matrix(frame: Any) -> list[int]:
    """Return [a, b, c, d], by which the pixel (x, y) is shown at (ax + cy, bx + dy)."""
    if any(kind.name.startswith("DOVI") for kind in frame.side_data):
        raise _is_hdr("Dolby Vision")
    if (found := frame.side_data.get("DISPLAYMATRIX")) is None:
        return [1, 0, 0, 1]
    a, b, _, c, d = np.frombuffer(found, np.int32)[:5].tolist()
    if not a * d - b * c:  # players ignore such a matrix
        return [1, 0, 0, 1]
    if 100 * min(abs(a), abs(b)) > max(abs(a), abs(b)):
        raise Ambiguous(
            f"is shown turned by {frame.rotation} degrees, which is no multiple of 90. Apply that "
            "with `ffmpeg -i FILE NEW.mp4`."
        )
    return [a, b, c, d]


def _is_hdr(kind: str) -> Ambiguous:
    return Ambiguous(
        f"is HDR ({kind}), which would look washed out as it is. Convert it with "
        f"`ffmpeg -i FILE -vf {_TO_SDR} NEW.mp4`, or leave it out with `exclude`."
    )
