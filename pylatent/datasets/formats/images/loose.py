"""Loose image files, which are listed in columns and read in groups."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np

from ....common.rows import Arrays, Int64s, Kind
from ....images.batch import Encoded
from ....images.files import read_file
from ....images.pixels import Range
from ....io.files import File, Stamp
from ...cache import Cache
from ...input import Chunk, Input, Read

# Enough to make an input's own cost negligible; few enough to share a small job between workers.
GROUP_FILES = 256


class ImageFiles(Input):
    """A group of image files, a row each. Its `file`, `path` and version are the first one's."""

    kind = Kind.FILES

    def __init__(
        self, root: str, paths: Sequence[str], columns: Arrays, pixel_range: Range | None
    ) -> None:
        self._root, self._paths, self.path = root, paths, paths[0]
        self._columns, self._pixel_range = columns, pixel_range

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
        return {name: values[rows] for name, values in self._columns.items()}

    def file_at(self, row: int) -> str:
        return f"{self._root}/{self._paths[row]}"

    def select(self, rows: Int64s) -> "ImageFiles":
        paths = [self._paths[row] for row in rows.tolist()]
        return ImageFiles(self._root, paths, self.columns(rows), self._pixel_range)

    def part(self, number: int) -> "ImageFiles":
        columns = {name: values[number : number + 1] for name, values in self._columns.items()}
        return ImageFiles(self._root, [self._paths[number]], columns, self._pixel_range)

    def stamp(self) -> Stamp:
        return Stamp.of([os.stat(f"{self._root}/{self.path}")])  # noqa: PTH116

    def content_hash(self) -> int:
        return read_file(f"{self._root}/{self.path}")[1][-1]

    def listed_labels(self) -> list[bytes]:
        if not self._columns:
            return [b""] * self.rows
        table = np.hstack([x.reshape(self.rows, -1).view(np.uint8) for x in self._columns.values()])
        labels: list[bytes] = table.view(f"V{table.shape[1]}").ravel().tolist()
        return labels

    def _file(self, row: int) -> File:
        return File(Path(self._root, self._paths[row]))

    def _read(self, rows: Int64s, to_end: bool) -> Iterator[Chunk]:
        """Yield paths: the call that decodes the files also reads and hashes them."""
        paths = [self.file_at(row) for row in rows.tolist()]
        yield Chunk(rows, Encoded(paths, self._pixel_range))
