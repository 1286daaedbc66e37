"""Finding the rows that are left to encode, and splitting them into units."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from ..common.ranks import Rank
from ..common.rows import Kind
from ..datasets import Dataset, Input
from ..errors import PylatentError
from ..io.files import Stamp
from ..store.manifest import Columns, usual_values
from ..store.shard import NOT_COUNTED, Piece
from ..store.writing.revising import Size
from .job import Failure, Job
from .resume.valid import ValidPieces

# A unit's latents stay in memory until it is written.
UNIT_ROWS = 8192
UNIT_BATCHES = 512
UNIT_BYTES = 128 << 20
UNIT_EPISODES = 1024
# With fewer inputs than this for each rank, inputs are split into blocks of rows.
_INPUTS_PER_RANK = 4
_BLOCK_ROWS = 8192


class Task(NamedTuple):
    """Rows [start, stop) of an input, or all its rows if it is not counted yet."""

    input: Input
    start: int
    stop: int
    stamp: Stamp | None = None  # as it was planned; image files get theirs as they are read
    content_hash: int | None = None  # if it is known from rows that are stored

    @property
    def is_counted(self) -> bool:
        """Whether `stop` is known."""
        return self.stop != NOT_COUNTED

    @property
    def rows(self) -> int:
        """How many rows it is known to have: 0 until it is counted."""
        return self.stop - self.start if self.is_counted else 0

    @property
    def is_deferred(self) -> bool:
        """Whether only the device that encodes it should open its input, which is slow to count."""
        return not self.is_counted or _is_deferred(self.input)

    def counted(self) -> tuple["Task", PylatentError | None]:
        """Open a deferred input to count it. If that fails, return an uncounted task, and why."""
        if not self.is_deferred:
            return self, None
        try:
            with self.input.file.wrap_errors():
                rows = self.input.rows
        except PylatentError as error:
            return self._replace(start=0, stop=NOT_COUNTED), error
        return self if self.is_counted else self._replace(stop=rows), None


def _is_deferred(source: Input) -> bool:
    return source.kind != Kind.FILES and source.is_slow_to_count


Unit = list[Task]


class Rest(NamedTuple):
    """What is left of a unit once its first rows are stored: its last `tasks` tasks."""

    unit: int  # its number
    tasks: int
    start: int = 0  # the row at which the first of them goes on, if it has begun

    def of(self, unit: Unit) -> Unit:
        """Return those tasks."""
        left = unit[len(unit) - self.tasks :]
        return [left[0]._replace(start=self.start), *left[1:]] if self.start else left


class Plan(NamedTuple):
    """The rows that are not stored yet, and the inputs whose headers could not be read."""

    tasks: list[Task]
    failures: list[Failure]


def plan_work(dataset: Dataset, valid: ValidPieces, share: Rank) -> Plan:
    """Return a rank's missing rows.

    It reads only headers, and none of an input that is stored. An input that is slow to count is
    opened only if ranks must share it.
    """
    by_path: dict[str, list[Piece]] = {}
    for piece in valid.described():
        by_path.setdefault(piece.path, []).append(piece)
    plan = Plan([], [])
    has_rows, starts = valid.paths_with_rows(), valid.inputs.starts
    for position, source in enumerate(dataset.inputs):
        pieces = [] if source.kind == Kind.FILES else by_path.get(source.path, [])
        total = max((piece.input_rows for piece in pieces), default=NOT_COUNTED)
        if sum(piece.rows for piece in pieces) == total:
            continue
        if not (turn := _own_turn(share, position, len(dataset.inputs), source)):
            continue
        try:
            if source.kind == Kind.FILES:
                is_stored = has_rows[starts[position] : starts[position + 1]]
                edges = np.flatnonzero(np.diff(np.concatenate([[0], is_stored, [0]])))
                done = edges.reshape(-1, 2).tolist()
                whole = Task(source, 0, source.rows)
            elif pieces:
                done, first = sorted([piece.start, piece.stop] for piece in pieces), pieces[0]
                total = source.rows if total == NOT_COUNTED else total
                whole = Task(source, 0, total, first.stamp, first.content_hash)
            else:
                with source.file.wrap_errors():
                    can_wait = turn.world_size == 1 and _is_deferred(source)
                    stop = NOT_COUNTED if can_wait else source.rows
                    done, whole = [], Task(source, 0, stop, source.stamp())
        except PylatentError as error:
            plan.failures.append(Failure.of(source, error))
            continue
        is_scarce = len(dataset.inputs) < share.world_size or source.kind == Kind.FILES
        plan.tasks.extend(_missing(whole, done, _own_blocks(turn, whole.rows, is_scarce)))
    return plan


def _own_turn(share: Rank, position: int, inputs: int, source: Input) -> Rank | None:
    """Return a rank's place among those that share an input, or None if it has no part of it.

    That depends on the listing alone, so all ranks agree.
    """
    rank, ranks = share
    # Each rank that shares a remote input downloads all of it, so as few as possible do.
    is_download = source.kind != Kind.FILES and source.file.is_remote
    if inputs >= ranks * (1 if is_download else _INPUTS_PER_RANK):
        return Rank() if position % ranks == rank else None
    if is_download:
        sharing = range(position, ranks, inputs)
        return Rank(sharing.index(rank), len(sharing)) if rank in sharing else None
    return Rank((rank - position) % ranks, ranks)


def _own_blocks(turn: Rank, rows: int, is_scarce: bool) -> list[range]:
    """Return a rank's rows of an input. If inputs are scarce, each rank gets some of each."""
    place, ranks = turn
    if ranks == 1:
        return [range(rows)]
    size = max(min(_BLOCK_ROWS, -(-rows // ranks)), 1) if is_scarce else _BLOCK_ROWS
    starts = range(place * size, max(rows, 1), ranks * size)
    return [range(start, min(start + size, rows)) for start in starts]


def _missing(whole: Task, done: list[list[int]], blocks: list[range]) -> Iterator[Task]:
    if blocks and not whole.rows:  # it is uncounted, or an empty episode, which is stored too
        yield whole
    edges = [0, *(edge for span in done for edge in span), whole.stop]
    for gap_start, gap_stop in zip(edges[::2], edges[1::2], strict=True):
        for block in blocks:
            if (start := max(gap_start, block.start)) < (stop := min(gap_stop, block.stop)):
                yield whole._replace(start=start, stop=stop)


class Packer:
    """Cuts a stream of tasks into units of at most `most` rows."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._tasks = self._rows = self._side_bytes = 0

    def add(self, whole: Task) -> Iterator[tuple[Task, bool]]:
        """Yield a task in parts, each with whether it starts a unit."""
        source, start, most = whole.input, whole.start, self._most
        while start < max(whole.stop, 1):
            # A group of files fills the unit up. Other inputs start a new one, to stay whole.
            room = most - self._rows if source.kind == Kind.FILES and self._rows < most else most
            task = whole._replace(start=start, stop=min(start + room, whole.stop))
            if (
                self._rows + task.rows > most
                or self._side_bytes > UNIT_BYTES
                or (source.kind == Kind.EPISODE and self._tasks == UNIT_EPISODES)
            ):
                self._tasks = self._rows = self._side_bytes = 0
            self._tasks += 1
            self._rows += task.rows
            self._side_bytes += source.side_bytes if start == 0 and task.is_counted else 0
            yield task, self._tasks == 1
            start += room


def pack_units(tasks: Iterable[Task], most: int) -> list[Unit]:
    """Pack tasks whose inputs are counted into units of at most `most` rows."""
    packer, units = Packer(most), list[Unit]()
    for whole in tasks:
        for task, is_first in packer.add(whole):
            if is_first:
                units.append([])
            units[-1].append(task)
    return units


def unit_rows(job: Job) -> int:
    """Return the most rows of a shard. It depends on the kind of device, but not on their count."""
    batch = job.model.batch_size_on(torch.device(job.settings.devices[0]))
    return max(min(full_shard(job.fields).rows, UNIT_BATCHES * batch // job.frames_per_row), 1)


def full_shard(fields: Columns) -> Size:
    """Return the most that a shard of these latents holds, on any device."""
    row_bytes = np.float32().nbytes * usual_values(fields)
    return Size(min(UNIT_ROWS, UNIT_BYTES // max(row_bytes, 1)), UNIT_BYTES, UNIT_EPISODES)
