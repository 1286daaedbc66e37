"""The read stage: a unit's rows as chunks of encoded images, or of fitted pixels."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from ..common.rows import Kind
from ..datasets import encoded
from ..datasets.gather import decode_chunk
from ..datasets.input import BadRows, Chunk, Input, Read
from ..errors import PylatentError
from ..images.batch import Encoded
from ..images.fit import Fitting, Frames
from ..store.shard import Piece
from .job import Failure, Job, unread_text
from .plan import Packer, Plan, Task, Unit
from .units import OpenTask, OpenUnit, TaskData

# How much of an input is read before it is needed. The rest of a longer one is streamed.
_BYTES_AHEAD = 32 << 20
_ENCODED_WEIGHT = 4  # less is needed of image files, which take far longer to decode than to read
_FITTED_BYTES = 8 << 20  # what a chunk may come to once it is fitted, with its views
_MAX_SCALE = 4
_FILES_PER_SAMPLE = 64
_ROWS_SAMPLED = 128  # of each input, until one has a frame for the self-check


class SentTask(NamedTuple):
    """A task as a device was sent it, with its unit's number and how many tasks follow it there."""

    unit: int
    later: int
    task: Task
    error: PylatentError | None = None  # from counting it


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


def count_task(report: Callable[[int, int, int], None], sent: SentTask) -> SentTask:
    """Open a task's input if that was left to this device, and report a count that is new."""
    task, error = sent.task.counted()
    if task.is_counted and not sent.task.is_counted:
        report(sent.unit, sent.later, task.rows)
    return sent._replace(task=task, error=error)


def task_readers(tasks: Iterable[SentTask], job: Job, most: int) -> Iterator["TaskReader"]:
    """Cut counted tasks into units of at most `most` rows, and yield their readers in order.

    Nothing is read yet, and a unit's first task does not wait for the others to be counted.
    """
    packer, unit, opened, last = Packer(most), None, None, None
    for number, later, whole, error in tasks:
        for task, is_first in packer.add(whole):
            if unit and is_first:
                yield TaskReader(iter([TaskChunk(unit, unit.tasks[-1], None)]), False)
            if not unit or is_first:
                unit = OpenUnit(number, most, job.frames_per_row if job.views else None)
            continues = bool(last and last.input is task.input and 0 < last.stop <= task.start)
            if opened is None or not continues or task.input.kind == Kind.FILES:
                opened, continues = _OpenInput(task.input, error), False
            is_tail = task.stop == whole.stop
            entry = OpenTask(task, unit.rows, later, is_tail, partial(opened.check, task))
            unit.tasks.append(entry)
            unit.rows += task.rows
            yield TaskReader(_read_task(unit, entry, opened, job), continues)
            last = task
        if not later:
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
        ready.reverse()  # so that each is let go as soon as it is taken
        return chain((ready.pop() for _ in range(len(ready))), self.chunks)


class _OpenInput(ExitStack):
    """Stays open from task to task, so that a long compressed file is inflated once.

    If its last rows fall to another worker, it closes when the last reference to it goes.
    """

    def __init__(self, source: Input, error: PylatentError | None) -> None:
        super().__init__()
        self.input, self.error = source, error
        self._read: Read | None = None

    def read(self, task: Task) -> Iterator[Chunk]:
        source = self.input
        if self._read is None:
            if task.stamp:
                with source.file.wrap_errors():
                    # This machine's stamp, which may not be that of the one that planned.
                    self._stamp = source.stamp()
                    self.hash = task.content_hash or source.content_hash()
            self._read = self.enter_context(source.open())
        return self._read(np.arange(task.start, task.stop), task.stop == source.rows)

    def check(self, task: Task) -> None:
        """Raise unless the input is still the one that was planned and hashed."""
        if not task.stamp:
            return
        with self.input.file.wrap_errors():
            now = self.input.stamp()
            if now.portable != task.stamp.portable or (
                now != self._stamp and self.input.content_hash() != self.hash
            ):
                raise self.input.file.changed("during the run. Run the command again.")


def _read_task(
    unit: OpenUnit, entry: OpenTask, opened: _OpenInput, job: Job
) -> Iterator[TaskChunk]:
    task = entry.task
    try:
        if not opened.error:
            chunks = opened.read(task)
            with task.input.file.wrap_errors():  # first, so that the task can be cut at any row
                entry.data = _describe(unit, entry, opened, job)
            for chunk in chunks:
                size = () if isinstance(chunk.images, Encoded) else chunk.images.shape[1:3]
                for part in _in_parts(task.input, chunk, job):
                    yield TaskChunk(unit, entry, part, size)
            opened.check(task)
    except PylatentError as error:
        opened.error = error
    entry.error = opened.error
    entry.check = None
    if opened.error or task.stop == task.input.rows:
        opened.close()
        # The next download then reuses its pages, and most are never written to the disk.
        task.input.file.discard_copy()
    if entry.is_tail and not entry.later:
        yield TaskChunk(unit, entry, None)


def _in_parts(source: Input, chunk: Chunk, job: Job) -> Iterator[Chunk]:
    """Split a chunk into what one thread should take at a time."""
    row_bytes = math.prod(job.sample.shape[1:]) * job.frames_per_row
    if isinstance(chunk.images, Encoded):
        # Passing a part on holds the GIL, so many threads need larger parts.
        scale = min(max(job.settings.threads // 8, 1), _MAX_SCALE)
        size = chunk.nbytes + _bytes_on_disk(chunk.images)
        by_bytes = max(size / encoded.CHUNK_BYTES, len(chunk.rows) * row_bytes / _FITTED_BYTES)
        count = math.ceil(max(by_bytes / scale, len(chunk.rows) / encoded.CHUNK_IMAGES))
        return chunk.split(math.ceil(len(chunk.rows) / count))
    # Pixels are fitted at once, so that many large frames can be read ahead in little memory.
    parts = chunk.split(max(_FITTED_BYTES // row_bytes, 1))
    return (part._replace(images=decode_chunk(source, part, job.fitting).frames) for part in parts)


def _bytes_on_disk(images: Encoded) -> int:
    """Estimate the size of the files that are still to be read, from a few of them."""
    paths = [item for item in images.data[::_FILES_PER_SAMPLE] if isinstance(item, str)]
    size = 0
    for path in paths:
        with suppress(OSError, ValueError):  # it fails when it is read
            size += os.path.getsize(path)  # noqa: PTH202
    return size * len(images.data) // len(images.data[::_FILES_PER_SAMPLE])


def _describe(unit: OpenUnit, entry: OpenTask, opened: _OpenInput, job: Job) -> TaskData:
    task = entry.task
    source, rows = task.input, np.arange(task.start, task.stop)
    # Hashed before they are read, so that a rerun sees a caption that was edited in between.
    is_part = task.stamp is None and task.rows < source.rows
    hashes = job.hash_labels(source.select(rows) if is_part else source)
    try:
        labels = source.columns(rows)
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
        input_rows=source.rows,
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
            with source.file.wrap_errors():
                rows = np.arange(min(source.rows, _ROWS_SAMPLED))
            step = max(len(rows) // most, 1)
            # Spread out, since episodes often start with dark frames; then all the others.
            for some in filter(len, (rows[::step], rows[rows % step > 0])):
                with source.open() as read:
                    for chunk in read(some, False):
                        frames, errors, *_ = decode_chunk(source, chunk, fitting)
                        failures += [Failure.of(source, errors[row], row) for row in errors]
                        found += [frames[:most].copy()] if len(frames) else []
                        if sum(map(len, found)) >= most:
                            return np.concatenate(found)[:most], failures
        except PylatentError as error:
            failures.append(Failure.of(source, error))
    return np.concatenate(found) if found else None, failures
