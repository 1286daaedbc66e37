"""Numbering a great many paths."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from .rows import Int64s


class PathTable:
    """Distinct paths, numbered in their order. It takes 24 bytes a path, and a dict about 80."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = np.fromiter(paths, object)
        self._hashes = _hashes(self.paths)
        self._order = self._hashes.argsort()
        self._hashes.sort()

    def __len__(self) -> int:
        return len(self.paths)

    def __reduce__(self) -> tuple[Any, ...]:
        return PathTable, (self.paths,)  # each process hashes strings in its own way

    def repeated(self) -> list[str]:
        """Return the paths that were given more than once, though they should be distinct."""
        same = np.flatnonzero(self._hashes[1:] == self._hashes[:-1])
        counts = Counter(self.paths[self._order[np.union1d(same, same + 1)]])
        return [path for path, count in counts.items() if count > 1]

    def number(self, path: str) -> int:
        """Return a path's number, or -1 if it has none."""
        start, stop = (self._hashes.searchsorted(hash(path), side) for side in ("left", "right"))
        return next((n for n in self._order[start:stop].tolist() if self.paths[n] == path), -1)

    def numbers(self, paths: Collection[str]) -> Int64s:
        """Return `number` of each path."""
        wanted = paths if isinstance(paths, np.ndarray) else np.fromiter(paths, object)
        if not (len(self) and len(wanted)):
            return np.full(len(wanted), -1)
        first = self.number(wanted[0])
        if np.array_equal(self.paths[first : first + len(wanted)], wanted):  # as most shards' are
            return np.arange(first, first + len(wanted))
        numbers = self._order.take(self._hashes.searchsorted(_hashes(wanted)), mode="clip")
        # A hash only suggests a number, since two paths may share it.
        for at in np.flatnonzero(self.paths[numbers] != wanted).tolist():
            numbers[at] = self.number(wanted[at])
        return numbers


def _hashes(paths: Collection[str]) -> Int64s:
    return np.fromiter(map(hash, paths), np.int64, len(paths))
