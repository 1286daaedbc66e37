"""Refusing channels-first images, which would pass for thin images of very many channels."""

from collections.abc import Sequence

import numpy as np

from .constants import plain
from .job import PerChannel


def looks_channels_first(shape: Sequence[int]) -> bool:
    """Return whether the last three axes are plainly a few channels, a height and a width."""
    if shape[-1] < 8:
        return False
    channels, side = shape[-3], min(shape[-2], shape[-1])
    # More than 4 channels are a stack of frames, as in (12, 84, 84).
    return (0 < channels <= 4 and side >= 8) or (0 < channels <= 16 and side >= 64)


def check_channels_last(shape: Sequence[int], mean: PerChannel) -> None:
    """Raise for a channels-first shape, unless a mean for each channel says that it is meant."""
    if looks_channels_first(shape) and np.size(plain(mean)) != shape[-1]:
        raise ValueError(
            f"preprocess: images of shape {tuple(shape)} look channels-first, but the layout must "
            "be (N, H, W, C) or (H, W, C). Pass images.movedim(-3, -1), or np.moveaxis(images, "
            f"-3, -1). If they do have {shape[-1]} channels, give one mean for each"
        )


def mean_for(shape: Sequence[int], mean: PerChannel) -> PerChannel:
    """Return `mean` in a form that `check_channels_last` accepts, for a shape known to be HWC."""
    if looks_channels_first(shape) and np.size(plain(mean)) == 1:
        return (float(np.ravel(plain(mean))[0]),) * shape[-1]
    return mean
