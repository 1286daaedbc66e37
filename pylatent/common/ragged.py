"""Ragged columns, whose rows differ in shape. One is a 1-D array of objects, each an array."""

from collections.abc import Iterable

import numpy as np

from .rows import Array, Arrays


def ragged(rows: Iterable[Array | None]) -> Array:
    """Return the rows as a ragged column, even if they have one shape. A failed row is None."""
    return np.fromiter(rows, object)


def are_finite(column: Array) -> Array:
    """Return a mask of the rows with no NaN or infinity. A row that is None has neither."""
    if column.dtype.hasobject:
        return np.array([row is None or np.isfinite(row).all() for row in column], bool)
    return np.asarray(np.isfinite(column).all(axis=tuple(range(1, column.ndim))))


def ragged_arrays(name: str, column: Array) -> Arrays:
    """Return a ragged column as three arrays: its values, and each row's offset and shape."""
    rows = list(column) or [np.empty(0, np.float32)]  # a shard may hold only empty episodes
    shapes = np.array([row.shape for row in rows], np.int64)[: len(column)]
    return {
        f"{name}_values": np.concatenate([row.ravel() for row in rows]),
        f"{name}_offsets": np.append(0, shapes.prod(1).cumsum()),
        f"{name}_shapes": shapes,
    }


def reshaped(flat_rows: Iterable[Array], shapes: Array) -> Array:
    """Return a ragged column from each row's values and shape."""
    return ragged(map(np.reshape, flat_rows, shapes.tolist()))
