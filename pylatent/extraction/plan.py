"""Splitting the work that is left into units. A unit's result is one shard."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from ..common.ranks import Rank
from ..common.rows import Kind
from ..datasets import Dataset, Input
from ..errors import PylatentError
from ..io.files import Stamp
from ..store.shard import Piece
from .job import Failure, Job
from .resume.valid import ValidPieces

# A kill loses at most two units a device, and a unit's latents stay in memory until it is written.
UNIT_ROWS = 8192
UNIT_BATCHES = 512
UNIT_BYTES = 128 << 20
UNIT_EPISODES = 1024
# With fewer inputs than this for each rank, inputs are split into blocks of rows.
_INPUTS_PER_RANK = 4
_BLOCK_ROWS = 8192


class Task(NamedTuple):
    """Rows [start, stop) of an input."""

    input: Input
    start: int
    stop: int
    stamp: Stamp | None = None  # as it was planned; image files get theirs as they are read
    content_hash: int | None = None  # if it is known from rows that are stored

    @property
    def rows(self) -> int:
        """How many rows it has."""
        return self.stop - self.start


Unit = list[Task]


class Plan(NamedTuple):
    """The rows that are not stored yet, and the inputs whose headers could not be read."""

    tasks: list[Task]
    failures: list[Failure]


def plan_work(dataset: Dataset, valid: ValidPieces, share: Rank) -> Plan:
    """Return a rank's missing rows. It reads only headers, and none of an input that is stored."""
    by_path: dict[str, list[Piece]] = {}
    for piece in valid.described():
        by_path.setdefault(piece.path, []).append(piece)
    plan = Plan([], [])
    has_rows, starts = valid.paths_with_rows(), valid.inputs.starts
    for position, source in enumerate(dataset.inputs):
        pieces = [] if source.kind == Kind.FILES else by_path.get(source.path, [])
        if pieces and sum(piece.rows for piece in pieces) == pieces[0].input_rows:
            continue
        try:
            if not (blocks := _own_blocks(share, position, len(dataset.inputs), source)):
                continue
            if source.kind == Kind.FILES:
                is_stored = has_rows[starts[position] : starts[position + 1]]
                edges = np.flatnonzero(np.diff(np.concatenate([[0], is_stored, [0]])))
                done = edges.reshape(-1, 2).tolist()
                whole = Task(source, 0, source.rows)
            elif pieces:
                done = sorted([piece.start, piece.stop] for piece in pieces)
                whole = Task(source, 0, source.rows, pieces[0].stamp, pieces[0].content_hash)
            else:
                with source.file.wrap_errors():
                    done, whole = [], Task(source, 0, source.rows, source.stamp())
            plan.tasks.extend(_missing(whole, done, blocks))
        except PylatentError as error:
            plan.failures.append(Failure.of(source, error))
    return plan


def _own_blocks(share: Rank, position: int, inputs: int, source: Input) -> list[range]:
    """Return a rank's rows of an input. They depend on the source alone, so all ranks agree."""
    rank, ranks = share
    if ranks == 1 or inputs >= _INPUTS_PER_RANK * ranks:
        return [range(source.rows)] if position % ranks == rank else []
    rows = source.rows
    size = _BLOCK_ROWS
    if inputs < ranks or source.kind == Kind.FILES:
        size = max(min(size, -(-rows // ranks)), 1)
    starts = range((rank - position) % ranks * size, max(rows, 1), ranks * size)
    return [range(start, min(start + size, rows)) for start in starts]


def _missing(whole: Task, done: list[list[int]], blocks: list[range]) -> Iterator[Task]:
    if not whole.rows:  # an empty episode is stored too
        yield whole
    edges = [0, *(edge for span in done for edge in span), whole.stop]
    for gap_start, gap_stop in zip(edges[::2], edges[1::2], strict=True):
        for block in blocks:
            if (start := max(gap_start, block.start)) < (stop := min(gap_stop, block.stop)):
                yield whole._replace(start=start, stop=stop)


def pack_units(tasks: Iterable[Task], job: Job) -> Iterator[Unit]:
    """Pack tasks into units, which depend on the model and the kind of device but not its count."""
    most = _unit_rows(job)
    unit: Unit = []
    rows = side_bytes = 0
    for whole in tasks:
        source, start = whole.input, whole.start
        while start < max(whole.stop, 1):
            # A group of files fills the unit up. Other inputs start a new one, to stay whole.
            room = most - rows if source.kind == Kind.FILES and rows < most else most
            task = whole._replace(start=start, stop=min(start + room, whole.stop))
            is_full = side_bytes > UNIT_BYTES or (
                source.kind == Kind.EPISODE and len(unit) == UNIT_EPISODES
            )
            if unit and (is_full or rows + task.rows > most):
                yield unit
                unit, rows, side_bytes = [], 0, 0
            unit.append(task)
            rows += task.rows
            side_bytes += source.side_bytes if start == 0 else 0
            start += room
    if unit:
        yield unit


def _unit_rows(job: Job) -> int:
    row_bytes = np.float32().nbytes * sum(math.prod(f["shape"]) for f in job.fields.values())
    batch = job.model.batch_size_on(torch.device(job.settings.devices[0]))
    limits = UNIT_ROWS, UNIT_BATCHES * batch // job.frames_per_row, UNIT_BYTES // max(row_bytes, 1)
    return max(min(limits), 1)
