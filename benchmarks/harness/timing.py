"""Interleaved timing, so that a noisy spell falls on every contender alike."""

import time
from collections.abc import Callable, Mapping
from typing import TypedDict, TypeVar

import numpy as np

_SECONDS_PER_TURN = 0.05
# Longer than a scheduler tick, which is when a running thread's CPU time is counted.
_IDLE_SECONDS = 0.012

Name = TypeVar("Name")


class Timing(TypedDict):
    """Seconds per call: the median over rounds, and the quartiles."""

    median: float
    low: float
    high: float


def race(
    contenders: Mapping[Name, Callable[[], object]], rounds: int, always_twice: bool = False
) -> dict[Name, Timing]:
    """Time the contenders in turns. With one round, only call each once, to see that it runs."""
    if rounds == 1:
        return {name: summarise([_turn(call, 0)]) for name, call in contenders.items()}
    samples: dict[Name, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            wait_until_idle()
            seconds = _turn(call, 0)
            # A short call first puts the cache and the allocator in this contender's steady state.
            again = always_twice or seconds < _SECONDS_PER_TURN
            samples[name].append(_turn(call, _SECONDS_PER_TURN) if again else seconds)
    return {name: summarise(seconds) for name, seconds in samples.items()}


def wait_until_idle() -> None:
    """Wait for a runtime's threads to stop spinning, which would slow the next contender."""
    for _ in range(500):
        before = time.process_time()
        time.sleep(_IDLE_SECONDS)
        if time.process_time() - before < _IDLE_SECONDS / 10:
            return
    raise RuntimeError("a thread keeps spinning. Unset OMP_WAIT_POLICY and GOMP_SPINCOUNT.")


def _turn(call: Callable[[], object], seconds: float) -> float:
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or not calls:
        call()
        calls += 1
    return elapsed / calls


def summarise(seconds: list[float]) -> Timing:
    low, median, high = (float(f"{x:.5g}") for x in np.quantile(seconds, (0.25, 0.5, 0.75)))
    return Timing(median=median, low=low, high=high)
