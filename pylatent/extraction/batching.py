"""Regrouping fitted frames into the encoder's batches, each of one shape."""

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ..common.rows import Int64s
from ..images.fit import Frames
from .units import OpenUnit

# A frame of a rare shape holds back the storing of all later rows, so it waits no longer than this.
_MAX_WAIT_SECONDS = 15.0
_MAX_DIVISOR = 8  # the last batches shrink to an eighth of a full one


class UnitFrames(NamedTuple):
    """Fitted frames of one shape, and their numbers in a unit. A row has a frame for each view."""

    unit: OpenUnit
    numbers: Int64s
    frames: Frames | None  # None after the unit's last


class Batch(NamedTuple):
    """Frames of one shape that are encoded together."""

    unit: OpenUnit
    numbers: Int64s
    frames: list[Frames]  # in parts, which only the encoder joins
    settled: int  # every frame before this one is in this batch or an earlier one, or has failed
    is_last: bool = False  # of its unit; it may be empty


class _Group:
    """The frames of one shape that wait for their batch to fill."""

    def __init__(self, first: int, size: int) -> None:
        self.first, self.size, self.since, self.count = first, size, time.monotonic(), 0
        self.numbers, self.parts = list[Int64s](), list[Frames]()


def regroup(
    decoded: Iterable[UnitFrames], size: int, cores: int = 1, total: int | None = None
) -> Iterator[Batch]:
    """Yield full batches, which run across inputs but not across units.

    If several `cores` take a batch each, the last batches are smaller, so that all end together.
    That needs the `total` of frames. Without it, each unit's last batch is split between the cores.
    """
    groups: dict[tuple[int, ...], _Group] = {}  # the oldest first
    taken = 0  # the number, in its unit, that follows the latest frame's
    grouped = 0  # frames, in all units

    def next_size() -> int:
        divisor = 1
        if cores > 1 and total is not None:
            while divisor < _MAX_DIVISOR and (total - grouped) * divisor < cores * size:
                divisor *= 2
        return max(size // divisor, 1)

    def batch_of(unit: OpenUnit, shape: tuple[int, ...]) -> Batch:
        group = groups.pop(shape)
        settled = next(iter(groups.values())).first if groups else taken
        return Batch(unit, np.concatenate(group.numbers), group.parts, settled)

    for unit, numbers, frames in decoded:
        if frames is None:
            batches = [batch_of(unit, shape) for shape in list(groups)]
            if total is None:
                batches = [x for batch in batches for x in _share_between_cores(batch, size, cores)]
            *others, last = batches or [Batch(unit, numbers, [], taken)]
            yield from (*others, last._replace(is_last=True))
            continue
        while len(frames):
            if (group := groups.get(shape := frames.shape[1:])) is None:
                group = groups[shape] = _Group(int(numbers[0]), next_size())
            count = min(group.size - group.count, len(frames))
            group.numbers.append(numbers[:count])
            group.parts.append(frames[:count])
            group.count += count
            grouped += count
            taken, numbers, frames = int(numbers[count - 1]) + 1, numbers[count:], frames[count:]
            if group.count == group.size:
                yield batch_of(unit, shape)
        for shape, group in list(groups.items()):
            is_passed = group.numbers[-1][-1] + 1 < taken
            if is_passed and time.monotonic() - group.since > _MAX_WAIT_SECONDS:
                yield batch_of(unit, shape)


def _share_between_cores(batch: Batch, size: int, cores: int) -> list[Batch]:
    """Split a batch evenly, into parts of no less than an eighth of the full `size`."""
    if (count := min(cores, len(batch.numbers), len(batch.numbers) * _MAX_DIVISOR // size)) < 2:
        return [batch]
    numbers = np.array_split(batch.numbers, count)
    frames = np.array_split(np.concatenate(batch.frames), count)
    return [
        Batch(batch.unit, own, [part], min(batch.settled, int(own[-1]) + 1))
        for own, part in zip(numbers, frames, strict=True)
    ]
