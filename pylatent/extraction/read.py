"""The read stage: a unit's rows as chunks of encoded images, or of fitted pixels."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain, islice
from typing import NamedTuple, TypeVar

import numpy as np

from ..common.rows import Kind
from ..datasets.gather import decode_chunk
from ..datasets.input import BadRows, Chunk, Input
from ..errors import PylatentError
from ..images.batch import Encoded
from ..images.fit import Fitting, Frames
from ..store.shard import Piece
from .job import Failure, Job, unread_text
from .open_input import FITTED_BYTES, OpenInput
from .plan import Packer, Plan, Task, Unit
from .streaming import Block, stream_blocks
from .units import OpenTask, OpenUnit, TaskData

T = TypeVar("T")

# How much of an input is read before it is needed. The rest of a longer one is streamed.
_BYTES_AHEAD = 32 << 20
_BLOCKS_AHEAD = _BYTES_AHEAD // FITTED_BYTES
_ENCODED_WEIGHT = 4  # less is needed of image files, which take far longer to decode than to read
_ROWS_SAMPLED = 128  # of each input, until one has a frame for the self-check


class SentTask(NamedTuple):
    """A task as a device was sent it, with its unit's number and how many tasks follow it there."""

    unit: int
    later: int
    task: Task
    error: PylatentError | None = None  # from counting it
    block: Block | None = None  # if `task` is only these rows of the one that was sent


class TaskChunk(NamedTuple):
    """Some rows of one of a unit's tasks. After the unit's last comes one whose `chunk` is None."""

    unit: OpenUnit
    task: OpenTask
    chunk: Chunk | None
    original_size: tuple[int, ...] = ()  # of pixels, which are fitted already


def sent_tasks(units: Iterable[tuple[int, Unit]]) -> Iterator[SentTask]:
    """Yield the tasks of numbered units."""
    for number, tasks in units:
        for position, task in enumerate(tasks, 1):
            yield SentTask(number, len(tasks) - position, task)


def count_task(
    job: Job, report: Callable[[int, int, int], None], sent: SentTask
) -> Iterator[SentTask]:
    """Open a task's input if that was left to this device, and report a count that is new.

    An input that can be streamed gives a task for each block, and the first few are read now.
    """

    def streamed() -> Iterator[SentTask]:
        for block in stream_blocks(sent.task, job, _BLOCKS_AHEAD):
            if isinstance(block, PylatentError):
                yield sent._replace(error=block)
                return
            if block.is_last:
                report(sent.unit, sent.later, block.rows)
            yield sent._replace(task=block.task, block=block)

    if sent.task.input.can_stream and not (sent.task.is_counted or sent.task.start):
        tasks = streamed()
        return _ahead_of(list(islice(tasks, _BLOCKS_AHEAD)), tasks)
    task, error = sent.task.counted()
    if task.is_counted and not sent.task.is_counted:
        report(sent.unit, sent.later, task.rows)
    return iter([sent._replace(task=task, error=error)])


def _ahead_of(ready: list[T], rest: Iterator[T]) -> Iterator[T]:
    ready.reverse()  # so that each is let go as soon as it is taken
    return chain((ready.pop() for _ in range(len(ready))), rest)


def task_readers(tasks: Iterable[SentTask], job: Job, most: int) -> Iterator["TaskReader"]:
    """Cut counted tasks into units of at most `most` rows, and yield their readers in order.

    Nothing is read yet, and a unit's first task does not wait for the others to be counted.
    """
    packer, unit, opened, last = Packer(most), None, None, None
    for number, later, whole, error, block in tasks:
        ends = block is None or block.is_last
        for task, is_first in packer.add(whole):
            if unit and is_first:
                yield TaskReader(iter([TaskChunk(unit, unit.tasks[-1], None)]), False)
            if not unit or is_first:
                unit = OpenUnit(
                    number, most, job.frames_per_row if job.views or job.cameras else None
                )
            continues = bool(last and last.input is task.input and 0 < last.stop <= task.start)
            if block or opened is None or not continues or task.input.kind == Kind.FILES:
                opened, continues = block or OpenInput(task.input, error), False
            is_tail = ends and task.stop == whole.stop
            entry = OpenTask(task, unit.rows, later, is_tail, partial(opened.check, task))
            unit.tasks.append(entry)
            unit.rows += task.rows
            yield TaskReader(_read_task(unit, entry, opened, job), continues)
            last = task
        if ends and not later:
            packer, unit = Packer(most), None


class TaskReader(NamedTuple):
    """A task's chunks, and whether they must wait for the earlier task's in the same input."""

    chunks: Iterator[TaskChunk]
    continues: bool

    def read_ahead(self) -> Iterator[TaskChunk]:
        """Read the first chunks now, if that is possible, and return all of them."""
        ready, size = list[TaskChunk](), 0
        while size < _BYTES_AHEAD and not self.continues and (item := next(self.chunks, None)):
            ready.append(item)
            if chunk := item.chunk:
                size += chunk.nbytes * (_ENCODED_WEIGHT if isinstance(chunk.images, Encoded) else 1)
        return _ahead_of(ready, self.chunks)


def _read_task(unit: OpenUnit, entry: OpenTask, opened: OpenInput, job: Job) -> Iterator[TaskChunk]:
    task = entry.task
    try:
        if not opened.error:
            parts = opened.read(task, job)
            with task.input.file.wrap_errors():  # first, so that the task can be cut at any row
                entry.data = _describe(unit, entry, opened, job)
            yield from (TaskChunk(unit, entry, *part) for part in parts)
            opened.check(task)
    except PylatentError as error:
        opened.error = error
    entry.error = opened.error
    entry.check = None
    if opened.error or task.stop == opened.rows:
        opened.close()
        # The next download then reuses its pages, and most are never written to the disk.
        task.input.file.discard_copy()
    if entry.is_tail and not entry.later:
        yield TaskChunk(unit, entry, None)


def _describe(unit: OpenUnit, entry: OpenTask, opened: OpenInput, job: Job) -> TaskData:
    task = entry.task
    source, rows = task.input, np.arange(task.start, task.stop)
    # Hashed before they are read, so that a rerun sees a caption that was edited in between.
    is_part = task.stamp is None and task.rows < opened.rows
    hashes = job.hash_labels(source.select(rows) if is_part else source)
    try:
        labels = opened.columns(rows)
    except BadRows as bad:
        labels = bad.columns
        unit.row_errors.update({entry.first + at: error for at, error in bad.errors.items()})
    if task.stamp is None:
        return TaskData(None, labels, [], {}, hashes)
    side_arrays = source.side_arrays() if task.start == 0 else {}
    unread = unread_text(source.unread()) if task.start == 0 else ""
    names = list(map(str, source.names(rows))) if source.kind == Kind.NAMED else []
    piece = Piece(
        path=source.path,
        layout=source.layout,
        kind=source.kind.value,
        start=task.start,
        stop=task.stop,
        input_rows=opened.rows,
        size=task.stamp.size,
        mtime_ns=task.stamp.mtime_ns,
        ctime_inode=task.stamp.ctime_inode,
        content_hash=opened.hash,
        labels_hash=source.labels_hash(int(hashes[0])),
        unread=unread,
    )
    return TaskData(piece, labels, names, side_arrays)


def sample_frames(plan: Plan, fitting: Fitting, most: int) -> tuple[Frames | None, list[Failure]]:
    """Return a few frames of the first inputs that have any, and the failures met on the way."""
    failures, found, fitting = list(plan.failures), list[Frames](), fitting.at_full_size()
    tasks = {task.input: task for task in plan.tasks if task.rows or not task.is_counted}
    for number, (source, task) in enumerate(tasks.items()):
        if found and (number >= most or task.is_deferred):
            break
        try:
            with closing(_sampled_chunks(source, most)) as chunks:
                for chunk in chunks:
                    frames, errors, *_ = decode_chunk(source, chunk, fitting)
                    failures += [Failure.of(source, errors[row], row) for row in errors]
                    found += [frames[:most].copy()] if len(frames) else []
                    if sum(map(len, found)) >= most:
                        return np.concatenate(found)[:most], failures
        except PylatentError as error:
            failures.append(Failure.of(source, error))
    return np.concatenate(found) if found else None, failures


def _sampled_chunks(source: Input, most: int) -> Generator[Chunk, None, None]:
    if source.can_stream:
        with closing(source.stream()) as stream:
            yield from (chunk for chunk, _ in stream)
        return
    with source.file.wrap_errors():
        rows = np.arange(min(source.rows, _ROWS_SAMPLED))
    step = max(len(rows) // most, 1)
    # Spread out, since episodes often start with dark frames; then all the others.
    for some in filter(len, (rows[::step], rows[rows % step > 0])):
        with source.open() as read:
            yield from read(some, False)
