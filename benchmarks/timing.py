"""Interleaved timing, so that a noisy spell falls on every contender alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypedDict

_SECONDS_A_TURN = 0.05


class Timing(TypedDict):
    """Seconds a call: the median over rounds, and the quartiles."""

    median: float
    low: float
    high: float


def race(
    contenders: Mapping[str, Callable[[], object]], rounds: int, warm_up: bool = True
) -> dict[str, Timing]:
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            if warm_up:  # puts the cache and the allocator in this contender's steady state
                call()
            samples[name].append(_turn(call, _SECONDS_A_TURN))
    timings = {}
    for name, seconds in samples.items():
        low, median, high = statistics.quantiles(seconds, method="inclusive")
        timings[name] = Timing(median=median, low=low, high=high)
    return timings


def _turn(call: Callable[[], object], seconds: float) -> float:
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or not calls:
        call()
        calls += 1
    return elapsed / calls
