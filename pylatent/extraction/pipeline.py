"""Reading, encoding and writing, on threads of their own, with a bounded amount between them."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from itertools import chain, islice, repeat, takewhile
from queue import SimpleQueue
from typing import Protocol

import torch

from ..common.rows import Arrays
from ..common.threads import results_in_order, thread_pool, use_one_core
from .encoder import CpuEncoder, Place
from .gpu_encoder import GpuEncoder
from .job import Job, Outcome
from .plan import Unit
from .reading import Batch, UnitEnd, batch_units, read_units
from .self_check import Checked, measure_error
from .stopwatch import Stopwatch
from .writing import write_unit

ENCODERS = {"cpu": CpuEncoder, "cuda": GpuEncoder}
_MAX_READERS = 32

# Numbered units, then None.
UnitQueue = SimpleQueue[tuple[int, Unit] | None]


class Listener(Protocol):
    def ready(self, checked: Checked) -> None:
        """Has returned before any shard is written."""

    def advanced(self, frames: int) -> None: ...

    def done(self, number: int, outcome: Outcome, seconds: dict[str, float]) -> None:
        """A unit's shard is on disk. `seconds` are by stage, since the last call."""


def store_units(job: Job, place: Place, frames: int, units: UnitQueue, listener: Listener) -> None:
    """One device's work. No batch is larger than `frames`."""
    timed, kind = Stopwatch(), torch.device(place.device).type
    readers = min(max(place.threads, 1 if kind == "cpu" else 2), _MAX_READERS)
    with ExitStack() as device, ExitStack() as stack:
        writing = stack.enter_context(thread_pool("write", 1))
        reading = stack.enter_context(thread_pool("read", readers))
        batching = stack.enter_context(thread_pool("batch", 1))
        feeding = stack.enter_context(thread_pool("feed", 1))
        stack.callback(units.put, None)  # or the feeder would wait for ever
        runs = read_units(iter(units.get, None), job, reading, readers, feeding, timed)
        first = batching.submit(list, islice(runs, 1))  # reading starts while the encoder is made

        encoder = device.enter_context(ENCODERS[kind](job, place, frames))
        checked = Checked(encoder.batch_size, measure_error(encoder))
        encoding = stack.enter_context(thread_pool("encode", encoder.workers, use_one_core))

        def in_writers_turn(function: Callable[..., None], *arguments: object) -> Future[None]:
            def call() -> None:
                try:
                    function(*arguments)
                except BaseException:
                    units.put(None)  # no more may come, and they must not be waited for
                    raise

            return writing.submit(call)

        written = in_writers_turn(listener.ready, checked)
        items = batch_units(chain(first.result(), runs), encoder.batch_size)

        def encode(batch: Batch) -> Arrays:
            with timed("encode", shared_by=encoder.workers):
                latents = encoder.encode(batch.runs)
            listener.advanced(sum(map(len, batch.runs)))
            return latents

        def start_next() -> Future[Arrays] | UnitEnd | None:
            item = next(items, None)
            return encoding.submit(encode, item) if isinstance(item, Batch) else item

        def write(end: UnitEnd, batches: list[Arrays]) -> None:
            with timed("write"):
                outcome = write_unit(job, end.readings, batches)
            listener.done(end.number, outcome, timed.lap())

        batches: list[Arrays] = []
        started = results_in_order(map(batching.submit, repeat(start_next)), 4 * encoder.workers)
        for item in takewhile(lambda item: item is not None, started):
            if isinstance(item, Future):
                batches.append(item.result())
            elif item:
                written.result()
                written, batches = in_writers_turn(write, item, batches), []
        written.result()
