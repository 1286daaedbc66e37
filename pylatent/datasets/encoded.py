"""The input for formats whose files hold many encoded images."""

import io
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Self

import numpy as np
import numpy.typing as npt

from ..common.rows import Int64s
from ..common.threads import usable_threads
from ..errors import PylatentError
from ..images.batch import Encoded
from ..images.codecs.bitmap import BadImage
from ..images.decode import MAX_FILE_BYTES
from ..io.compression import is_compressed, open_decompressed
from .cache import Cache
from .dataset import Dataset
from .file_input import FileInput, infer_columns
from .gather import InputTable
from .input import Chunk, Read

# A chunk has this much for each thread that may decode it.
CHUNK_IMAGES = 32
CHUNK_BYTES = 4 << 20

ReadImage = Callable[[int], bytes | Exception]


def read_images(read: ReadImage, rows: Int64s) -> Iterator[tuple[Int64s, list[bytes | Exception]]]:
    """Yield rows with their encoded images, a chunk at a time."""
    images: list[bytes | Exception] = []
    size, threads = 0, usable_threads()
    for stop, row in enumerate(rows.tolist(), 1):
        try:
            images.append(image := read(row))
            size += len(image) if isinstance(image, bytes) else 0
        except BadImage as error:
            images.append(error)
        if (
            size > CHUNK_BYTES * threads
            or len(images) == CHUNK_IMAGES * threads
            or stop == len(rows)
        ):
            yield rows[stop - len(images) : stop], images
            images, size = [], 0


class EncodedInput(FileInput):
    """A file, compressed or not, in which each row is a range of bytes."""

    turns_upright = True

    @classmethod
    def infer_dataset(
        cls, source: Path, inputs: Sequence[Self], splits: Sequence[str], unchosen: Iterable[Self]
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

    @contextmanager
    def open(self, cache: Cache | None = None) -> Iterator[Read]:
        def read(rows: Int64s, to_end: bool) -> Iterator[Chunk]:
            with self.file.wrap_errors():
                for chunk_rows, images in read_images(read_image, rows):
                    encoded = Encoded(images, self.options.pixel_range, self.turns_upright)
                    yield Chunk(chunk_rows, encoded)

        with self._open_stream(cache) as stream:
            read_image = self.image_reader(stream)
            yield read

    def _open_stream(self, cache: Cache | None) -> IO[bytes]:
        """Open the file. A compressed one is cached inflated, but not decoded."""

        def inflate() -> bytes:
            with self._open_stream(None) as stream:
                return stream.read(size)

        with self.file.wrap_errors():
            _ = self.extents
            if cache is not None and is_compressed(self.file.path):
                size = self.unpacked_bytes
                if cache.has_room_for(size):
                    return io.BytesIO(cache.get(self, size, inflate))
            self.file.check_unchanged()
            return open_decompressed(self.file.path)
