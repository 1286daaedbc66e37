"""A byte string for each of many rows, kept in a temporary file and not in memory."""

import os
import tempfile
import weakref
from typing import Any

import numpy as np

from ..common.rows import Int64s


class SpillFile:
    """An unnamed temporary file. One thread adds to it, and then any may read slices of it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="pylatent-")  # noqa: SIM115
        self._size = 0
        weakref.finalize(self, self._file.close)

    def add(self, data: bytes) -> tuple[int, int]:
        """Append the bytes, and return their start and stop."""
        start, self._size = self._size, self._size + self._file.write(data)
        return start, self._size

    def flush(self) -> None:
        """Write what is buffered, as must be done before a fork."""
        self._file.flush()

    def __getitem__(self, span: slice) -> bytes:
        self.flush()
        return os.pread(self._file.fileno(), span.stop - span.start, span.start)


class Spilled:
    """Some rows of a `SpillFile`. It is pickled with the bytes of those rows alone."""

    def __init__(self, data: SpillFile | bytes, spans: Int64s) -> None:
        self._data, self._spans = data, spans

    def __getitem__(self, rows: Int64s | slice) -> "Spilled":
        return Spilled(self._data, self._spans[rows])

    def read(self) -> list[bytes]:
        """Return each row's bytes."""
        data = self._data
        return [data[start:stop] if start < stop else b"" for start, stop in self._spans.tolist()]

    def __reduce__(self) -> tuple[Any, ...]:
        edges = np.append(0, np.diff(self._spans).cumsum())
        return Spilled, (b"".join(self.read()), np.stack([edges[:-1], edges[1:]], 1))
