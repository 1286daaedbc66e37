"""The read stage: a unit's frames as full batches that run across the ends of inputs."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import ExitStack
from itertools import chain, repeat, takewhile
from typing import NamedTuple

import numpy as np

from ..common.accounting import MORE_FRAMES, tally_of
from ..common.threads import results_in_order
from ..datasets import Input
from ..datasets.input import ReadFrames
from ..errors import PylatentError
from ..images.fit import Frames
from ..store.shard import Part, Piece
from .job import Changed, Failure, Job, kind_of, unread_text
from .plan import Task, Unit
from .stopwatch import Stopwatch

# How much of an input is read before its turn. The rest of a longer one is streamed when it comes.
_BYTES_AHEAD = 32 << 20
_IMAGES_AT_ONCE = 32


class Reading(NamedTuple):
    """How a task went. Its first `rows` rows are in the batches even if it then failed."""

    task: Task
    rows: int
    outcome: Part | Failure  # with no latents yet
    bad_rows: dict[int, str]


class Batch(NamedTuple):
    runs: list[Frames]


class UnitEnd(NamedTuple):
    number: int
    readings: list[Reading]


Items = Iterator[Frames | Reading | UnitEnd]


class _OpenInput(ExitStack):
    """Stays open from task to task, so that a long compressed file is inflated once."""

    def __init__(self, one: Input, job: Job) -> None:
        super().__init__()
        self._input, self._job = one, job
        self._read: ReadFrames | None = None
        self._bad_rows: dict[int, str] = {}
        self._failure: Failure | None = None

    def read(self, task: Task) -> Iterator[Frames | Reading]:
        one, views, rows = self._input, self._job.views, 0
        if self._failure:
            yield Reading(task, 0, self._failure, {})
            return
        try:
            if self._read is None:
                self._stamp = task.stamp
                if not one.is_single:  # read for longer, and perhaps not where it was planned
                    with one.naming_the_file():
                        self._stamp = one.stamp()
                self._read = self.enter_context(
                    one.open(self._job.fitting, self._bad_rows.__setitem__)
                )
                with one.naming_the_file():
                    self._content_hash = task.content_hash or one.content_hash()
            for start in range(task.start, task.stop, one.frames_per_read):
                frames = self._read(start, stop := min(start + one.frames_per_read, task.stop))
                rows += stop - start
                yield views.of(frames, one.ids_at(np.arange(start, stop))) if views else frames
            outcome: Part | Failure = self._describe(task)
        except PylatentError as error:
            outcome = self._failure = Failure.of(one, error)
        if self._failure or task.stop == one.rows:
            self.close()
        bad_rows = {row: self._bad_rows.pop(row) for row in sorted(self._bad_rows)}
        yield Reading(task, rows, outcome, bad_rows)

    def _describe(self, task: Task) -> Part:
        one, start, stop = task.input, task.start, task.stop
        with one.naming_the_file():
            side_arrays = one.side_arrays() if start == 0 else {}
            labels, names = one.labels(start, stop), one.row_names(start, stop)
            unread = one.unread() if start == 0 else {}
            if animated := one.rows_with_more_frames(start, stop):
                unread = unread | tally_of(MORE_FRAMES, animated)
            if self._has_changed(task):
                raise Changed(f"{one.file}: changed during the run. Run the command again.")
        piece = Piece(
            path=one.path,
            layout=one.layout,
            kind=int(kind_of(one, names)),
            start=start,
            stop=stop,
            input_rows=one.rows,
            content_hash=self._content_hash,
            labels_hash=self._job.labelling.hash_of(one),
            unread=unread_text(unread),
            size=task.stamp.size,
            mtime_ns=task.stamp.mtime_ns,
            ctime_inode=task.stamp.ctime_inode,
        )
        return Part(piece, {}, labels, names or (), side_arrays)

    def _has_changed(self, task: Task) -> bool:
        now = task.input.stamp()
        if (now.size, now.mtime_ns) != (task.stamp.size, task.stamp.mtime_ns):
            return True
        return now != self._stamp and task.input.content_hash() != self._content_hash


def read_units(
    units: Iterable[tuple[int, Unit]],
    job: Job,
    readers: Executor,
    threads: int,
    feeder: Executor,
    timed: Stopwatch,
) -> Items:
    """Each task's frames and its reading, and each unit's end, in order.

    Inputs are read side by side. `units` may keep `feeder` waiting without holding up the rest.
    """

    def read_ahead(items: Items) -> tuple[list[Frames | Reading | UnitEnd], Items]:
        ready, size = [], 0
        with timed("read", shared_by=threads):
            while size < _BYTES_AHEAD and (item := next(items, None)) is not None:
                ready.append(item)
                size += item.nbytes if isinstance(item, np.ndarray) else 0
        return ready, items

    def start_next() -> Future[tuple[list[Frames | Reading | UnitEnd], Items]] | Items | None:
        items, independent = next(steps, (None, False))
        return readers.submit(read_ahead, items) if items and independent else items

    steps = _steps(units, job)
    started = results_in_order(map(feeder.submit, repeat(start_next)), threads)
    for step in takewhile(lambda step: step is not None, started):
        ready, rest = step.result() if isinstance(step, Future) else ([], step)
        ready.reverse()
        while ready:
            yield ready.pop()
        while rest:
            with timed("read"):
                item = next(rest, None)
            if item is None:
                break
            yield item


def _steps(units: Iterable[tuple[int, Unit]], job: Job) -> Iterator[tuple[Items, bool]]:
    """What to read, and whether that can start before all earlier steps have ended."""
    last: Task | None = None
    opened: _OpenInput | None = None
    for number, unit in units:
        images: list[Items] = []
        for task in unit:
            if images and (len(images) == _IMAGES_AT_ONCE or not task.input.is_single):
                yield chain(*images), True
                images = []
            if opened and last and last.input is task.input and 0 < last.stop <= task.start:
                yield opened.read(task), False
            else:
                if opened and last and last.stop < last.input.rows:
                    yield _calling(opened.close), False
                opened = _OpenInput(task.input, job)
                if task.input.is_single:
                    images.append(opened.read(task))
                else:
                    yield opened.read(task), True
            last = task
        if images:
            yield chain(*images), True
        yield iter([UnitEnd(number, [])]), False
    if opened:
        yield _calling(opened.close), False


def _calling(function: Callable[[], None]) -> Items:
    function()
    yield from ()


def batch_units(items: Items, size: int) -> Iterator[Batch | UnitEnd]:
    """For each unit its batches, then its end, with its readings. No pixel is copied."""
    readings: list[Reading] = []
    runs: list[Frames] = []
    room = size
    for item in items:
        if isinstance(item, Reading):
            readings.append(item)
        elif isinstance(item, UnitEnd):
            if runs:
                yield Batch(runs)
            yield UnitEnd(item.number, readings)
            readings, runs, room = [], [], size
        else:
            while len(item):
                runs.append(item[:room])
                item, room = item[room:], room - len(runs[-1])
                if room == 0:
                    yield Batch(runs)
                    runs, room = [], size
