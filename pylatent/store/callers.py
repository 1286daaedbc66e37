"""What a batch sampler must know of the loaders that draw from it, which only the stack tells.

A DataLoader's workers take batches before the training loop does, so a checkpoint would skip those.
accelerate deals a sampler's batches out to its processes, so one rank's share would be split again.
"""

import inspect
import traceback
from collections.abc import Callable
from typing import Any, cast


def _caller(name: str) -> dict[str, Any] | None:
    """Return the live attributes of the object whose class or method of that name is calling.

    Not the object itself, since a DataLoader's workers last as long as its iterator does.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if f"{frame.f_code.co_qualname}.".startswith(f"{name}."):
            return cast(dict[str, Any], vars(frame.f_locals["self"]))
    return None


def accelerate_processes() -> int | None:
    """Return how many processes accelerate deals the batches to, if it is asking for them."""
    shard = _caller("BatchSamplerShard")
    return shard["num_processes"] if shard else None


def is_accelerate_starting() -> bool:
    """Tell whether a loader that accelerate has prepared is starting a pass."""
    return _caller("DataLoaderShard.__iter__") is not None


def prefetch_counter() -> Callable[[], int]:
    """Return a function that counts the batches which the calling loaders hold back."""
    workers, prepared = _caller("_MultiProcessingDataLoaderIter"), _caller("DataLoaderShard")

    def count() -> int:
        in_workers: int = workers["_send_idx"] - workers["_num_yielded"] if workers else 0
        return in_workers + bool(prepared and not prepared["end_of_dataloader"])

    return count
