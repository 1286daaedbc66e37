"""One device's work: read, decode, encode, write. The stages overlap, and memory is bounded."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from queue import SimpleQueue
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from ..common.rows import Arrays, Int64s
from ..common.threads import Stages, use_one_core
from ..datasets.gather import decode_chunk
from ..images.batch import Encoded
from ..images.fit import Frames
from .encoders import Checked, DeviceSpec, Encoder, new_encoder
from .job import Job, UnitResult
from .plan import Unit
from .read import OpenUnit, TaskChunk, TaskReader, task_readers
from .write import write_unit

T = TypeVar("T")
R = TypeVar("R")

_MAX_READERS = 32

# Numbered units, then None.
UnitQueue = SimpleQueue[tuple[int, Unit] | None]


class Listener(Protocol):
    """Is told how a device's work goes."""

    def ready(self, device: DeviceSpec, checked: Checked) -> None:
        """The encoder has passed its self-check. No shard is written until this returns.

        It is called again if the device's encoder changes.
        """

    def advanced(self, frames: int) -> None:
        """That many more frames are encoded."""

    def done(self, number: int, result: UnitResult, seconds: dict[str, float]) -> None:
        """A unit's shard is on disk. `seconds` are by stage and for "gpu", since the last call."""


class Batch(NamedTuple):
    """Fitted frames and their numbers in a unit. A row has a frame for each view."""

    unit: OpenUnit
    numbers: Int64s
    frames: list[Frames]  # in parts, which only the encoder joins
    is_last: bool  # of its unit; it may be empty


def store_units(
    job: Job, device: DeviceSpec, max_batch: int, units: UnitQueue, listener: Listener
) -> None:
    """Encode units on one device, and write a shard for each."""
    clock = _StageClock()
    threads = max(device.threads, 1 if device.name == "cpu" else 2)
    readers = min(threads, _MAX_READERS)
    with ExitStack() as encoders, Stages() as stages, ExitStack() as on_exit:
        on_exit.callback(units.put, None)  # or the first stage would wait for ever

        tasks = task_readers(iter(units.get, None), job)
        read = clock.timed("read", TaskReader.read_ahead, readers)
        started = stages.ordered_map(read, tasks, readers, depth=readers)
        chunks = chain.from_iterable(clock.timed_items("read", chunks) for chunks in started)

        decode = clock.timed("decode", partial(_decode, job), threads)
        decoded = stages.ordered_map(decode, chunks, threads, 2 * threads, use_one_core)

        # Made only now, so that the first frames are read meanwhile.
        encoder = encoders.enter_context(new_encoder(job, device, max_batch))
        listener.ready(device, checked := encoder.checked)
        workers, batches = encoder.workers, _regroup(decoded, encoder.batch_size)
        encode = clock.timed("encode", partial(_encode, encoder), workers)
        depth = workers * (4 if device.name == "cpu" else 2)  # a GPU's batches are large
        encoded = stages.ordered_map(encode, batches, workers, depth, use_one_core)

        write = clock.timed("write", partial(write_unit, job), 1)
        for unit in stages.prefetch(_collect(encoded, job, listener), depth=1):
            result = write(unit)
            if encoder.checked is not checked:
                listener.ready(device, checked := encoder.checked)
            listener.done(unit.number, result, clock.lap() | {"gpu": encoder.take_busy_seconds()})


def _decode(job: Job, item: TaskChunk) -> Batch:
    unit, position, chunk = item
    if chunk is None:
        return Batch(unit, np.arange(0), [], is_last=True)
    task = unit.tasks[position]
    rows, shift = chunk.rows, unit.starts[position] - task.start
    if isinstance(frames := chunk.images, Encoded):
        frames, errors, animated, versions = decode_chunk(task.input, chunk, job.fitting)
        unit.versions[rows + shift] = versions
        unit.animated.update(row + shift for row in animated)
        unit.row_errors.update({row + shift: error for row, error in errors.items()})
        rows = np.setdiff1d(rows, list(errors)) if errors else rows
    numbers = rows + shift
    if job.views:
        frames = job.views.apply(frames, task.input.ids(rows))
        numbers = np.add.outer(numbers * job.frames_per_row, np.arange(job.frames_per_row)).ravel()
    return Batch(unit, numbers, [frames], is_last=False)


def _regroup(decoded: Iterable[Batch], size: int) -> Iterator[Batch]:
    """Yield full batches, which run across inputs but not across units. No pixel is copied."""
    numbers, parts, room = list[Int64s](), list[Frames](), size
    for unit, waiting, some, is_last in decoded:
        for frames in some:
            while len(frames):
                numbers.append(waiting[:room])
                parts.append(frames[:room])
                waiting, frames, room = waiting[room:], frames[room:], room - len(parts[-1])
                if room == 0:
                    yield Batch(unit, np.concatenate(numbers), parts, is_last=False)
                    numbers, parts, room = [], [], size
        if is_last:
            yield Batch(unit, np.concatenate([*numbers, waiting]), parts, is_last=True)
            numbers, parts, room = [], [], size


def _encode(encoder: Encoder, batch: Batch) -> tuple[Batch, Arrays]:
    if not batch.frames:
        return batch, {}
    latents = encoder.encode(batch.frames)
    if len(overflowed := encoder.fix_overflows(batch.frames, latents)):
        rows = batch.numbers[overflowed] // encoder.job.frames_per_row
        batch.unit.overflowed.update(rows.tolist())
    return batch._replace(frames=[]), latents


def _collect(
    encoded: Iterable[tuple[Batch, Arrays]], job: Job, listener: Listener
) -> Iterator[OpenUnit]:
    """Put latents at their rows, and yield each unit when it has all of them."""
    for (unit, numbers, _, is_last), latents in encoded:
        rows = unit.starts[-1]
        unit.latents = unit.latents or {
            name: np.zeros((rows, *field["shape"]), field["dtype"])
            for name, field in job.fields.items()
        }
        with np.errstate(over="ignore"):  # an overflow of float16 fails its row when it is written
            for name, values in latents.items():
                by_frame = unit.latents[name].reshape(rows * job.frames_per_row, *values.shape[1:])
                by_frame[numbers] = values
        listener.advanced(len(numbers))
        if is_last:
            yield unit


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
