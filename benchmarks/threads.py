"""The ways to spread batches over cores."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple, TypeVar

import torch

from pylatent.fitting import Frames
from pylatent.kernels.threads import use_one_core

T = TypeVar("T")


class Setting(NamedTuple):
    """`workers` batches at once on a thread each, or one at a time on `threads` threads."""

    batch: int
    workers: int = 1
    threads: int = 1

    def __str__(self) -> str:
        if self.workers > 1:
            return f"batch {self.batch}, a thread a core"
        return f"batch {self.batch}, {'intra-op' if self.threads > 1 else 'one thread'}"

    def split(self, frames: Frames) -> list[Frames]:
        return [frames[start : start + self.batch] for start in range(0, len(frames), self.batch)]


@cache
def pool(workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, initializer=use_one_core)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def in_batches(step: Callable[[Frames], T], setting: Setting) -> Callable[[Frames], list[T]]:
    def run(frames: Frames) -> list[T]:
        if setting.workers > 1:
            return list(pool(setting.workers).map(step, setting.split(frames)))
        with torch_threads(setting.threads):
            return list(map(step, setting.split(frames)))

    return run
