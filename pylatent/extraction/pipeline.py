"""Reading, encoding and writing, on threads of their own, with a bounded amount between them."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from itertools import repeat, takewhile
from queue import SimpleQueue

from ..kernels.threads import use_one_core
from ..store.tensors import Arrays
from .encoder import Encoder
from .job import Outcome
from .plan import Unit
from .reading import Batch, UnitEnd, batch_units, read_units
from .stopwatch import Stopwatch
from .threads import results_in_order, thread_pool
from .writing import write_unit

# Numbered units, then None.
UnitQueue = SimpleQueue[tuple[int, Unit] | None]


def store_units(
    units: UnitQueue,
    encoder: Encoder,
    timed: Stopwatch,
    advance: Callable[[int], None],
    report: Callable[[int, Outcome], None],
) -> None:
    """`advance` counts encoded frames, and `report` is called once a unit's shard is on disk."""
    job = encoder.job
    with ExitStack() as stack:
        writing = stack.enter_context(thread_pool("write", 1))
        reading = stack.enter_context(thread_pool("read", encoder.readers))
        encoding = stack.enter_context(thread_pool("encode", encoder.workers, use_one_core))
        batching = stack.enter_context(thread_pool("batch", 1))
        feeding = stack.enter_context(thread_pool("feed", 1))
        stack.callback(units.put, None)  # or the feeder would wait for ever
        runs = read_units(iter(units.get, None), job, reading, encoder.readers, feeding, timed)
        items = batch_units(runs, encoder.batch_size)

        def encode(batch: Batch) -> Arrays:
            with timed("encode", shared_by=encoder.workers):
                latents = encoder.encode(batch.runs)
            advance(sum(map(len, batch.runs)))
            return latents

        def start_next() -> Future[Arrays] | UnitEnd | None:
            item = next(items, None)
            return encoding.submit(encode, item) if isinstance(item, Batch) else item

        def write(end: UnitEnd, batches: list[Arrays]) -> None:
            try:
                with timed("write"):
                    outcome = write_unit(job, end.readings, batches)
                report(end.number, outcome)
            except BaseException:
                units.put(None)  # no more may be coming until this one is reported
                raise

        batches: list[Arrays] = []
        written: Future[None] | None = None
        started = results_in_order(map(batching.submit, repeat(start_next)), 4 * encoder.workers)
        for item in takewhile(lambda item: item is not None, started):
            if isinstance(item, Future):
                batches.append(item.result())
            elif item:
                if written:
                    written.result()
                written, batches = writing.submit(write, item, batches), []
        if written:
            written.result()
