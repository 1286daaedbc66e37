"""A LeRobot dataset's Parquet files, which have a row for each frame of one or more episodes."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ....common.rows import Array, Arrays, Int64s, by_owner
from ....io.files import Stamp
from ....io.remote import AnyPath
from ..tables.values import image_cells

_IMAGES_AT_ONCE = 32


class Steps(NamedTuple):
    """An episode's rows of a file."""

    rows: Int64s
    arrays: Arrays
    others: list[str]  # the columns that make no array, such as those with missing values


def read_steps(file: AnyPath, images: tuple[str, ...], episode: int) -> Steps:
    """Return an episode's values in every column but `images`."""
    table, episodes = _without_images(file, Stamp.of([file.stat()]), images)
    rows = np.flatnonzero(episodes == episode)
    own = table.take(rows)
    found = {name: _as_array(own[name].combine_chunks()) for name in own.column_names}
    arrays = {name: values for name, values in found.items() if values is not None}
    return Steps(rows, arrays, [name for name in found if name not in arrays])


@lru_cache(2)  # the next episodes are mostly in the same file
def _without_images(file: AnyPath, _: Stamp, images: tuple[str, ...]) -> tuple[Any, Array]:
    with file.open("rb") as opened:
        parquet = pq.ParquetFile(opened)
        names = [name for name in parquet.schema_arrow.names if name not in images]
        if missing := {"episode_index", "timestamp"} - set(names):
            raise ValueError(f"it has no column {min(missing)}")
        table = parquet.read(names, use_threads=False).select(names)
    return table, np.ravel(_as_array(table["episode_index"].combine_chunks()))  # type: ignore[arg-type]


def _as_array(column: Any) -> Array | None:
    """Return numbers, text or evenly nested lists of them as one array."""
    column, shape = getattr(column, "storage", column), [len(column)]
    while not column.null_count and hasattr(column, "value_lengths"):
        if len(lengths := column.value_lengths().unique().to_pylist()) > 1:
            return None
        column, shape = column.flatten(), [*shape, *(lengths or [0])]
    is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
    if column.null_count or not (is_text or pa.types.is_primitive(column.type)):
        return None
    values = column.to_numpy(zero_copy_only=False)
    return np.array(values, str if is_text else None).reshape(shape)


def read_images(file: AnyPath, camera: str, rows: Int64s) -> Iterator[memoryview]:
    """Yield the image files that are stored in those rows of a column."""
    with file.open("rb") as opened:
        parquet = pq.ParquetFile(opened)
        sizes = (parquet.metadata.row_group(n).num_rows for n in range(parquet.num_row_groups))
        for group, _, wanted in by_owner(rows, np.cumsum([0, *sizes])):
            for batch in parquet.iter_batches(_IMAGES_AT_ONCE, [group], [camera], False):
                count = wanted.searchsorted(len(batch))
                for cell in image_cells(batch[camera].take(wanted[:count])) if count else ():
                    if not isinstance(cell, memoryview):
                        raise ValueError(f"a row of {camera} holds no image")
                    yield cell
                if not len(wanted := wanted[count:] - len(batch)):
                    break
