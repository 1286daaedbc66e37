"""Running a stage ahead of its consumer."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def thread_pool(
    stage: str, threads: int, initializer: Callable[[], None] | None = None
) -> Iterator[ThreadPoolExecutor]:
    """On the way out, work that has not begun is dropped, so that Ctrl-C is prompt."""
    pool = ThreadPoolExecutor(threads, f"pylatent-{stage}", initializer)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def results_in_order(futures: Iterable[Future[T]], ahead: int) -> Iterator[T]:
    """`futures` submits as it is iterated, and is kept `ahead` items in front."""
    futures = iter(futures)
    pending = deque(islice(futures, ahead))
    while pending:
        pending.extend(islice(futures, 1))
        yield pending.popleft().result()
