"""A `Preprocess` over a whole epoch, with the checks, constants and draws made once.

Each batch empties the core's cache, so the Python between two batches is slow, and is kept short.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from ..common.rows import Int64s
from .backends import BACKENDS, resolve_backend
from .call import Job
from .checks import to_device
from .constants import channel_constants
from .draws import draw
from .memory import new_result
from .transform import Preprocess

# In a loop, malloc hands even results of this size back to the system every few batches.
_RECYCLE_FROM = 1 << 20


def over_batches(
    transform: Preprocess,
    batches: Iterable[torch.Tensor],
    ids: Sequence[Int64s],
    epoch: int,
    frame_shape: Sequence[int],
    device: torch.device,
) -> Iterator[torch.Tensor]:
    """Each batch must be uint8 (len(its ids), *frame_shape) on `device`: that is not checked."""
    sizes = list(map(len, ids))
    constants = channel_constants(
        transform.mean, transform.std, transform.max_value or 255.0, transform.fill,
        (sizes[0], *frame_shape),
    )  # fmt: skip
    run = BACKENDS[resolve_backend(transform.backend, device)]
    draws: list[Sequence[torch.Tensor | None]] = [[None] * len(ids)] * 3
    if any(transform.augments):
        all_ids, (height, width, _) = torch.from_numpy(np.concatenate(ids)), frame_shape
        drawn = draw(all_ids, height, width, epoch, transform.seed, transform.augmentation)
        draws = [
            to_device(values, device).split(sizes) if wanted else none
            for values, wanted, none in zip(drawn, transform.augments, draws, strict=True)
        ]
    dtype, channels_last = transform.dtype, transform.channels_last
    for images, boxes, shifts, flips in zip(batches, *draws, strict=True):
        out = new_result(images, dtype, device, channels_last, _RECYCLE_FROM)
        run(Job(images, constants, boxes, shifts, flips, channels_last), out)
        yield out
