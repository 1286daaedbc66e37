"""Reading some rows of some columns of a Parquet or Arrow file, in bounded memory."""

import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from ....common.rows import Int64s
from ....io.remote import AnyPath, RemotePath
from .footer import null_counts
from .names import is_parquet
from .values import holds_bytes, null_paths, plain_type, taken

_BATCH_BYTES, _BATCH_ROWS = 8 << 20, 1024
_BUFFER_BYTES = 1 << 20
_FILE_MAGIC = b"ARROW1"  # a stream has none
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"

Batch = dict[str, Any]  # an Arrow array for each column


class Groups(NamedTuple):
    """The parts of a table at which reading can start: Parquet's row groups."""

    starts: Int64s  # each one's first row, then the number of rows
    sizes: list[int]  # the bytes of each in memory, or 0 if it is read in place


class Table(ABC):
    """An open file."""

    schema: Any

    @property
    @abstractmethod
    def groups(self) -> Groups:
        """Its row groups."""

    @abstractmethod
    def null_paths(self) -> set[tuple[str, ...]]:
        """Return the columns and the fields of structs that may hold nulls."""

    @abstractmethod
    def batches(self, group: int, columns: Sequence[str]) -> Iterator[Any]:
        """Yield a group's rows as record batches."""

    def locate(self, group: int, column: str, values: Iterator[object]) -> Int64s | None:
        """Return where the file has each of a group's binary values, if it has all as they are."""
        return None


class _Parquet(Table):
    def __init__(self, stream: Any) -> None:
        self._stream = stream
        # With a buffer it reads a page at a time, since a row group may be gigabytes.
        self._file = pq.ParquetFile(
            stream, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        self.schema, metadata = self._file.schema_arrow, self._file.metadata
        self._groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        self._leaves = list(map(tuple, self._file.reader.column_paths))
        if self.groups.starts[-1] != metadata.num_rows:
            raise ValueError("its row groups do not add up to its number of rows")

    @cached_property
    def groups(self) -> Groups:
        starts = np.cumsum([0, *(group.num_rows for group in self._groups)])
        return Groups(starts, [max(group.total_byte_size, 1) for group in self._groups])

    def null_paths(self) -> set[tuple[str, ...]]:
        found = set[tuple[str, ...]]()
        for group, counts in zip(self._groups, null_counts(self._stream), strict=True):
            for leaf, count in zip(self._leaves, counts, strict=True):
                if group.num_rows and count != 0:
                    found |= {leaf[:1], leaf[:2]}
        return found

    def batches(self, group: int, columns: Sequence[str]) -> Iterator[Any]:
        rows = _BATCH_ROWS
        if any(holds_bytes(plain_type(self.schema.field(name).type)) for name in columns):
            fitting = _BATCH_BYTES * self._groups[group].num_rows // self.groups.sizes[group]
            rows = min(max(fitting, 1), rows)
        yield from self._file.iter_batches(rows, [group], columns, use_threads=False)

    def locate(self, group: int, column: str, values: Iterator[object]) -> Int64s | None:
        # Reading raises for a damaged entry in the footer, where asking for it would abort.
        values = chain([next(values)], values)
        leaves = (at for at, leaf in enumerate(self._leaves) if leaf[0] == column)
        chunk = max(
            map(self._groups[group].column, leaves), key=lambda x: x.total_uncompressed_size
        )
        if chunk.compression != "UNCOMPRESSED":
            return None
        position = chunk.dictionary_page_offset or chunk.data_page_offset
        end, extents = position + chunk.total_compressed_size, list[tuple[int, int]]()
        seen: dict[bytes, int] = {}  # a dictionary holds a repeated value once
        with mmap.mmap(self._stream.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            for value in values:
                if not isinstance(value, memoryview):
                    return None
                if (digest := xxhash.xxh3_128_digest(value)) not in seen:
                    seen[digest] = mapped.find(value, position, end)
                    position = seen[digest] + len(value)
                if seen[digest] < 0:
                    return None
                extents.append((seen[digest], len(value)))
        return np.array(extents, np.int64) if len(extents) == self._groups[group].num_rows else None


class _Arrow(Table):
    """A stream, as `datasets` writes, or a Feather file. It is one group, and is memory-mapped."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._map = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        self._is_stream = self._map[: len(_FILE_MAGIC)] != _FILE_MAGIC
        self._open = pa.ipc.open_stream if self._is_stream else pa.ipc.open_file
        self.schema = self._open(pa.py_buffer(self._map)).schema

    @cached_property
    def groups(self) -> Groups:
        rows = size = 0
        for batch in self.batches(0, self.schema.names):
            buffers = (buffer for column in batch.columns for buffer in column.buffers() if buffer)
            rows += batch.num_rows
            size += sum(buffer.size for buffer in buffers if buffer.is_mutable)  # decompressed
        return Groups(np.array([0, rows]), [size])

    def null_paths(self) -> set[tuple[str, ...]]:
        found = set[tuple[str, ...]]()
        for batch in self.batches(0, self.schema.names):
            for name, column in zip(batch.schema.names, batch.columns, strict=True):
                found |= null_paths(name, column)
        return found

    def batches(self, group: int, columns: Sequence[str]) -> Iterator[Any]:
        fields = [at for at, name in enumerate(self.schema.names) if name in columns]
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        reader = self._open(data := pa.BufferReader(pa.py_buffer(self._map)), options=options)
        each = (
            reader if self._is_stream else map(reader.get_batch, range(reader.num_record_batches))
        )
        for batch in each:
            batch.validate()
            yield batch
            self._map.madvise(mmap.MADV_DONTNEED)  # or all that was read would stay resident
        # pyarrow takes a cut between batches, or a tail of zeros, for the end.
        is_whole = data.tell() == len(self._map) and self._map[-8:] == _END_OF_STREAM
        if self._is_stream and not is_whole:
            raise ValueError("it does not end with the mark that ends an Arrow stream")


@contextmanager
def open_table(path: AnyPath, in_part: bool = False) -> Iterator[Table]:
    """Open a file. With `in_part`, of remote Parquet only what is read is fetched."""
    # pyarrow is given open files, since it would take some names for URLs.
    if not is_parquet(path.name):
        with path.open("rb") as stream:
            yield _Arrow(stream)
    elif in_part and isinstance(path, RemotePath):
        with path.peek() as stream:
            yield _Parquet(stream)
    else:
        with pa.OSFile(os.fsencode(path)) as stream:
            yield _Parquet(stream)


def remote_arrow_schema(path: RemotePath) -> Any:
    """Return the schema of an Arrow file without downloading it."""
    with path.peek() as stream:
        is_stream = stream.read(len(_FILE_MAGIC)) != _FILE_MAGIC
        stream.seek(0)
        return (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(stream).schema


class Cursor:
    """Reads forwards through some columns of a table, skipping the groups that are not wanted."""

    def __init__(self, table: Table, groups: Groups, columns: Sequence[str]) -> None:
        self._table, self._starts, self._columns = table, groups.starts, columns
        self._group, self._start, self._stop = -1, 0, 0
        self._batch: Any = None
        self._rest: Iterator[Any] = iter(())

    def take(self, rows: Int64s) -> Iterator[Batch]:
        """Yield these rows, which increase and follow those of earlier calls."""
        while len(rows):
            if (group := int(self._starts.searchsorted(rows[0], "right")) - 1) != self._group:
                self._group, self._stop = group, int(self._starts[group])
                self._rest = self._table.batches(group, self._columns)
            while self._stop <= rows[0]:
                self._batch = next(self._rest, None)
                if self._batch is None:
                    raise ValueError("it has fewer rows than it says")
                self._start, self._stop = self._stop, self._stop + self._batch.num_rows
            count = int(rows.searchsorted(self._stop))
            yield {x: taken(self._batch[x], rows[:count] - self._start) for x in self._columns}
            rows = rows[count:]
