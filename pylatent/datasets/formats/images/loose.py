"""Loose image files, which are listed in columns and read in groups."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from pathlib import Path

import xxhash

from ....common.rows import Arrays, Int64s, Kind
from ....common.threads import parallel_map, usable_threads
from ....errors import PylatentError
from ....images.batch import Encoded
from ....images.decode import MAX_FILE_BYTES
from ....images.pixels import Range
from ....io.files import File, Stamp
from ...cache import Cache
from ...encoded import read_images
from ...input import Chunk, Input, Read

# Enough to make an input's own cost negligible; few enough to share a small job between workers.
GROUP_FILES = 64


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

    def select(self, rows: Int64s) -> "ImageFiles":
        paths = [self._paths[row] for row in rows.tolist()]
        return ImageFiles(self._root, paths, self.columns(rows), self._pixel_range)

    def part(self, number: int) -> "ImageFiles":
        columns = {name: values[number : number + 1] for name, values in self._columns.items()}
        return ImageFiles(self._root, [self._paths[number]], columns, self._pixel_range)

    def stamp(self) -> Stamp:
        return Stamp.of([os.stat(f"{self._root}/{self.path}")])  # noqa: PTH116

    def content_hash(self) -> int:
        return _hash(self._read_file(0)[0])

    def listed_labels(self, row: int) -> bytes:
        return b"".join(values[row].tobytes() for values in self._columns.values())

    def _file(self, row: int) -> File:
        return File(Path(self._root, self._paths[row]))

    def _read(self, rows: Int64s, to_end: bool) -> Iterator[Chunk]:
        versions: dict[int, tuple[Stamp, int]] = {}

        def read_row(row: int) -> bytes | Exception:
            try:
                data, stamp = self._read_file(row)
            except PylatentError as error:
                return error
            except (OSError, ValueError) as error:  # the second from a listed name with a NUL in it
                return self._file(row).unreadable(error)
            versions[row] = stamp, _hash(data)
            return data

        # A file for each thread at a time, since one stream is slow on a network file system.
        numbers, step = rows.tolist(), usable_threads()
        steps = (numbers[start : start + step] for start in range(0, len(numbers), step))
        results = chain.from_iterable(parallel_map(read_row, some) for some in steps)
        for chunk_rows, images in read_images(lambda _: next(results), rows):
            found = [versions.get(row) for row in chunk_rows.tolist()]
            yield Chunk(chunk_rows, Encoded(images, self._pixel_range), versions=found)

    def _read_file(self, row: int) -> tuple[bytes, Stamp]:
        """Read a file in few system calls, since each gives up the GIL."""
        descriptor = os.open(f"{self._root}/{self._paths[row]}", os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                self._file(row).check_regular()
            if status.st_size > MAX_FILE_BYTES:
                raise self._file(row).error("is over the limit of 1 GiB. Save it smaller.")
            data = os.read(descriptor, status.st_size)
            while len(data) < status.st_size and (more := os.read(descriptor, 1 << 20)):
                data += more
            after = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        if (after.st_size, after.st_mtime_ns) != (status.st_size, status.st_mtime_ns):
            raise self._file(row).changed("during the run. Run the command again.")
        return data, Stamp.of([status])


def _hash(data: bytes) -> int:
    return int.from_bytes(xxhash.xxh3_64_digest(data), signed=True)
