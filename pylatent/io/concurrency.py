"""Running work that mostly waits for storage, with several requests in flight."""

import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from .urls import Url

T = TypeVar("T")
R = TypeVar("R")

IN_FLIGHT = 32
_IN_FLIGHT_ON_DISK = 8
_own = threading.local()  # on a thread of `concurrently`, `in_flight` is its share of requests


def concurrently(
    function: Callable[[T], R], items: Collection[T], most: int = IN_FLIGHT
) -> list[R]:
    """Map a function that makes requests. Calls within calls share the limit on those in flight.

    Its threads end with it, so a fork between two calls loses nothing.
    """
    share = getattr(_own, "in_flight", IN_FLIGHT)
    if (threads := min(share, most, len(items))) < 2:
        return [function(item) for item in items]
    start_with = _own, "in_flight", share // threads
    pool = ThreadPoolExecutor(threads, "pylatent-request", setattr, start_with)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def most_in_flight(folder: object) -> int:
    """Return how many of a folder's files to read at once."""
    return IN_FLIGHT if isinstance(folder, Url) else _IN_FLIGHT_ON_DISK


def side_by_side(folder: object, *steps: Callable[[], Any]) -> list[Any]:
    """Return the results of steps whose order does not matter. On a disk they run in turn."""
    share = getattr(_own, "in_flight", IN_FLIGHT)

    def run(step: Callable[[], Any]) -> Any:
        _own.in_flight = share  # undivided, since most steps make one request
        return step()

    return concurrently(run, steps, IN_FLIGHT if isinstance(folder, Url) else 1)
