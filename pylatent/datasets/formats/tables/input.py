"""The input for one Parquet or Arrow file."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache as once
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ....common import accounting
from ....common.accounting import Tally
from ....common.rows import Arrays, Int64s, Kind, by_owner, row_id
from ....errors import PylatentError
from ....images.batch import Encoded, Image
from ....images.codecs.bitmap import BadImage
from ....images.files import fetch_files, read_file
from ....io.files import File, Stamp
from ....io.ranges import read_ranges
from ....io.remote import RemotePath
from ...cache import Cache, cached_property
from ...encoded import in_chunks
from ...format import Options
from ...input import Chunk, Input, Read
from .files import Cursor, Groups, Table, open_table
from .names import is_parquet
from .schema import Schema
from .values import Cell, image_cells, plain, taken

NO_IMAGE = "has no image. Remove that row."
_FILES_AT_ONCE, _ROWS_HASHED = 64, 8192
# Of a labels' hash, these bits are for the table's own columns, so a rerun need not read those.
_OWN_BITS = (1 << 32) - 1


class _Header(NamedTuple):
    groups: Groups
    failed: Int64s  # the rows that img2dataset could not fill
    unread: tuple[tuple[str, str], ...]


class TableInput(Input):
    """A table with an image in each row. Its rows are named by their numbers in the file."""

    hashes_images_only = True

    def __init__(self, file: File, path: str, schema: Schema, options: Options) -> None:
        super().__init__(file, path)
        self._schema, self._options = schema, options
        self.kind = Kind.NAMED if schema.has_status else Kind.NUMBERED
        # The only files that are ever read for a path in the table, by that path.
        self.links: dict[str, str | RemotePath] = {}
        self._extents: dict[int, Int64s | None] = {}  # of the images in each row group

    @cached_property
    def _header(self) -> _Header:
        schema = self._schema
        with self.file.pinned(), open_table(self.file.path, not schema.has_status) as table:
            own = Schema.of(table.schema, self._options)
            if difference := schema.difference(own):
                raise self.file.error(
                    f"{difference}. Read it separately, and leave it out here with `split` or "
                    "`exclude`."
                )
            rows, statuses = np.arange(table.groups.starts[-1] * schema.has_status), []
            for batch in Cursor(table, table.groups, ["status"]).take(rows):
                statuses += batch["status"].to_pylist()
            failed = np.flatnonzero([str(status).startswith("failed_to_") for status in statuses])
            return _Header(table.groups, failed, own.unread)

    @property
    def rows(self) -> int:
        return int(self._header.groups.starts[-1]) - len(self._header.failed)

    @property
    def is_slow_to_count(self) -> bool:
        return self.file.is_remote and "_header" not in vars(self)

    def _in_file(self, rows: Int64s) -> Int64s:
        failed = self._header.failed
        return rows + (failed - np.arange(len(failed))).searchsorted(rows, "right")

    def names(self, rows: Int64s) -> Sequence[str | int]:
        if self.kind == Kind.NUMBERED:
            return super().names(rows)
        return list(map(str, self._in_file(rows).tolist()))

    def unread(self) -> Tally:
        failed = (row_id(self.path, row) for row in self._header.failed.tolist())
        tally = accounting.tally_of(accounting.FAILED_DOWNLOAD, failed)
        for column, reason in self._header.unread:
            accounting.add(tally, reason, row_id(self.path, column))
        return tally

    def columns(self, rows: Int64s) -> Arrays:
        return self._columns(self._schema, rows)

    def labels(self, rows: Int64s) -> Int64s:
        return self._columns(replace(self._schema, kept=(), records_nulls=False), rows)["labels"]

    def _columns(self, schema: Schema, rows: Int64s) -> Arrays:
        parts = [schema.no_rows()]
        if sources := schema.sources:
            groups = self._header.groups
            with self.file.pinned(), open_table(self.file.path) as table:
                batches = Cursor(table, groups, sources).take(self._in_file(rows))
                parts += (schema.convert(batch, len(batch[sources[0]])) for batch in batches)
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    @contextmanager
    def open(self, cache: Cache | None = None) -> Iterator[Read]:
        key, groups = self._schema.images, self._header.groups

        @once
        def table() -> Table:
            return stack.enter_context(open_table(self.file.path))

        @once
        def cursor() -> Cursor:
            return Cursor(table(), groups, [key])

        def cells(rows: Int64s) -> Iterator[Cell | bytes]:
            for group, at, offsets in by_owner(rows, groups.starts):
                found = None if cache is None else self._pick(table, group, offsets, cache)
                batches = cursor().take(rows[at])
                yield from found or chain.from_iterable(image_cells(x[key]) for x in batches)

        def read(rows: Int64s, to_end: bool) -> Iterator[Chunk]:
            with self.file.wrap_errors():
                images = self._followed(cells(self._in_file(rows)))
                yield from in_chunks(rows, images, self._options.pixel_range)
            if to_end:
                self.file.mark_spent()

        with self.file.held(), ExitStack() as stack:
            self.file.check_unchanged()
            yield read

    def _pick(
        self, table: Callable[[], Table], group: int, rows: Int64s, cache: Cache
    ) -> Sequence[Cell | bytes] | None:
        """Return some of a group's images without reading all of it each time, if that can be."""
        key, size = self._schema.images, self._header.groups.sizes[group]

        def arrays() -> Iterator[Any]:
            return (batch[key] for batch in table().batches(group, [key]) if batch.num_rows)

        def load() -> tuple[list[Any], Int64s]:
            held = list(arrays())
            return held, np.cumsum([0, *map(len, held)])

        if is_parquet(self.path) and group not in self._extents:
            images = (cell for array in arrays() for cell in image_cells(plain(array)))
            self._extents[group] = table().locate(group, key, images)
        if (extents := self._extents.get(group)) is not None:
            with self.file.path.open("rb") as opened:
                return read_ranges(opened.fileno(), extents[rows])
        if size and not cache.has_room_for(size):
            return None
        held, starts = cache.get((self, group), size, load) if size else cache.mapped(self, load)
        parts = (taken(held[number], some) for number, _, some in by_owner(rows, starts))
        return [cell for array in parts for cell in image_cells(array)]

    def _followed(self, cells: Iterator[Cell | bytes]) -> Iterator[Image]:
        """Replace each path with the file of the source that it names."""
        while some := list(islice(cells, _FILES_AT_ONCE if self.links else 1)):
            files = {x: self.links[x] for x in some if isinstance(x, str) and x in self.links}
            remote = {x: file for x, file in files.items() if isinstance(file, RemotePath)}
            found: dict[str, Any] = files
            if remote:
                found = dict(zip(remote, fetch_files(list(remote.values()))[0], strict=True))
            for cell in some:
                if isinstance(cell, str):
                    yield found[cell] if cell in found else _outside(cell)
                else:
                    yield BadImage(NO_IMAGE) if cell is None else cell

    def stamp(self) -> Stamp:
        files = self.file.path, *self.links.values()
        return Stamp.of([os.stat(x) if isinstance(x, str) else x.stat() for x in files])  # noqa: PTH116

    def content_hash(self) -> int:
        digest = xxhash.xxh3_64()
        with self.open() as read:
            for chunk in read(np.arange(self.rows), False):
                assert isinstance(chunk.images, Encoded)
                digest.update(np.array(list(map(_image_hash, chunk.images.data)), np.uint64).data)
        return int.from_bytes(digest.digest(), signed=True)

    def labels_hash(self, listed: int, stored: int | None = None) -> int:
        own = self._columns_hash if stored is None else stored
        return listed & ~_OWN_BITS | own & _OWN_BITS

    @cached_property
    def _columns_hash(self) -> int:
        digest = xxhash.xxh3_64()
        for start in range(0, self.rows, _ROWS_HASHED):
            for x in self.columns(np.arange(start, min(start + _ROWS_HASHED, self.rows))).values():
                digest.update(ascii(x.tolist()).encode() if x.dtype.hasobject else x.tobytes())
        return digest.intdigest()


def _image_hash(image: Image) -> int:
    with suppress(PylatentError):  # a file that cannot be read fails its own row
        image = read_file(image)[0] if isinstance(image, str) else image
    return xxhash.xxh3_64_intdigest(image) if isinstance(image, bytes | memoryview) else 0


def _outside(path: str) -> BadImage:
    return BadImage(
        f"has only the path {path[:200]!r}, which is no file of the source. Name a folder that "
        "holds both the table and its images, or, if you trust its paths, load it with `datasets` "
        "and pass that object."
    )
