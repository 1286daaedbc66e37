"""The input for formats whose files hold many encoded images."""

import io
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Self

import numpy as np
import numpy.typing as npt

from ..common.rows import Int64s
from ..common.threads import usable_threads
from ..errors import PylatentError
from ..images.batch import Encoded, Image, size_in_memory
from ..images.codecs.bitmap import BadImage
from ..images.files import MAX_FILE_BYTES
from ..images.pixels import Range
from ..io.compression import is_compressed, open_decompressed
from ..io.ranges import read_ranges
from ..io.remote import AnyPath
from .cache import Cache, cached_property
from .dataset import Dataset
from .file_input import FileInput, infer_columns
from .gather import InputTable
from .input import Chunk, Read

# A chunk has this much for each thread that may decode it.
CHUNK_IMAGES = 256
CHUNK_BYTES = 4 << 20


def _attempt(read: Callable[[int], bytes], row: int) -> bytes | Exception:
    try:
        return read(row)
    except BadImage as error:
        return error


def in_chunks(rows: Int64s, images: Iterable[Image], pixel_range: Range | None) -> Iterator[Chunk]:
    """Gather rows' images, whose sizes are known only as they come, into chunks."""
    threads, start, held, size = usable_threads(), 0, list[Image](), 0
    for stop, image in enumerate(images, 1):
        held.append(image)
        size += size_in_memory(image)
        if (
            size >= CHUNK_BYTES * threads
            or len(held) == CHUNK_IMAGES * threads
            or stop == len(rows)
        ):
            yield Chunk(rows[start:stop], Encoded(held, pixel_range))
            start, held, size = stop, [], 0


class EncodedInput(FileInput):
    """A file, compressed or not, in which each row is a range of bytes."""

    turns_upright = True

    @classmethod
    def infer_dataset(
        cls,
        source: AnyPath,
        inputs: Sequence[Self],
        splits: Sequence[str],
        unchosen: Iterable[Self],
    ) -> Dataset:
        """Return a dataset whose columns are those of the first valid file."""
        for first in inputs:
            with suppress(PylatentError):  # it fails when it is read
                infer_columns(inputs, [first], unchosen)
                break
        columns, classes = inputs[0].label_columns, inputs[0].classes
        table = InputTable(inputs)
        return Dataset(
            source, table, is_encoded=True, label_columns=columns, classes=classes, splits=splits
        )

    @abstractmethod
    def find_extents(self) -> npt.ArrayLike:
        """Return each row's offset and length in the unpacked file."""

    @cached_property
    def extents(self) -> Int64s:
        """The result of `find_extents`, as an (N, 2) array."""
        with self.file.pinned():
            return np.asarray(self.find_extents(), np.int64).reshape(-1, 2)

    @property
    def rows(self) -> int:
        return len(self.extents)

    @property
    def is_slow_to_count(self) -> bool:
        return self.file.is_remote and "extents" not in vars(self)

    @property
    def unpacked_bytes(self) -> int:
        """How much of the unpacked file its rows need."""
        return int(self.extents.sum(1).max(initial=0))

    def image_reader(self, stream: IO[bytes]) -> Callable[[int], bytes]:
        """Return a function from a row to its encoded image. Raising BadImage fails that row."""

        def read(row: int) -> bytes:
            offset, size = self.extents[row].tolist()
            if size > MAX_FILE_BYTES:
                raise self.file.error(
                    "holds an image that is over the limit of 1 GiB. Remove that."
                )
            stream.seek(offset)
            return stream.read(size)

        return read

    def are_plain_ranges(self, rows: Int64s) -> bool:
        """Return whether `image_reader` would do no more than read those rows' extents."""
        is_own_reader = type(self).image_reader is EncodedInput.image_reader
        return is_own_reader and bool((self.extents[rows] >= 0).all())

    @contextmanager
    def open(self, cache: Cache | None = None) -> Iterator[Read]:
        def read_chunk(rows: Int64s) -> Sequence[bytes | memoryview | Exception]:
            extents = self.extents[rows]
            if is_file and extents[:, 1].max() <= MAX_FILE_BYTES and self.are_plain_ranges(rows):
                return read_ranges(stream.fileno(), extents)
            return [_attempt(read_image, row) for row in rows.tolist()]

        def read(rows: Int64s, to_end: bool) -> Iterator[Chunk]:
            with self.file.wrap_errors():
                for some in self._in_chunks(rows):
                    encoded = Encoded(
                        read_chunk(some), self.options.pixel_range, self.turns_upright
                    )
                    yield Chunk(some, encoded)
            if to_end:
                self.file.mark_spent()

        with self.file.held(), self._open_stream(cache) as stream:
            read_image, is_file = self.image_reader(stream), isinstance(stream, io.BufferedReader)
            yield read

    def _in_chunks(self, rows: Int64s) -> Iterator[Int64s]:
        threads = usable_threads()
        while len(rows):
            sizes = self.extents[rows[: CHUNK_IMAGES * threads], 1].cumsum()
            count = min(int(sizes.searchsorted(CHUNK_BYTES * threads)) + 1, len(sizes))
            yield rows[:count]
            rows = rows[count:]

    def _open_stream(self, cache: Cache | None) -> IO[bytes]:
        """Open the file. A compressed one is cached inflated, but not decoded."""

        def inflate() -> bytes:
            with self._open_stream(None) as stream:
                return stream.read(size)

        with self.file.wrap_errors():
            _ = self.extents
            if cache is not None and (self in cache or is_compressed(self.file.path)):
                size = self.unpacked_bytes
                if cache.has_room_for(size):
                    return io.BytesIO(cache.get(self, size, inflate))
            self.file.check_unchanged()
            return open_decompressed(self.file.path)
