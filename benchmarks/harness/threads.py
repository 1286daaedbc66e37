"""The ways to spread batches over cores."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple, TypeVar

import torch

from pylatent.common.threads import use_one_core
from pylatent.images.fit import Frames

T = TypeVar("T")


class Setting(NamedTuple):
    """`workers` batches at once on a thread each, or one at a time on `threads` threads."""

    batch: int
    workers: int = 1
    threads: int = 1

    def __str__(self) -> str:
        if self.workers > 1:
            return f"batch {self.batch}, one batch per core"
        return f"batch {self.batch}, {'intra-op' if self.threads > 1 else 'one thread'}"

    def split(self, frames: Frames) -> list[Frames]:
        return [frames[start : start + self.batch] for start in range(0, len(frames), self.batch)]


@cache
def pool(workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, initializer=use_one_core)


def in_batches(step: Callable[[Frames], T], setting: Setting) -> Callable[[Frames], list[T]]:
    """Return a function that runs `step` on batches of its frames, as `setting` says."""
    spread = pool(setting.workers).map if setting.workers > 1 else map
    return lambda frames: list(spread(step, setting.split(frames)))


def in_torch_batches(step: Callable[[Frames], T], setting: Setting) -> Callable[[Frames], list[T]]:
    """Like `in_batches`. One thread is a thread apart, as setting torch's count empties caches."""
    run = in_batches(step, setting)
    if setting.workers == setting.threads == 1 < torch.get_num_threads():
        return lambda frames: pool(1).submit(run, frames).result()
    return run
