"""From mean, std and fill to the kernels' float32 offset, gain and fill."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt

from ..common.tensors import PerChannel


class _ChannelMismatch(Exception):
    pass


def channel_constants(
    mean: PerChannel,
    std: PerChannel,
    max_value: float,
    fill: PerChannel | str,
    shape: Sequence[int],
) -> bytes:
    """Return offset, gain and fill as the bytes of float32 (3, C), for images of this shape."""
    try:
        return _constants(hashable(mean), hashable(std), max_value, hashable(fill), int(shape[-1]))
    except _ChannelMismatch as mismatch:
        raise ValueError(
            f"preprocess: {mismatch}, but images of shape {tuple(shape)} have {shape[-1]} "
            "channels. The layout must be (N, H, W, C); for channel-first images pass "
            "images.permute(0, 2, 3, 1)"
        ) from None
    except TypeError:
        raise TypeError(
            "preprocess: mean, std and fill must each be a number or one number a channel, and "
            f"max_value a number; got {mean!r}, {std!r}, {fill!r} and {max_value!r}"
        ) from None


def hashable(values: Any) -> Any:
    """Convert a list, array or tensor to a tuple. A single value stays as it is."""
    if hasattr(values, "tolist"):
        values = (values.ravel() if values.ndim > 1 else values).tolist()
    return tuple(values) if isinstance(values, list) else values


@lru_cache(maxsize=256)  # working them out costs more than converting a frame
def _constants(mean: Any, std: Any, max_value: float, fill: Any, channels: int) -> bytes:
    if not 0 < max_value < np.inf:
        raise ValueError(f"preprocess: max_value must be positive and finite, got {max_value}")
    with np.errstate(all="ignore"):
        offset = _per_channel("mean", mean, channels) * max_value
        gain = 1 / (_per_channel("std", std, channels) * max_value)
        colour = offset if fill == "mean" else _per_channel("fill", fill, channels)
        constants = np.array([offset, gain, colour], np.float32)
    finite = [np.isfinite(row).all() for row in constants]
    if not (finite[1] and constants[1].all()):
        raise ValueError(f"preprocess: std must be non-zero and finite in float32, got {std}")
    if not all(finite):
        name, value = ("fill", fill) if finite[0] else ("mean", mean)
        raise ValueError(f"preprocess: {name} must be finite in float32, got {value}")
    return constants.tobytes()


def _per_channel(name: str, values: Any, channels: int) -> npt.NDArray[np.float64]:
    if isinstance(values, str):
        raise ValueError(f'preprocess: {name} must be numbers (fill may be "mean"), got {values!r}')
    numbers = [float(value) for value in (values if isinstance(values, tuple) else (values,))]
    if len(numbers) not in (1, channels):
        raise _ChannelMismatch(f"{name} has {len(numbers)} values")
    return np.broadcast_to(np.array(numbers), channels)
