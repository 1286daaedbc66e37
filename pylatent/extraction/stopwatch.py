"""Time by stage."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """Stages overlap, so their sum can exceed the run's time."""

    def __init__(self) -> None:
        self._seconds = defaultdict[str, float](float)
        self._lock = threading.Lock()

    @contextmanager
    def __call__(self, stage: str, shared_by: int = 1) -> Iterator[None]:
        start = time.perf_counter()
        yield
        with self._lock:
            self._seconds[stage] += (time.perf_counter() - start) / shared_by

    def lap(self) -> dict[str, float]:
        """The times since the last lap."""
        with self._lock:
            seconds, self._seconds = self._seconds, defaultdict(float)
        return seconds
