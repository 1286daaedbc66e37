"""Spreading work that releases the GIL over as many threads as torch uses."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")

_NAME = "pylatent-core"
# Runs of items for each thread: enough to even out unequal items, few enough to cost nothing.
_RUNS = 4
# An error or Ctrl-C waits for the runs that have begun.
_MAX_RUN = 32


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, _NAME)


os.register_at_fork(after_in_child=_pool.cache_clear)  # a child has none of its parent's threads


def on_every_core(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`map`, in order. Callers share one pool, and a call from inside it runs in place."""
    threads = torch.get_num_threads()
    if threads == 1 or len(items) < 2 or threading.current_thread().name.startswith(_NAME):
        return [function(item) for item in items]
    step = min(-(-len(items) // (threads * _RUNS)), _MAX_RUN)
    runs = _pool(threads).map(
        lambda start: [function(item) for item in items[start : start + step]],
        range(0, len(items), step),
    )
    return [result for run in runs for result in run]
