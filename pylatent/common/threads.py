"""Running work on threads, and steering how many threads torch uses."""

import operator
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Self, TypeVar, cast

import torch

from .. import _cpu

T = TypeVar("T")
R = TypeVar("R")

# Slices of the items for each thread: enough to even out unequal items, few enough to cost nothing.
_SLICES_PER_THREAD = 4
# An error or Ctrl-C waits for the slices that have begun.
_MAX_SLICE = 32
_MAP_THREAD = "pylatent-map"
_END = object()
_own = threading.local()  # on a stage's thread, `unwanted` is set once no one awaits its results


class Stages:
    """Runs the stages of a pipeline on threads, each a bounded way ahead of the next.

    Leaving the `with` block drops the work that has not begun, and waits for the rest, which
    `cancellation_check` can cut short.
    """

    def __init__(self) -> None:
        self._pools: dict[ThreadPoolExecutor, threading.Event] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # All are cancelled before any is awaited, since one stage may be waiting for another.
        for wait in False, True:
            for pool, unwanted in self._pools.items():
                unwanted.set()
                pool.shutdown(wait, cancel_futures=True)

    def prefetch(self, items: Iterable[T], depth: int) -> Iterator[T]:
        """Iterate over `items` on a thread that starts now and keeps `depth` of them ready."""
        pool, source = self._new_pool(1), iter(items)
        unwanted = self._pools[pool]

        def submit() -> Future[object]:
            return pool.submit(next, source, _END)

        def results(pending: deque[Future[object]]) -> Iterator[T]:
            try:
                while (item := pending.popleft().result()) is not _END:
                    pending.append(submit())
                    yield cast(T, item)
            finally:
                unwanted.set()

        return results(deque(submit() for _ in range(depth)))

    def poll(self, items: Iterable[T], seconds: float) -> Iterator[T | None]:
        """Iterate over `items` one ahead, on a thread, and yield None after each wait that long."""
        pool, source = self._new_pool(1), iter(items)
        pending = pool.submit(next, source, _END)
        while True:
            if not futures.wait([pending], seconds).done:
                yield None
            elif (item := pending.result()) is _END:
                return
            else:
                pending = pool.submit(next, source, _END)
                yield cast(T, item)

    def ordered_map(
        self,
        function: Callable[[T], R],
        items: Iterable[T],
        threads: int,
        depth: int,
        initializer: Callable[[], None] | None = None,
        is_quick: Callable[[T], bool] | None = None,
    ) -> Iterator[R]:
        """Like `map`, on `threads` threads, with `depth` items under way or ready.

        Results are not held up while `items` waits for its next one. An item that `is_quick` is
        not worth waking a thread for, so the thread that iterates over `items` maps it.
        """
        pool = self._new_pool(threads, initializer)

        def start(item: T) -> Callable[[], R]:
            if is_quick and is_quick(item):
                result = function(item)
                return lambda: result
            return pool.submit(function, item).result

        return map(operator.call, self.prefetch(map(start, items), depth))

    def _new_pool(
        self, threads: int, initializer: Callable[[], None] | None = None
    ) -> ThreadPoolExecutor:
        name = _MAP_THREAD if threads > 1 else "pylatent-stage"
        unwanted = threading.Event()

        def start() -> None:
            _own.unwanted = unwanted
            if initializer:
                initializer()

        pool = ThreadPoolExecutor(threads, name, start)
        self._pools[pool] = unwanted
        return pool


def cancellation_check() -> Callable[[], None]:
    """Return a function that raises once the stage that the caller works for has been abandoned."""
    unwanted = getattr(_own, "unwanted", None)

    def check() -> None:
        if unwanted and unwanted.is_set():
            raise CancelledError

    return check


@cache
def _shared_pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, _MAP_THREAD)


os.register_at_fork(after_in_child=_shared_pool.cache_clear)  # a child has none of the threads


def usable_threads() -> int:
    """Return torch's thread count, or 1 on a thread that is already one of several in a map."""
    return 1 if threading.current_thread().name.startswith(_MAP_THREAD) else torch.get_num_threads()


def parallel_map(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Map a function that releases the GIL over the usable threads, in order."""
    if len(items) < 2 or (threads := usable_threads()) == 1:
        return [function(item) for item in items]
    step = min(-(-len(items) // (threads * _SLICES_PER_THREAD)), _MAX_SLICE)
    slices = _shared_pool(threads).map(
        lambda start: [function(item) for item in items[start : start + step]],
        range(0, len(items), step),
    )
    return [result for results in slices for result in results]


# torch.set_num_threads sets the caller's count and also the one that new threads start with.
_default_count = threading.Lock()


def use_one_core() -> None:
    """Make torch use one core in the calling thread, and in no other."""
    with _default_count:
        default = torch.get_num_threads()  # a thread's first call adopts the default
        torch.set_num_threads(1)
        restorer = threading.Thread(target=torch.set_num_threads, args=(default,))
        restorer.start()
        restorer.join()


def call_on_one_core(function: Callable[[], R]) -> R:
    """Run brief torch work on a new thread. Split over the cores, it would leave them spinning."""
    with ThreadPoolExecutor(1, "pylatent-one-core", use_one_core) as thread:
        return thread.submit(function).result()


@contextmanager
def serial_if_forked() -> Iterator[None]:
    """Keep torch on one thread in a forked child, where its parent's pool would hang it."""
    threads = torch.get_num_threads() if _cpu.forked() else 1
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)
