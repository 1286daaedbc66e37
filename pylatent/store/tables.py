"""A store's rows as .npy files or a Parquet file, a block at a time."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..common.rows import Array, LazyIds
from ..errors import PylatentError, import_extra
from .reader import Field, Store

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


def npy_columns(store: Store) -> Iterator[tuple[str, "NpyColumn"]]:
    """Yield the name and contents of each .npy file that an export has."""

    def text_column(texts: Field | LazyIds) -> NpyColumn:
        dtype = np.dtype(f"<U{max(1, *(max(map(len, texts[rows])) for rows in _blocks(store)))}")
        return NpyColumn(dtype, (len(store),), (np.array(texts[r], dtype) for r in _blocks(store)))

    for name in _names(store):
        field = store[name]
        blocks = map(field.__getitem__, _blocks(store))
        yield (
            name,
            text_column(field) if field.is_text else NpyColumn(field.dtype, field.shape, blocks),
        )
    yield "ids", text_column(store.ids)
    if store.has_episodes:
        starts = store.episode_starts
        yield "episode_starts", NpyColumn(starts.dtype, starts.shape, [starts])


class NpyColumn:
    """An array that is written in the .npy format without being held in memory."""

    def __init__(
        self, dtype: np.dtype[Any], shape: tuple[int, ...], blocks: Iterable[Array]
    ) -> None:
        self._header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        self._blocks = blocks

    def write(self, file: IO[bytes]) -> None:
        """Write the header, then each block."""
        np.lib.format.write_array_header_1_0(file, self._header)
        for block in self._blocks:
            file.write(block.tobytes())


def write_npy(store: Store, folder: Path) -> None:
    """Write a .npy file for each field, and for the ids and episode starts."""
    for name, column in npy_columns(store):
        with (folder / f"{name}.npy").open("xb") as file:
            column.write(file)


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
