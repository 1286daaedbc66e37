"""Turning Arrow arrays into image files and into a store's columns."""

import json
import math
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from ....common.rows import Array, Int64s
from ....errors import Ambiguous
from ...input import Column

Cell = memoryview | str | None  # of a column of images: the file's bytes, or else its path


def plain_type(kind: Any) -> Any:
    """Return the type that `plain` gives an array of this type."""
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    views = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}
    return views.get(str(kind), kind)


def plain(array: Any) -> Any:
    """Return an array without extension type, dictionary or views."""
    if isinstance(array, pa.ExtensionArray):
        return plain(array.storage)
    if pa.types.is_dictionary(array.type):
        return plain(array.dictionary).take(array.indices)
    return array if array.type == (kind := plain_type(array.type)) else array.cast(kind)


def is_text(kind: Any) -> bool:
    """Return whether a plain type is that of strings."""
    return kind in (pa.string(), pa.large_string())


def is_binary(kind: Any) -> bool:
    """Return whether a plain type is that of bytes of any length."""
    return kind in (pa.binary(), pa.large_binary())


def is_list(kind: Any) -> bool:
    """Return whether a plain type is that of lists, of a fixed length or not."""
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def holds_bytes(kind: Any) -> bool:
    """Return whether a plain type has bytes of any length, at any depth."""
    inner = (plain_type(kind.field(at).type) for at in range(kind.num_fields))
    return is_binary(kind) or any(map(holds_bytes, inner))


def taken(array: Any, rows: Int64s) -> Any:
    """Return increasing rows as a plain array. A few are copied, so that they free the rest."""
    array.validate(full=True)  # an Arrow file's offsets could point anywhere
    if rows[-1] - rows[0] + 1 == len(rows) and 2 * len(rows) >= len(array):
        return plain(array.slice(int(rows[0]), len(rows)))
    return plain(array).take(rows)


def null_paths(name: str, array: Any) -> set[tuple[str, ...]]:
    """Return the column and the fields of it that hold nulls, at any depth of lists."""
    found = set[tuple[str, ...]]()
    if isinstance(array, pa.ExtensionArray):
        return null_paths(name, array.storage)
    if pa.types.is_struct(array.type):
        fields = zip(array.type, array.flatten(), strict=True)
        found = {(name, field.name) for field, values in fields if values.null_count}
    elif is_list(array.type):
        found = null_paths(name, array.values)
    elif pa.types.is_dictionary(array.type):
        found = null_paths(name, array.dictionary)
    return found | {(name,)} if found or array.null_count else found


def image_cells(array: Any) -> list[Cell]:
    """Return each row of a plain column of images. Bytes are views of the array."""
    if pa.types.is_struct(array.type):
        fields = {x.name: plain(v) for x, v in zip(array.type, array.flatten(), strict=True)}
        data = image_cells(fields.get("bytes", nothing := pa.nulls(len(array))))
        paths = fields.get("path", nothing).to_pylist() if None in data else data
        return [path if view is None else view for view, path in zip(data, paths, strict=True)]
    if not is_binary(array.type):
        return list(array.to_pylist())
    _, offsets, buffer = array.buffers()
    ends = np.frombuffer(offsets, "i4" if array.type == pa.binary() else "i8")[array.offset :]
    bounds, whole = ends[: len(array) + 1].tolist(), memoryview(buffer or b"").cast("B")
    cells: list[Cell] = [whole[start:stop] for start, stop in pairwise(bounds)]
    for row in np.flatnonzero(_are_null(array)).tolist():
        cells[row] = None
    return cells


def _are_null(array: Any) -> Array:
    if not array.null_count:
        return np.zeros(len(array), bool)
    return np.asarray(array.is_null().to_numpy(zero_copy_only=False))


def column_values(array: Any, column: Column) -> tuple[Array, Array]:
    """Return a plain array as a store's column, and whether each of its values was null."""
    if column.dtype == "str":
        return np.array(_as_texts(array), object), _are_null(array)
    is_null = np.ones((len(array), *column.shape), bool)
    values = np.full(is_null.shape, math.nan if "float" in column.dtype else 0, column.dtype)
    leaves, present = array.drop_null(), ~_are_null(array)
    while is_list(leaves.type):
        leaves = plain(leaves.flatten())
    shape = (int(present.sum()), *column.shape)
    if present.any():
        if len(leaves) != math.prod(shape):
            raise Ambiguous(f"some of its arrays do not have the shape {column.shape}. Fix those.")
        is_null[present] = _are_null(leaves).reshape(shape)
        values[~is_null] = leaves.drop_null().to_numpy(zero_copy_only=False)
    return values, is_null


def _as_texts(array: Any) -> list[str]:
    if pa.types.is_nested(array.type):
        return [
            "" if value is None else json.dumps(value, ensure_ascii=False, default=_as_text)
            for value in array.to_pylist()
        ]
    if pa.types.is_temporal(array.type):
        array = array.cast(pa.string())  # Python's own types would drop nanoseconds
    return ["" if value is None else _as_text(value) for value in array.to_pylist()]


def _as_text(value: object) -> str:
    return value.hex() if isinstance(value, bytes) else str(value)
