"""One device's work: read, decode, encode, write. The stages overlap, and memory is bounded."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from queue import SimpleQueue
from typing import Protocol, TypeVar

import numpy as np

from ..common.ragged import ragged
from ..common.rows import Arrays
from ..common.threads import Stages, use_one_core
from ..datasets.gather import decode_chunk, of_one_shape
from ..datasets.input import Chunk
from ..images.batch import Encoded
from .batching import Batch, UnitFrames, regroup
from .bucket_checks import check_shapes, checking_sizes
from .encoders import Checked, DeviceSpec, Encoder, new_encoder
from .job import Job, UnitResult
from .plan import Rest, Task, Unit
from .read import TaskChunk, TaskReader, count_task, sent_tasks, task_readers
from .units import EncodedUnit, OpenUnit
from .write import write_unit

T = TypeVar("T")
R = TypeVar("R")

# After this long without a shard, the rows that are encoded become one. Writing it takes time too.
SHARD_SECONDS = 50.0
POLL_SECONDS = 0.1
_MAX_READERS = 32
_DOWNLOADS = 8

# Numbered units, then None.
UnitQueue = SimpleQueue[tuple[int, Unit] | None]


class Listener(Protocol):
    """Is told how a device's work goes."""

    def planned(self, tasks: list[Task]) -> None:
        """These are the tasks of all units, before any device starts."""

    def ready(self, device: DeviceSpec, checked: Checked) -> None:
        """The encoder has passed its self-check. No shard is written until this returns.

        It is called again if the device's encoder changes.
        """

    def counted(self, unit: int, later: int, rows: int) -> None:
        """An uncounted task has that many rows. `later` tasks follow it in its unit."""

    def advanced(self, frames: int) -> None:
        """That many more frames are encoded."""

    def done(self, rest: Rest, result: UnitResult, seconds: dict[str, float]) -> None:
        """A shard is stored. `seconds` are by stage and for "gpu", since the last call."""

    def stopped(self) -> None:
        """The work was told to stop, and all that it had encoded is stored."""


def store_units(
    job: Job,
    device: DeviceSpec,
    most_rows: int,
    units: UnitQueue,
    listener: Listener,
    stop: threading.Event,
    total_rows: int | None = None,
) -> None:
    """Encode units on one device, into shards of at most `most_rows`, until told to stop.

    `total_rows` is the number of rows in all its units, if that is known.
    """
    clock = _StageClock()
    threads = max(device.threads, 1 if device.name == "cpu" else 2)
    readers = min(threads, _MAX_READERS)
    with ExitStack() as encoders, Stages() as stages, ExitStack() as on_exit:
        on_exit.callback(units.put, None)  # or the first stage would wait for ever

        sent, count = sent_tasks(iter(units.get, None)), partial(count_task, job, listener.counted)
        if job.is_remote or job.streamed_inputs:  # counting an input downloads or decodes it
            ahead = _DOWNLOADS if job.is_remote else readers
            counted = stages.ordered_map(clock.timed("read", count, ahead), sent, ahead, ahead)
        else:
            counted = map(clock.timed("read", count, 1), sent)

        parts = chain.from_iterable(clock.timed_items("read", some) for some in counted)
        tasks = task_readers(parts, job, most_rows)
        read = clock.timed("read", TaskReader.read_ahead, readers)
        started = stages.ordered_map(read, tasks, readers, depth=readers)
        chunks = chain.from_iterable(clock.timed_items("read", chunks) for chunks in started)

        decode = clock.timed("decode", partial(_decode, job), threads)
        is_quick = None if job.views else _has_nothing_to_decode  # views are made in this stage
        decoded = stages.ordered_map(decode, chunks, threads, 2 * threads, use_one_core, is_quick)

        # Made only now, so that the first frames are read meanwhile.
        encoder = encoders.enter_context(new_encoder(job, device, most_rows * job.frames_per_row))
        listener.ready(device, checked := encoder.checked)
        if stop.is_set():  # during the set-up, whose end the run may not have waited for
            listener.stopped()
            return
        workers = encoder.workers
        frames, cores = chain.from_iterable(decoded), workers if encoder.shrinks_batches else 1
        total = total_rows and total_rows * job.frames_per_row
        batches = checking_sizes(job, regroup(frames, encoder.batch_size, cores, total))
        encode = clock.timed("encode", partial(_encode, encoder), workers)
        depth = workers * encoder.batches_ahead
        encoded = stages.ordered_map(encode, batches, workers, depth, use_one_core)

        write = clock.timed("write", partial(write_unit, job), 1)
        under_way = deque[OpenUnit]()
        finished = stages.poll(_collect(encoded, under_way, job, listener), POLL_SECONDS)
        for unit in _cut_shards(finished, under_way, stop):
            result = write(unit)
            if encoder.checked is not checked:
                listener.ready(device, checked := encoder.checked)
            listener.done(unit.rest, result, clock.lap() | {"gpu": encoder.take_busy_seconds()})
        if stop.is_set():
            listener.stopped()  # before the wait for the batches that have begun


def _has_nothing_to_decode(item: TaskChunk) -> bool:
    return item.chunk is None or not isinstance(item.chunk.images, Encoded)


def _decode(job: Job, item: TaskChunk) -> list[UnitFrames]:
    if item.chunk is None:
        return [UnitFrames(item.unit, np.arange(0), None)]
    return [_decode_part(job, item, part) for part in of_one_shape(item.chunk, job.fitting)]


def _decode_part(job: Job, item: TaskChunk, chunk: Chunk) -> UnitFrames:
    unit, task = item.unit, item.task.task
    rows, shift = chunk.rows, item.task.first - task.start
    if isinstance(frames := chunk.images, Encoded):
        frames, errors, animated, sizes, versions = decode_chunk(task.input, chunk, job.fitting)
        unit.versions[rows + shift], unit.original_sizes[rows + shift] = versions, sizes
        unit.animated.update(row + shift for row in animated)
        unit.row_errors.update({row + shift: error for row, error in errors.items()})
        rows = np.setdiff1d(rows, list(errors)) if errors else rows
    elif job.records_crops:
        unit.original_sizes[rows + shift] = item.original_size
    numbers = rows + shift
    if job.views and len(rows):
        frames = job.views.apply(frames, task.input.ids(rows))
    if job.frames_per_row > 1:
        numbers = np.add.outer(numbers * job.frames_per_row, np.arange(job.frames_per_row)).ravel()
    return UnitFrames(unit, numbers, frames)


def _encode(encoder: Encoder, batch: Batch) -> tuple[Batch, Arrays]:
    if not batch.frames:
        return batch, {}
    job, latents = encoder.job, encoder.encode(batch.frames)
    if job.fitting.buckets:
        check_shapes(job, batch, latents)
    if len(overflowed := encoder.fix_overflows(batch.frames, latents)):
        rows = batch.numbers[overflowed] // job.frames_per_row
        batch.unit.overflowed.update(rows.tolist())
    return batch._replace(frames=[]), latents


def _collect(
    encoded: Iterable[tuple[Batch, Arrays]],
    under_way: deque[OpenUnit],
    job: Job,
    listener: Listener,
) -> Iterator[OpenUnit]:
    """Put latents at their frames. Note each unit when it has its first, and yield it with all."""
    is_first = True
    for (unit, numbers, _, settled, is_last), latents in encoded:
        unit.latents = unit.latents or job.empty_latents(unit.capacity)
        with np.errstate(over="ignore"):  # an overflow of float16 fails its row when it is written
            for name, values in latents.items():
                if (column := unit.latents[name]).dtype.hasobject:
                    column[numbers] = ragged(values.astype(job.settings.store_dtype))
                else:
                    column[numbers] = values
        unit.encoded = unit.rows if is_last else settled // job.frames_per_row
        if is_first:
            under_way.append(unit)
        listener.advanced(len(numbers))
        if is_first := is_last:
            yield unit


def _cut_shards(
    finished: Iterable[OpenUnit | None], under_way: deque[OpenUnit], stop: threading.Event
) -> Iterator[EncodedUnit]:
    """Yield each unit as it is finished, and a part of one when a shard is due or the run stops."""
    due = time.monotonic() + SHARD_SECONDS
    for unit in finished:
        if stop.is_set():
            yield from filter(None, map(OpenUnit.cut, under_way.copy()))
            return
        if unit:
            under_way.popleft()
        elif under_way and time.monotonic() >= due:
            unit = under_way[0]
        if part := unit and unit.cut():
            due = time.monotonic() + SHARD_SECONDS
            yield part


class _StageClock:
    """Time by stage. Stages overlap, so their sum can exceed the run's time."""

    def __init__(self) -> None:
        self._seconds = defaultdict[str, float](float)
        self._lock = threading.Lock()

    def timed(self, stage: str, function: Callable[[T], R], threads: int) -> Callable[[T], R]:
        def call(item: T) -> R:
            start = time.perf_counter()
            result = function(item)
            with self._lock:
                self._seconds[stage] += (time.perf_counter() - start) / threads
            return result

        return call

    def timed_items(self, stage: str, items: Iterator[T]) -> Iterator[T]:
        step = self.timed(stage, lambda _: next(items, None), 1)
        while (item := step(None)) is not None:
            yield item

    def lap(self) -> dict[str, float]:
        with self._lock:
            seconds, self._seconds = self._seconds, defaultdict(float)
        return seconds
