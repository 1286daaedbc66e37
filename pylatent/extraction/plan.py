"""Splitting the work that is left into units. A unit's result is one shard."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from ..datasets import Dataset, Input
from ..errors import PylatentError
from ..images.fit import Fitting
from ..io.files import Stamp
from ..store.shard import Piece
from .distributed.shares import Share
from .job import Failure, Job

# A kill loses at most two units a device, and a unit's latents stay in memory until it is written.
UNIT_ROWS = 8192
UNIT_BATCHES = 512
UNIT_BYTES = 128 << 20
UNIT_EPISODES = 1024


class Task(NamedTuple):
    """Rows [start, stop) of an input."""

    input: Input
    stamp: Stamp
    start: int
    stop: int
    content_hash: int | None  # if it is known from rows that are stored


Unit = list[Task]


class Plan(NamedTuple):
    tasks: list[Task]
    failures: list[Failure]

    @property
    def frames(self) -> int:
        return sum(task.stop - task.start for task in self.tasks)


def missing_work(dataset: Dataset, fitting: Fitting, stored: Iterable[Piece], share: Share) -> Plan:
    """Reads headers only, and none of an input that is stored whole."""
    pieces: dict[str, list[Piece]] = {}
    for piece in stored:
        pieces.setdefault(piece.path, []).append(piece)
    plan = Plan([], [])
    for position, one in enumerate(dataset.inputs):
        some = pieces.get(one.path, [])
        if some and sum(piece.rows for piece in some) == some[0].input_rows:
            continue
        if not share.may_own(position, len(dataset.inputs), one.is_single):
            continue
        try:
            if blocks := list(share.blocks(position, len(dataset.inputs), one.rows)):
                plan.tasks.extend(_tasks(one, fitting, some, blocks))
        except PylatentError as error:
            plan.failures.append(Failure.of(one, error))
    return plan


def _tasks(one: Input, fitting: Fitting, stored: list[Piece], blocks: list[range]) -> list[Task]:
    with one.naming_the_file():
        stamp = stored[0].stamp if stored else one.stamp()
    if one.rows == 0:
        return [Task(one, stamp, 0, 0, None)]
    one.check(fitting)
    if not stored:
        return [Task(one, stamp, block.start, block.stop, None) for block in blocks]
    edges = [0, *sorted(edge for piece in stored for edge in (piece.start, piece.stop)), one.rows]
    gaps = [
        (start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop
    ]
    overlaps = ((max(a, block.start), min(b, block.stop)) for a, b in gaps for block in blocks)
    known = stored[0].content_hash
    return [Task(one, stamp, start, stop, known) for start, stop in overlaps if start < stop]


def pack(tasks: Iterable[Task], job: Job) -> Iterator[Unit]:
    """Units depend on the model and the kind of device, but not on how many devices there are."""
    most = _unit_rows(job)
    unit: Unit = []
    rows = side_bytes = 0
    for whole in tasks:
        one = whole.input
        for start in range(whole.start, max(whole.stop, 1), most):
            task = whole._replace(start=start, stop=min(start + most, whole.stop))
            full = side_bytes > UNIT_BYTES or (one.is_episode and len(unit) == UNIT_EPISODES)
            if unit and (full or rows + task.stop - start > most):
                yield unit
                unit, rows, side_bytes = [], 0, 0
            unit.append(task)
            rows += task.stop - start
            side_bytes += one.side_bytes if start == 0 else 0
    if unit:
        yield unit


def _unit_rows(job: Job) -> int:
    row_bytes = np.float32().nbytes * sum(math.prod(f["shape"]) for f in job.fields.values())
    batch = job.model.batch_size_on(torch.device(job.settings.devices[0]))
    limits = UNIT_ROWS, UNIT_BATCHES * batch // job.frames_per_row, UNIT_BYTES // max(row_bytes, 1)
    return max(min(limits), 1)
