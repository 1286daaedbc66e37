"""Loose image files, which are listed in columns and read in groups."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np

from ....common.rows import Arrays, Int64s, Kind, grouped
from ....images.batch import Encoded
from ....images.files import fetch_file, fetch_files, read_file
from ....images.pixels import Range
from ....io.files import File, Stamp
from ....io.remote import AnyPath, RemotePath
from ...cache import Cache
from ...input import BadRows, Chunk, Input, Read
from .metadata.loose import LooseMetadata

# Enough to make an input's own cost negligible; few enough to share a small job between workers.
GROUP_FILES = 256
_FETCHED_BYTES = 64 << 20


class ImageFiles(Input):
    """A group of image files, a row each. Its `file`, `path` and version are the first one's."""

    kind = Kind.FILES
    metadata: LooseMetadata | None = None

    def __init__(
        self, root: str, paths: Sequence[str], columns: Arrays, pixel_range: Range | None
    ) -> None:
        self._root, self._paths, self.path = root, paths, paths[0]
        self._columns, self.pixel_range = columns, pixel_range

    @property
    def file(self) -> File:  # type: ignore[override]
        """The first file. It is made only when asked for, since a Path is slow to make."""
        return self._file(0)

    @property
    def paths(self) -> Sequence[str]:
        return self._paths

    @property
    def rows(self) -> int:
        return len(self._paths)

    def open(self, cache: Cache | None = None) -> AbstractContextManager[Read]:
        return nullcontext(self._read)

    def columns(self, rows: Int64s) -> Arrays:
        listed = self._listed(rows)
        try:
            return listed | self.metadata.select(rows).columns() if self.metadata else listed
        except BadRows as error:
            raise BadRows(error.errors, listed | error.columns) from None

    def labels(self, rows: Int64s) -> Int64s:
        return self._columns["labels"][rows]

    def file_at(self, row: int) -> str | RemotePath:
        return f"{self._root}/{self._paths[row]}"

    def select(self, rows: Int64s) -> "ImageFiles":
        paths = [self._paths[row] for row in rows.tolist()]
        return self._with_metadata(
            ImageFiles(self._root, paths, self._listed(rows), self.pixel_range), rows
        )

    def part(self, number: int) -> "ImageFiles":
        rows = slice(number, number + 1)
        return self._with_metadata(
            ImageFiles(self._root, self._paths[rows], self._listed(rows), self.pixel_range), rows
        )

    def stamp(self) -> Stamp:
        return Stamp.of([os.stat(f"{self._root}/{self.path}")])  # noqa: PTH116

    def content_hash(self) -> int:
        return read_file(f"{self._root}/{self.path}")[1][-1]

    def listed_labels(self) -> list[bytes]:
        digests = self.metadata.digests() if self.metadata else [b""] * self.rows
        if not self._columns:
            return digests
        table = np.hstack([x.reshape(self.rows, -1).view(np.uint8) for x in self._columns.values()])
        labels: list[bytes] = table.view(f"V{table.shape[1]}").ravel().tolist()
        return list(map(bytes.__add__, labels, digests)) if self.metadata else labels

    def _listed(self, rows: Int64s | slice) -> Arrays:
        return {name: values[rows] for name, values in self._columns.items()}

    def _with_metadata(self, some: "ImageFiles", rows: Int64s | slice) -> "ImageFiles":
        some.metadata = self.metadata and self.metadata.select(rows)
        return some

    def _file(self, row: int) -> File:
        return File(Path(self._root, self._paths[row]))

    def _read(self, rows: Int64s, to_end: bool) -> Iterator[Chunk]:
        """Yield paths: the call that decodes the files also reads and hashes them."""
        paths = [f"{self._root}/{self._paths[row]}" for row in rows.tolist()]
        yield Chunk(rows, Encoded(paths, self.pixel_range))


class RemoteImageFiles(ImageFiles):
    """A group of image files in object storage, which are fetched as bytes, many at a time."""

    def __init__(
        self,
        root: str,
        paths: Sequence[str],
        columns: Arrays,
        pixel_range: Range | None,
        stamps: Sequence[Stamp | None],
    ) -> None:
        super().__init__(root, paths, columns, pixel_range)
        self._stamps = stamps  # as listed; None for a file that is missing

    def file_at(self, row: int) -> RemotePath:
        return RemotePath(f"{self._root}/{self._paths[row]}", self._stamps[row])

    def select(self, rows: Int64s) -> ImageFiles:
        paths = [self._paths[row] for row in rows.tolist()]
        stamps = [self._stamps[row] for row in rows.tolist()]
        some = RemoteImageFiles(self._root, paths, self._listed(rows), self.pixel_range, stamps)
        return self._with_metadata(some, rows)

    def part(self, number: int) -> ImageFiles:
        return self.select(np.array([number]))

    def stamp(self) -> Stamp:
        return self.file.stamp()

    def content_hash(self) -> int:
        return fetch_file(self.file_at(0))[1][-1]

    def _file(self, row: int) -> File:
        return File(self.file_at(row))

    def _read(self, rows: Int64s, to_end: bool) -> Iterator[Chunk]:
        sizes = [stamp.size if (stamp := self._stamps[row]) else 0 for row in rows.tolist()]
        for _, at in grouped(np.cumsum(sizes, dtype=np.int64) // _FETCHED_BYTES):
            data, versions = fetch_files([self.file_at(row) for row in rows[at].tolist()])
            yield Chunk(rows[at], Encoded(data, self.pixel_range, versions=versions))


def image_files(
    root: AnyPath, paths: Sequence[str], columns: Arrays, pixel_range: Range | None
) -> ImageFiles:
    """Return the input for some image files under `root`."""
    if isinstance(root, RemotePath):
        stamps = [(root / path).stamp for path in paths]
        return RemoteImageFiles(str(root), paths, columns, pixel_range, stamps)
    return ImageFiles(str(root), paths, columns, pixel_range)
