"""Reading, encoding and writing, on threads of their own, with a bounded amount between them."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import torch

from ..datasets.base import Frames
from ..models import Model
from ..store.shard import Part
from ..store.tensors import Arrays
from ..store.writer import StoreWriter
from .plan import Unit
from .reading import Reading, read_units

# Enough to keep the encoder busy while the next episode is inflated.
_FRAMES_AHEAD = 1024


class Stopwatch:
    """Seconds by stage. Stages overlap, so their sum can exceed the run's time."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("plan", "read", "encode", "write"), 0.0)
        self._lock = threading.Lock()

    @contextmanager
    def __call__(self, stage: str, shared_by: int = 1) -> Iterator[None]:
        start = time.perf_counter()
        yield
        with self._lock:
            self.seconds[stage] += (time.perf_counter() - start) / shared_by


class Pipeline:
    def __init__(self, model: Model, max_value: float, batch_size: int, timed: Stopwatch) -> None:
        self._model = model
        self._max_value = max_value
        self._batch_size = batch_size
        self._timed = timed
        self.frames_encoded = 0

    def encode(self, frames: Frames) -> Arrays:
        latents = self._model.encode(frames, max_value=self._max_value, batch_size=self._batch_size)
        return {name: values.cpu().numpy() for name, values in latents.items()}

    def encode_nothing(self) -> Arrays:
        """Each field with no rows, which shows its dtype and shape."""
        blank = np.zeros((1, *self._model.input.shape), np.uint8)
        return {name: values[:0] for name, values in self.encode(blank).items()}

    def run(self, units: list[Unit], writer: StoreWriter, advance: Callable[[int], None]) -> None:
        """Store the units. Inputs that fail are noted in the writer's manifest."""
        nothing = self.encode_nothing()
        batches = [nothing]
        writing: Future[None] | None = None
        with (
            ThreadPoolExecutor(1, "pylatent-write") as pool,
            closing(self._encoded(units)) as items,
        ):
            for item in items:
                if isinstance(item, list):
                    if writing:
                        writing.result()
                    writing = pool.submit(self._write, writer, item, batches)
                    batches = [nothing]
                else:
                    batches.append(item)
                    frames = len(next(iter(item.values())))
                    self.frames_encoded += frames
                    advance(frames)
            if writing:
                writing.result()

    def _encoded(self, units: list[Unit]) -> Generator[Arrays | list[Reading], None, None]:
        """What `read_units` gives, in its order, with each batch encoded."""
        items = read_units(units, self._model.input, self._batch_size)
        threads = torch.get_num_threads()

        def encode(frames: Frames) -> Arrays:
            with self._timed("encode", shared_by=threads):
                return self.encode(frames)

        def read_one() -> Future[Arrays] | list[Reading] | None:
            with self._timed("read"):
                item = next(items, None)
            return encoders.submit(encode, item) if isinstance(item, np.ndarray) else item

        with (
            closing(items),
            _one_core_each(threads) as encoders,
            ThreadPoolExecutor(1, "pylatent-read") as reader,
        ):
            depth = 2 * threads + _FRAMES_AHEAD // max(self._batch_size, 16)
            ahead = deque(reader.submit(read_one) for _ in range(depth))
            while (item := ahead.popleft().result()) is not None:
                yield item if isinstance(item, list) else item.result()
                ahead.append(reader.submit(read_one))

    def _write(self, writer: StoreWriter, readings: list[Reading], batches: list[Arrays]) -> None:
        with self._timed("write"):
            fields = {name: np.concatenate([b[name] for b in batches]) for name in batches[0]}
            parts, row = [], 0
            for reading in readings:
                latents = {
                    name: values[row : row + reading.rows] for name, values in fields.items()
                }
                row += reading.rows
                if failure := reading.failure or _non_finite(reading, latents):
                    writer.manifest["failures"].setdefault(reading.task.input.path, failure)
                elif reading.piece:
                    parts.append(Part(reading.piece, latents, reading.side_arrays))
            if parts:
                writer.add(parts)


@contextmanager
def _one_core_each(threads: int) -> Iterator[ThreadPoolExecutor]:
    """A batch a core, because a batch split over all cores stalls whenever one of them is busy."""

    def use_one_core() -> None:
        torch.get_num_threads()  # a thread's first call resets its count to the global one
        torch.set_num_threads(1)

    try:
        with ThreadPoolExecutor(threads, "pylatent-encode", use_one_core) as pool:
            yield pool
    finally:
        torch.set_num_threads(threads)


def _non_finite(reading: Reading, latents: Arrays) -> str:
    for name, values in latents.items():
        if not np.isfinite(values).all():
            frame = reading.task.start + np.argwhere(~np.isfinite(values))[0, 0]
            return (
                f"{reading.task.input.file}: frame {frame} gives NaN or infinity in {name}. "
                "Check the model's weights."
            )
    return ""
