"""A unit on its way through the pipeline, and cutting the rows that are encoded off it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..common.ragged import ragged
from ..common.rows import Array, Arrays, Int64s
from ..errors import PylatentError
from ..store.shard import Piece, slice_columns
from .plan import Rest, Task


class TaskData(NamedTuple):
    """All that a shard holds of a task, except its latents."""

    piece: Piece | None  # image files get one each, once they are decoded
    labels: Arrays
    names: list[str]
    side_arrays: Arrays
    labels_hashes: Int64s = np.empty(0, np.int64)  # of image files

    def part(self, first: int, stop: int) -> "TaskData":
        """Return that of some of its rows. What belongs to the whole input goes with the first."""
        rows, piece = slice(first, stop), self.piece
        if piece:
            unread = "" if first else piece.unread
            piece = piece._replace(
                start=piece.start + first, stop=piece.start + stop, unread=unread
            )
        side_arrays = {} if first else self.side_arrays
        labels = slice_columns(self.labels, rows)
        return TaskData(piece, labels, self.names[rows], side_arrays, self.labels_hashes[rows])


@dataclass
class OpenTask:
    """A task of an open unit, with what the read stage has found."""

    task: Task
    first: int  # the number of its first row in the unit
    later: int  # how many tasks follow, in the unit that the device was sent
    is_tail: bool  # of the task that was sent, which may have been too long for one shard
    # Raises if the input has changed. It becomes None once all the task is read and checked.
    check: Callable[[], None] | None
    data: TaskData | None = None
    error: PylatentError | None = None


@dataclass
class EncodedUnit:
    """The tasks of one shard, whose rows have all been encoded or have failed.

    Their rows are numbered end to end, and `starts` has each task's first.
    """

    tasks: list[Task]
    starts: list[int]
    outcomes: list[TaskData | PylatentError]  # by task
    latents: Arrays
    versions: Int64s
    original_sizes: Int64s
    row_errors: dict[int, PylatentError]
    animated: set[int]
    overflowed: set[int]
    rest: Rest


@dataclass
class OpenUnit:
    """A unit that grows as its inputs are counted, with what the stages have found of its rows."""

    number: int
    capacity: int  # in rows
    views: int | None  # the frames of each row, if rows have an axis of views or cameras
    tasks: list[OpenTask] = field(default_factory=list)
    rows: int = 0
    encoded: int = 0  # each row before this one has its latents or has failed
    row_errors: dict[int, PylatentError] = field(default_factory=dict)
    animated: set[int] = field(default_factory=set)  # the rows with further frames or pages
    overflowed: set[int] = field(default_factory=set)  # those encoded again in float32
    latents: Arrays = field(default_factory=dict)  # by frame

    def __post_init__(self) -> None:
        # For rows that are image files: the stamp and the content hash of what was decoded.
        self.versions = np.zeros((self.capacity, 4), np.int64)
        self.original_sizes = np.zeros((self.capacity, 2), np.int64)
        self._tasks_cut = self._rows_cut = 0

    def cut(self) -> EncodedUnit | None:
        """Take what has been encoded since the last cut, while the stages go on with the rest."""
        encoded, first = self.encoded, self._rows_cut
        tasks, starts, outcomes = list[Task](), [0], list[TaskData | PylatentError]()
        for entry in self.tasks[self._tasks_cut :]:
            task, check, end = entry.task, entry.check, entry.first + entry.task.rows
            # A piece that ends its input vouches for the checksum there, so the last row waits.
            stop = min(encoded, end - 1 if check else end)
            if stop < end and stop <= self._rows_cut:
                break
            low, high = self._rows_cut - entry.first, stop - entry.first
            tasks.append(task._replace(start=task.start + low, stop=task.start + high))
            starts.append(stop - first)
            outcomes.append(_outcome(entry, check, low, high))
            self._rows_cut = stop
            if stop == end and entry.is_tail:
                rest = Rest(self.number, entry.later)
            else:
                rest = Rest(self.number, entry.later + 1, tasks[-1].stop)
            if stop < end:
                break
            self._tasks_cut += 1
        if not tasks:
            return None
        rows = range(first, self._rows_cut)
        # The sets are copied in one step, since other threads are adding to them.
        return EncodedUnit(
            tasks,
            starts,
            outcomes,
            {name: self._by_row(column, rows) for name, column in self.latents.items()},
            self.versions[first : rows.stop],
            self.original_sizes[first : rows.stop],
            {row - first: error for row, error in self.row_errors.copy().items() if row in rows},
            {row - first for row in self.animated.copy() if row in rows},
            {row - first for row in self.overflowed.copy() if row in rows},
            rest,
        )

    def _by_row(self, by_frame: Array, rows: range) -> Array:
        if not self.views:
            return by_frame[rows.start : rows.stop]
        column = by_frame.reshape(self.capacity, self.views, *by_frame.shape[1:])
        column = column[rows.start : rows.stop]
        if not column.dtype.hasobject:
            return column
        return ragged(None if views[0] is None else np.stack(views) for views in column)


def _outcome(
    entry: OpenTask, check: Callable[[], None] | None, first: int, stop: int
) -> TaskData | PylatentError:
    if entry.error:
        return entry.error
    try:
        if check:
            check()
    except PylatentError as error:
        return error
    assert entry.data
    return entry.data.part(first, stop)
