"""Row numbers and ids, for anything that is a run of inputs laid end to end."""

import re
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from functools import cached_property
from operator import itemgetter
from typing import Any, TypeVar, overload

import numpy as np
import numpy.typing as npt

T = TypeVar("T")
Array = npt.NDArray[Any]
Arrays = dict[str, Array]
Int64s = npt.NDArray[np.int64]
Rows = int | slice | Sequence[int] | npt.NDArray[Any]

_DIGITS = re.compile(r"([0-9]+)")
_IDS_AT_ONCE = 1 << 14


class Kind(IntEnum):
    """What an input's rows are. Stores hold these numbers."""

    NUMBERED = 0  # the rows of an array or of a file of records
    EPISODE = 1  # frames that follow each other in time, and are stored all or not at all
    FILES = 2  # image files, each of which is stored under its own path
    NAMED = 3  # the members of an archive


def row_id(path: str, name: str | int | None) -> str:
    """Return a row's id, from its file's path and its name or number in that file, if any."""
    return path if name is None else f"{path}:{name}"


def natural_order(path: str) -> str:
    """Return the sort key for source order: folder by folder, with 2 before 10."""
    if "/" in path:
        return "\0".join(map(natural_order, path.split("/")))
    # A string sorts several times faster than a list of texts and numbers.
    runs = _DIGITS.split(path)
    for index in range(1, len(runs), 2):
        digits = runs[index].lstrip("0")
        runs[index] = f"\1{chr(len(digits))}{digits}"
    return f"{''.join(runs)}\0{path}"


def row_numbers(rows: Rows, length: int) -> Int64s:
    """Turn an integer, slice, list or mask into row numbers, in an array of the same shape."""
    if isinstance(rows, slice):
        return np.arange(*rows.indices(length))
    numbers = np.asarray(rows)
    if numbers.dtype == bool and numbers.shape == (length,):
        return np.flatnonzero(numbers)
    if numbers.size and numbers.dtype.kind not in "iu":
        raise IndexError(
            f"rows are picked by integers, a slice or a mask of {length}, not {rows!r}"
        )
    outside = (numbers < -length) | (numbers >= length)
    if outside.any():
        raise IndexError(f"{numbers[outside].flat[0]} is out of range for a length of {length}")
    numbers = numbers.astype(np.int64)
    return np.where(numbers < 0, numbers + length, numbers)


def narrowed(integers: Array) -> Array:
    """Return a copy in the narrowest signed dtype that holds the values."""
    widest = min(int(integers.min(initial=0)), -1 - int(integers.max(initial=0)))
    return integers.astype(np.min_scalar_type(widest))


def picked(items: Sequence[T], numbers: Int64s) -> list[T]:
    """Return the items that have those numbers."""
    if len(numbers) < 2:  # for which itemgetter gives no tuple
        return [items[number] for number in numbers.tolist()]
    first, step = int(numbers[0]), int(numbers[1] - numbers[0])
    if first >= 0 and step > 0 and (np.diff(numbers) == step).all() and numbers[-1] < len(items):
        return list(items[first : numbers[-1] + 1 : step])
    return list(itemgetter(*numbers.tolist())(items))


def grouped(keys: Int64s) -> Iterator[tuple[int, Int64s]]:
    """Yield each distinct key, in increasing order, with the positions that have it."""
    order = np.argsort(keys, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        if len(places):
            yield int(keys[places[0]]), places


def occurrences(numbers: Int64s) -> Int64s:
    """Return, for each number, how many times it has come before."""
    order = np.argsort(numbers, kind="stable")
    counts, ascending = np.empty_like(order), numbers[order]
    counts[order] = np.arange(len(order)) - ascending.searchsorted(ascending)
    return counts


def by_owner(numbers: Int64s, starts: Int64s) -> Iterator[tuple[int, Int64s, Int64s]]:
    """Group rows by the range that holds them: its number, their positions, their offsets."""
    for owner, places in grouped(np.searchsorted(starts, numbers, "right") - 1):
        yield owner, places, numbers[places] - starts[owner]


class LazyIds(Sequence[str]):
    """Each row's id, made when asked for. The first search reads all, and keeps 8 bytes of each."""

    def __init__(self, starts: Int64s, ids_in: Callable[[int, Int64s], list[str]]) -> None:
        self._starts = starts  # each range's first row, then the number of rows
        self._ids_in = ids_in  # from a range's number and offsets in it

    def __len__(self) -> int:
        return int(self._starts[-1])

    @overload
    def __getitem__(self, rows: int) -> str: ...
    @overload
    def __getitem__(self, rows: slice | Sequence[int] | npt.NDArray[Any]) -> list[str]: ...
    def __getitem__(self, rows: Rows) -> str | list[str]:
        numbers = row_numbers(rows, len(self))
        ids = np.empty(numbers.size, object)
        for owner, places, offsets in by_owner(numbers.ravel(), self._starts):
            ids[places] = self._ids_in(owner, offsets)
        found: str | list[str] = ids.reshape(numbers.shape).tolist()
        return found

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), _IDS_AT_ONCE):
            yield from self[start : start + _IDS_AT_ONCE]

    def __contains__(self, value: object) -> bool:
        return bool(self._rows_of(value))

    def count(self, value: object) -> int:
        """Return how many rows have that id."""
        return len(self._rows_of(value))

    def index(self, value: object, start: int = 0, stop: int | None = None) -> int:
        """Return the first row that has that id."""
        allowed = range(len(self))[start:stop]
        for row in self._rows_of(value):
            if row in allowed:
                return row
        raise ValueError(f"{value!r} is not among the ids")

    def _rows_of(self, value: object) -> list[int]:
        if not isinstance(value, str):
            return []
        first, keys = hash(value) & ~self._row_mask, self._keys
        found = keys[keys.searchsorted(first) : keys.searchsorted(first | self._row_mask, "right")]
        rows = (found & self._row_mask).tolist()  # other ids may have the same hash
        return [row for row, name in zip(rows, self[rows], strict=True) if name == value]

    @cached_property
    def _row_mask(self) -> int:
        return (1 << len(self).bit_length()) - 1

    @cached_property
    def _keys(self) -> Int64s:
        """Each id's hash with its row in the low bits, sorted."""
        keys = np.fromiter(map(hash, self), np.int64, len(self))
        keys &= ~self._row_mask
        for start in range(0, len(self), _IDS_AT_ONCE):
            block = keys[start : start + _IDS_AT_ONCE]
            block |= np.arange(start, start + len(block))
        keys.sort()
        return keys

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyIds, (self._starts, self._ids_in)  # each process hashes strings in its own way

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"<{len(self):,} ids: {', '.join(self[:3])}{', ...' if len(self) > 3 else ''}>"
