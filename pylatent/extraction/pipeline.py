"""Reading, encoding and writing, on threads of their own, with a bounded amount between them."""

from collections.abc import Callable
from concurrent.futures import Future
from itertools import repeat, takewhile

import numpy as np

from ..kernels.threads import use_one_core
from ..store.shard import Part
from ..store.tensors import Arrays
from ..store.writer import StoreWriter
from .encoder import Encoder
from .plan import Unit
from .reading import Batch, Reading, batch_units, read_inputs
from .stopwatch import Stopwatch
from .threads import results_in_order, thread_pool


def store_units(
    units: list[Unit],
    encoder: Encoder,
    writer: StoreWriter,
    timed: Stopwatch,
    advance: Callable[[int], None],
) -> int:
    """Return how many frames were encoded. Inputs that fail are noted in the writer's manifest."""
    with (
        thread_pool("write", 1) as writing,
        thread_pool("read", encoder.readers) as reading,
        thread_pool("encode", encoder.workers, use_one_core) as encoding,
        thread_pool("batch", 1) as batching,
    ):
        runs = read_inputs(units, encoder.model.input, reading, encoder.readers, timed)
        items = batch_units(units, runs, encoder.batch_size)

        def encode(batch: Batch) -> Arrays:
            with timed("encode", shared_by=encoder.workers):
                latents = encoder.encode(batch.runs)
            advance(sum(map(len, batch.runs)))
            return latents

        def start_next() -> Future[Arrays] | list[Reading] | None:
            item = next(items, None)
            return encoding.submit(encode, item) if isinstance(item, Batch) else item

        def write(readings: list[Reading], batches: list[Arrays]) -> None:
            with timed("write"):
                _write_unit(writer, readings, batches)

        batches: list[Arrays] = []
        written: Future[None] | None = None
        frames = 0
        started = results_in_order(map(batching.submit, repeat(start_next)), 4 * encoder.workers)
        for item in takewhile(lambda item: item is not None, started):
            if isinstance(item, Future):
                batches.append(item.result())
            elif item:
                if written:
                    written.result()
                written, batches = writing.submit(write, item, batches), []
                frames += sum(reading.rows for reading in item)
        if written:
            written.result()
    return frames


def _write_unit(writer: StoreWriter, readings: list[Reading], batches: list[Arrays]) -> None:
    fields = {
        name: np.concatenate(
            [np.empty((0, *field["shape"]), field["dtype"]), *(b[name] for b in batches)]
        )
        for name, field in writer.manifest["fields"].items()
    }
    parts, row = [], 0
    for reading in readings:
        latents = {name: values[row : row + reading.rows] for name, values in fields.items()}
        row += reading.rows
        outcome = _non_finite(reading, latents) or reading.outcome
        if isinstance(outcome, str):
            writer.manifest["failures"].setdefault(reading.task.input.path, outcome)
        else:
            parts.append(Part(outcome, latents, reading.side_arrays))
    if parts:
        writer.add(parts)


def _non_finite(reading: Reading, latents: Arrays) -> str:
    for name, values in latents.items():
        if not np.isfinite(values).all():
            frame = reading.task.start + np.argwhere(~np.isfinite(values))[0, 0]
            return (
                f"{reading.task.input.file}: frame {frame} gives NaN or infinity in {name}. "
                "Use a higher --precision, or check the model's weights."
            )
    return ""
