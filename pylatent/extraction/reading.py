"""The read stage: a unit's frames as full batches that run across episode ends."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np

from ..errors import PylatentError
from ..fingerprint import content_hash, stamp
from ..fitting import Frames
from ..models import InputSpec
from ..store.shard import Piece
from ..store.tensors import Arrays
from .plan import Task, Unit
from .stopwatch import Stopwatch
from .threads import results_in_order

# How much of an input is read before its turn. The rest of a longer one is streamed when it comes.
_BYTES_AHEAD = 64 << 20


class Reading(NamedTuple):
    """How a task went. Its `rows` frames are in the batches even if it then failed."""

    task: Task
    rows: int
    outcome: Piece | str  # or why it failed
    side_arrays: Arrays


class Batch(NamedTuple):
    runs: list[Frames]


def read_inputs(
    units: Iterable[Unit], spec: InputSpec, pool: Executor, threads: int, timed: Stopwatch
) -> Iterator[Frames | Reading]:
    """Each task's frames, then its reading, in order. Inputs are read side by side."""

    def read_ahead(tasks: list[Task]) -> tuple[list[Frames | Reading], Iterator[Frames | Reading]]:
        items, ready, size = _read_input(tasks, spec), [], 0
        with timed("read", shared_by=threads):
            while size < _BYTES_AHEAD and (item := next(items, None)) is not None:
                ready.append(item)
                size += item.nbytes if isinstance(item, np.ndarray) else 0
        return ready, items

    by_input = groupby(chain.from_iterable(units), lambda task: task.input)
    futures = (pool.submit(read_ahead, list(tasks)) for _, tasks in by_input)
    for ready, rest in results_in_order(futures, threads):
        while ready:
            yield ready.pop(0)
        while True:
            with timed("read"):
                item = next(rest, None)
            if item is None:
                break
            yield item


def _read_input(tasks: list[Task], spec: InputSpec) -> Iterator[Frames | Reading]:
    """The input stays open between its tasks, so a long compressed episode is inflated once."""
    one = tasks[0].input
    finished = rows = 0
    try:
        with one.naming_the_file():
            hashed = content_hash(one.file)
        with one.open(spec.fitting) as read:
            for task in tasks:
                for first in range(task.start, task.stop, one.frames_per_read):
                    frames = read(first, min(first + one.frames_per_read, task.stop))
                    rows += len(frames)
                    yield frames
                side_arrays = one.side_arrays() if task.start == 0 else {}
                with one.naming_the_file():
                    if stamp(one.file) != task.stamp:
                        raise one.refusal("changed during the run. Run the command again.")
                piece = Piece(
                    one.path, one.layout, task.start, task.stop, one.rows, *task.stamp, hashed
                )
                yield Reading(task, rows, piece, side_arrays)
                finished, rows = finished + 1, 0
    except PylatentError as error:
        for task in tasks[finished:]:
            yield Reading(task, rows, str(error), {})
            rows = 0


def batch_units(
    units: Iterable[Unit], items: Iterator[Frames | Reading], size: int
) -> Iterator[Batch | list[Reading]]:
    """For each unit its batches, then its readings. No pixel is copied."""
    for unit in units:
        readings: list[Reading] = []
        runs: list[Frames] = []
        room = size
        while len(readings) < len(unit):
            item = next(items)
            if isinstance(item, Reading):
                readings.append(item)
                continue
            while len(item):
                runs.append(item[:room])
                item, room = item[room:], room - len(runs[-1])
                if room == 0:
                    yield Batch(runs)
                    runs, room = [], size
        if runs:
            yield Batch(runs)
        yield readings
