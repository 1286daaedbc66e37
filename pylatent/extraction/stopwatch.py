"""Time by stage."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """Stages overlap, so their sum can exceed the run's time."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("prepare", "read", "encode", "write"), 0.0)
        self._lock = threading.Lock()

    @contextmanager
    def __call__(self, stage: str, shared_by: int = 1) -> Iterator[None]:
        start = time.perf_counter()
        yield
        with self._lock:
            self.seconds[stage] += (time.perf_counter() - start) / shared_by
