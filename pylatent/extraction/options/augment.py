"""Augmented views of each image, which depend on nothing but the seed and the image's id."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ...errors import PylatentError
from ...images.fit import Frames
from ...kernels import id_numbers, preprocess
from ...kernels.draws import Augmentation, draw
from ...models import InputSpec

MAX_VIEWS = 256
_NAMES = ("mirror", "cutout", "mirror+cutout", "random")  # the last: cutout, mirrored half the time


@dataclass(frozen=True)
class Views:
    """The augmentations that are encoded for each image."""

    names: tuple[str, ...]  # the first is "plain"
    cutout: int
    seed: int

    def apply(self, frames: Frames, ids: Sequence[str]) -> Frames:
        """Turn (N, H, W, C) into (N * views, H, W, C), with each image's views together."""
        count, height, width, channels = frames.shape
        views = np.empty((count, len(self.names), height, width, channels), frames.dtype)
        numbers, square = id_numbers(ids), Augmentation(self.cutout, 1.0, False, 0)
        for number, name in enumerate(self.names):
            if name == "plain":
                views[:, number] = frames
                continue
            boxes, _, coin = draw(numbers, height, width, number, self.seed, square)
            flips = coin if name == "random" else torch.full_like(coin, "mirror" in name)
            # With a mean of 0 and a maximum of 1, the kernel's floats are the pixels themselves.
            view = preprocess(
                frames,
                mean=(0.0,) * channels,
                max_value=1,
                boxes=None if name == "mirror" else boxes,
                flips=flips,
                memory_format=torch.channels_last,
            )
            views[:, number] = view.permute(0, 2, 3, 1).numpy()
        return views.reshape(-1, height, width, channels)


def find_views(
    wanted: int | str | Sequence[str] | None, cutout: int | None, seed: int, spec: InputSpec
) -> Views | None:
    """Parse `wanted`, which names the views that follow the plain image, or counts them all."""
    if wanted is None:
        if cutout is not None:
            raise PylatentError("`cutout`: does nothing by itself. Add `views='cutout'`.")
        return None
    text = ",".join(wanted) if isinstance(wanted, list | tuple) else str(wanted)
    names = text.lower().replace(" ", "").removeprefix("plain,").split(",")
    if text.isdecimal() and len(text) < 6 and int(text):
        names = ["random"] * (int(text) - 1)
    if len(names) >= MAX_VIEWS or not set(names) <= set(_NAMES):
        raise PylatentError(
            f"`views={text!r}`: is not understood. Give a count from 1 to {MAX_VIEWS}, or a list "
            f"with commas of: {', '.join(_NAMES)}."
        )
    side = min(spec.height, spec.width)
    cutout = max(side // 4, 1) if cutout is None else operator.index(cutout)
    if not 0 < cutout <= side:
        raise PylatentError(f"`cutout={cutout!r}`: does not fit. Give a side from 1 to {side}.")
    return Views(("plain", *names), cutout, operator.index(seed))
