"""A store's rows as .npy files or a Parquet file, a block at a time."""

import math
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from ..common.rows import Array
from ..errors import PylatentError, import_extra
from .fields import Field
from .reader import Store

_BLOCK_BYTES = 32 << 20
_BLOCK_ROWS = 1 << 16


def _blocks(store: Store) -> Iterator[slice]:
    fields = [store[name] for name in store.fields + store.label_fields]
    row_bytes = sum(math.prod(field.shape[1:]) * field.dtype.itemsize for field in fields)
    step = max(min(_BLOCK_BYTES // max(row_bytes, 1), _BLOCK_ROWS), 1)
    return (slice(start, start + step) for start in range(0, len(store), step))


def _names(store: Store) -> list[str]:
    names = store.fields + store.label_fields
    if taken := {"id", "ids", "episode_starts"}.intersection(names):
        raise PylatentError(
            f"{store.path}: has a field {min(taken)}, a name that export needs. "
            "Read it with open_store, or give the model's output another name."
        )
    return names


def write_npy(store: Store, create: Callable[[str], IO[bytes]]) -> None:
    """Write each field, the ids and any episode starts as .npy files that `create` opens."""
    columns: dict[str, Any] = {name: store[name] for name in _names(store)}
    columns["ids"] = store.ids
    for name, column in columns.items():
        if isinstance(column, Field) and not column.is_text:
            dtype, shape = column.dtype, column.shape
        else:
            longest = (max(map(len, column[rows])) for rows in _blocks(store))
            dtype, shape = np.dtype(f"<U{max([1, *longest])}"), (len(store),)
        with create(f"{name}.npy") as file:
            header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            for rows in _blocks(store):
                file.write(np.asarray(column[rows], dtype).tobytes())
    if store.has_episodes:
        with create("episode_starts.npy") as file:
            np.save(file, store.episode_starts)


def write_parquet(store: Store, file: IO[bytes]) -> None:
    """Write a table with an id column, and a column of nested lists for each field."""
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")

    def as_arrow(values: Array) -> Any:
        if values.dtype == object:
            # Parquet's text is UTF-8, which a file's name need not be.
            raw = (text.encode(errors="surrogateescape") for text in values)
            return arrow.array([x.decode(errors="backslashreplace") for x in raw], arrow.string())
        column = arrow.array(values.reshape(-1))
        for length in reversed(values.shape[1:]):
            column = arrow.FixedSizeListArray.from_arrays(column, length)
        return column

    def table(rows: slice) -> Any:
        columns = {name: store[name][rows] for name in _names(store)}
        columns = {"id": np.array(store.ids[rows], object)} | columns
        return arrow.table({name: as_arrow(values) for name, values in columns.items()})

    with parquet.ParquetWriter(file, table(slice(0)).schema, use_dictionary=False) as writer:
        for rows in _blocks(store):
            writer.write_table(table(rows))
