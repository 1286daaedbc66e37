"""Reading rows in any order, from inputs that are best read forwards."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch

from ..common.rows import Int64s, by_owner
from ..common.threads import parallel_map
from ..images.fit import Fitting, Frames

if TYPE_CHECKING:
    from .input import Input, ReadRows

T = TypeVar("T")

# Room for all of dSprites, SVHN or ImageNet 32.
CACHE_BYTES = 4 << 30
# Each map holds a file open, so it counts as this share of the cache.
_MAPS = 128


class Cache:
    """The files that were unpacked or mapped last. It has no lock, so a fork cannot hang on it."""

    def __init__(self) -> None:
        self._entries: dict[object, tuple[Any, int]] = {}  # the least recently used first

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, ()

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def mapped(self, key: object, map_file: Callable[[], T]) -> T:
        return self.get(key, CACHE_BYTES // _MAPS + 1, map_file)

    def get(self, key: object, size: int, load: Callable[[], T]) -> T:
        entry = self._entries.pop(key, None)
        if entry is None:
            held = list(self._entries.copy().items())
            excess = size + sum(taken for _, (_, taken) in held) - CACHE_BYTES
            while excess > 0 and held:
                oldest, (_, taken) = held.pop(0)
                self._entries.pop(oldest, None)
                excess -= taken
            entry = load(), size
        self._entries[key] = entry
        value: T = entry[0]
        return value


def gather(
    inputs: Sequence["Input"],
    starts: Int64s,
    numbers: Int64s,
    fitting: Fitting,
    cache: Cache | None,
) -> Frames:
    """At least one row. Without a cache, each input is passed through once and nothing is kept."""
    distinct, places, copies = np.unique(numbers, return_index=True, return_inverse=True)
    made: list[tuple[Frames, Input]] = []
    making = threading.Lock()

    def fill(work: tuple[int, Int64s, Int64s]) -> None:
        owner, among, rows = work
        one = inputs[owner]
        with _opened(one, len(rows), fitting, cache) as read:
            for start in range(0, len(rows), step := one.frames_per_read):
                some = read(rows[start : start + step], start + step >= len(rows))
                if some.shape[3] > 1 and some.strides[3] > some.strides[2] > 0:
                    some = np.stack(
                        list(np.moveaxis(some, 3, 0)), 3
                    )  # faster than one strided copy
                with making:
                    if not made:
                        made.append((np.empty((len(numbers), *some.shape[1:]), some.dtype), one))
                frames, first = made[0]
                if some.shape[1:] != frames.shape[1:]:
                    raise one.refusal(
                        f"its frames are {some.shape[1:]}, but those of {first.path} are "
                        f"{frames.shape[1:]}. Give a `size`, or read them separately."
                    )
                frames[places[among[start : start + step]]] = some

    groups = list(by_owner(distinct, starts))
    if len(groups) >= torch.get_num_threads() or inputs[groups[0][0]].is_single:
        parallel_map(fill, groups)
    else:  # each spreads its own work
        for group in groups:
            fill(group)
    frames = made[0][0]
    if len(distinct) < len(numbers):
        repeats = np.flatnonzero(places[copies] != np.arange(len(numbers)))
        frames[repeats] = frames[places[copies[repeats]]]
    return frames


def _opened(
    one: "Input", rows: int, fitting: Fitting, cache: Cache | None
) -> AbstractContextManager["ReadRows"]:
    # Reading all of an input wastes nothing, so it need not be kept.
    if cache is None or (rows == one.rows and one not in cache):
        return one.open_rows(fitting)
    if one not in cache:
        one.check_unchanged()
    read = one.at_random(fitting, cache)
    return nullcontext(read) if read else one.open_rows(fitting)
