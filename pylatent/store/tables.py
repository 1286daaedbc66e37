"""A store's rows as .npy files or a Parquet file, a block at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import IO, Any

import numpy as np
import numpy.typing as npt

from ..common.messages import log
from ..common.rows import Array, Arrays, Int64s, LazyIds
from ..errors import PylatentError, import_extra
from .episodes import by_row, is_of_steps
from .fields import Field, RaggedField
from .manifest import usual_values
from .reader import Store

Create = Callable[[str], IO[bytes]]  # opens a new file by its relative path

_BLOCK_BYTES = 32 << 20
_BLOCK_ROWS = 1 << 16
_TEXT_ROWS = 512  # a text's length is not known until it is read
# NumPy pads each string to the longest, at 4 bytes a character. It may take this much, or else
# this many times the text's own size.
_PADDED_BYTES, _PADDED_TIMES = 16 << 20, 16


def _blocks(store: Store, row_bytes: int, most: int | None = None) -> Iterator[slice]:
    step = max(min(_BLOCK_BYTES // max(row_bytes, 1), most or _BLOCK_ROWS), 1)
    return (slice(start, start + step) for start in range(0, len(store), step))


def _row_bytes(store: Store, name: str) -> int:
    column = (store.manifest["label_fields"] | store.manifest["fields"])[name]
    return usual_values({name: column}) * store[name].dtype.itemsize


def _names(store: Store) -> list[str]:
    names = store.fields + store.label_fields
    if taken := {"id", "ids", *["episode_starts"] * store.has_episodes}.intersection(names):
        raise PylatentError(
            f"{store.path}: has a field {min(taken)}, a name that export needs. "
            "Read it with open_store, or give the model's output another name."
        )
    return names


def _episode_columns(store: Store) -> Arrays:
    """Return the episodes' per-frame arrays by row. "has_step" marks the rows that have actions."""
    if not store.has_episodes:
        return {}
    try:
        steps = [own for own in store.steps() if own.arrays]
        taken = {*_names(store), "id", "ids", "episode_starts", "has_step"}
        columns = by_row(store.path, steps, len(store), taken)
    except PylatentError as error:
        log.warning("%s The export has no side arrays. Export to npz for those.", error)
        return {}
    if any(map(is_of_steps, columns)):
        columns["has_step"] = has_step = np.zeros(len(store), bool)
        for own in steps:
            has_step[own.first : own.first + own.usable] = True
    flat: Arrays = {}
    for name, values in columns.items():
        name = name.replace("/", ".")  # it becomes a file's name
        while name in flat or (name in taken and name != "has_step"):
            name = f"side_{name}"
        flat[name] = values
    return flat


def write_npy(store: Store, create: Create) -> None:
    """Write each field and column, the ids, and any episodes' starts and arrays as .npy files."""
    for name in _names(store):
        column, blocks = store[name], _blocks(store, _row_bytes(store, name))
        if isinstance(column, RaggedField):
            _write_ragged(store, create, column)
        elif column.is_text:
            _write_text(store, create, column)
        else:
            _write_array(create, name, column.dtype, column.shape, map(column.take, blocks))
    longest = max(map(len, store.ids), default=0)
    _write_padded(store, create, "ids", store.ids, longest)
    if store.has_episodes:
        with create("episode_starts.npy") as file:
            np.save(file, store.episode_starts)
    for name, values in _episode_columns(store).items():
        with create(f"{name}.npy") as file:
            np.save(file, values.astype(str) if values.dtype.hasobject else values)


def _write_array(
    create: Create, name: str, dtype: npt.DTypeLike, shape: tuple[int, ...], parts: Iterable[Any]
) -> None:
    with create(f"{name}.npy") as file:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for part in parts:
            file.write(np.asarray(part, dtype).tobytes())


def _write_offsets(store: Store, create: Create, name: str, lengths: Iterable[Int64s]) -> int:
    """Write where each row starts, and then the total, which is also returned."""
    total = 0

    def ends() -> Iterator[Int64s]:
        nonlocal total
        for some in lengths:
            yield total + some.cumsum()
            total += int(some.sum())

    _write_array(create, f"{name}_offsets", np.int64, (len(store) + 1,), chain([0], ends()))
    return total


def _write_ragged(store: Store, create: Create, field: RaggedField) -> None:
    name, axes = f"ragged/{field.name}", len(field.shape) - 1
    shapes = map(field.shapes_of, _blocks(store, 0))
    _write_array(create, f"{name}_shapes", np.int64, (len(store), axes), shapes)
    sizes = (field.shapes_of(rows).prod(1) for rows in _blocks(store, 0))
    total = _write_offsets(store, create, name, sizes)
    rows = chain.from_iterable(map(field.take, _blocks(store, _row_bytes(store, field.name))))
    _write_array(create, f"{name}_values", field.dtype, (total,), rows)


def _write_text(store: Store, create: Create, field: Field) -> None:
    """Write a column as UTF-8 with offsets, and also as an array of strings if that is cheap."""
    name, longest, ends_in_nul = f"texts/{field.name}", 0, False

    def encoded() -> Iterator[list[bytes]]:
        nonlocal longest, ends_in_nul
        for texts in map(field.take, _blocks(store, 0, _TEXT_ROWS)):
            longest = max(longest, *map(len, texts))
            ends_in_nul |= any(text.endswith("\0") for text in texts)
            yield [text.encode(errors="surrogateescape") for text in texts]

    lengths = (np.fromiter(map(len, texts), np.int64) for texts in encoded())
    total = _write_offsets(store, create, name, lengths)
    data = (np.frombuffer(b"".join(texts), np.uint8) for texts in encoded())
    _write_array(create, f"{name}_bytes", np.uint8, (total,), data)
    if (padded := 4 * longest * len(store)) > max(_PADDED_BYTES, _PADDED_TIMES * total):
        problem = f"pad its {total / 1e6:,.1f} MB to {padded / 1e6:,.1f} MB"
    elif ends_in_nul:
        problem = "drop the NUL at the end of a text"
    else:
        return _write_padded(store, create, field.name, field, longest)
    return log.warning(
        "%s: is exported only as %s_bytes.npy with %s_offsets.npy, since an array of strings "
        "would %s.",
        *(field.name, name, name, problem),
    )


def _write_padded(
    store: Store, create: Create, name: str, texts: Field | LazyIds, longest: int
) -> None:
    dtype = np.dtype(f"<U{max(longest, 1)}")
    parts = (texts[rows] for rows in _blocks(store, dtype.itemsize))
    _write_array(create, name, dtype, (len(store),), parts)


def write_parquet(store: Store, file: IO[bytes]) -> None:
    """Write a table with an id column, and a column of values or nested lists for each field."""
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")

    def as_text(texts: Iterable[str]) -> Any:
        # Parquet's text is UTF-8, which a file's name need not be.
        raw = (text.encode(errors="surrogateescape") for text in texts)
        return arrow.array([x.decode(errors="backslashreplace") for x in raw], arrow.string())

    def as_arrow(field: Field | RaggedField, rows: slice) -> Any:
        values = field.take(rows)
        if field.is_text:
            return as_text(values)
        if isinstance(field, RaggedField):
            shapes = field.shapes_of(rows)
            values = np.concatenate([np.empty(0, field.dtype), *values], axis=None)
        column = arrow.array(values.reshape(-1))
        for axis, length in reversed(list(enumerate(field.shape[1:]))):
            if length is None:
                offsets = np.append(0, shapes[:, axis].repeat(shapes[:, :axis].prod(1)).cumsum())
                column = arrow.ListArray.from_arrays(arrow.array(offsets, arrow.int32()), column)
            else:
                column = arrow.FixedSizeListArray.from_arrays(column, length)
        return column

    def side_column(values: Array) -> Any:
        column = as_text(values.ravel()) if values.dtype.hasobject else arrow.array(values.ravel())
        for axis in range(values.ndim - 1, 0, -1):
            offsets = np.arange(math.prod(values.shape[:axis]) + 1) * values.shape[axis]
            column = arrow.ListArray.from_arrays(arrow.array(offsets, arrow.int32()), column)
        return column

    def table(rows: slice) -> Any:
        columns = {name: as_arrow(store[name], rows) for name in names}
        columns |= {name: side_column(values[rows]) for name, values in side.items()}
        return arrow.table({"id": as_text(store.ids[rows])} | columns)

    names, side = _names(store), _episode_columns(store)
    most = _TEXT_ROWS if any(store[name].is_text for name in names) else None
    blocks = _blocks(store, sum(_row_bytes(store, name) for name in names), most)
    with parquet.ParquetWriter(file, table(slice(0)).schema, use_dictionary=False) as writer:
        for tables in _row_groups(map(table, blocks)):
            writer.write_table(arrow.concat_tables(tables))


def _row_groups(tables: Iterable[Any]) -> Iterator[list[Any]]:
    """Gather small tables, since each row group adds to the file's footer."""
    group, size, rows = [], 0, 0
    for table in tables:
        group.append(table)
        size, rows = size + table.nbytes, rows + len(table)
        if 2 * size >= _BLOCK_BYTES or rows >= _BLOCK_ROWS:
            yield group
            group, size, rows = [], 0, 0
    if group:
        yield group
