"""Where an array is stored: in memory, at an offset of a plain file, or in a compressed stream."""

import io
import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import IO

import numpy as np
import numpy.typing as npt

from ...common.rows import Array
from ...io.compression import open_decompressed
from ...io.remote import AnyPath

ReadRange = Callable[[int, int], Array]

# For an array that cannot be read in parts.
MAX_LOADED_BYTES = 8 << 30
MAX_DEFLATE_RATIO = 1032
_SKIP_BYTES = 4 << 20


class StoredArray(ABC):
    """An array's shape, dtype and place, as a header gives them. It holds no open file."""

    # Its rows are spread through the file, so reading a few costs as much as reading many.
    is_interleaved = False

    def __init__(self, shape: Sequence[int], dtype: npt.DTypeLike) -> None:
        self.shape, self.dtype = tuple(map(int, shape)), np.dtype(dtype)

    @property
    def nbytes(self) -> int:
        """Its size when it is unpacked."""
        return math.prod(self.shape) * self.dtype.itemsize

    @abstractmethod
    def _load(self) -> Array: ...

    def check(self) -> None:  # noqa: B027
        """Raise if the header shows that it cannot be read."""

    def whole(self) -> Array:
        """Load all of it."""
        if self.nbytes > MAX_LOADED_BYTES:
            raise ValueError(
                f"an array of shape {self.shape} must be loaded whole, and is over the limit of "
                "8 GiB for that"
            )
        return self._load()

    def reader(self, axis: int) -> AbstractContextManager[ReadRange]:
        """Open it for reading ranges along an axis, forwards only."""
        return self._loaded_reader(axis)

    def _loaded_reader(self, axis: int) -> AbstractContextManager[ReadRange]:
        array, before = self.whole(), (slice(None),) * axis
        return nullcontext(lambda start, stop: array[(*before, slice(start, stop))])

    def peek(self, axis: int) -> AbstractContextManager[ReadRange]:
        """Open it like `reader`, when only the first rows may be wanted."""
        return self.reader(axis)

    def in_place(self) -> "FileArray | None":
        """Return it in a form that can be mapped, if its file holds it uncompressed."""
        return None

    def unfilled(self) -> ValueError:
        """Return the error for a header that declares more data than there is."""
        return ValueError(f"it declares the shape {self.shape}, which its data does not fill")


class HeldArray(StoredArray):
    """An array that is in memory already."""

    def __init__(self, array: Array) -> None:
        super().__init__(array.shape, array.dtype)
        self.array = array

    def _load(self) -> Array:
        return self.array

    whole = _load


class LoadedArray(StoredArray):
    """An array that can only be loaded whole, by calling `load`."""

    def __init__(self, shape: Sequence[int], dtype: npt.DTypeLike, load: Callable[[], Array]):
        super().__init__(shape, dtype)
        self._loader = load

    def _load(self) -> Array:
        array = self._loader()
        if (array.shape, array.dtype) != (self.shape, self.dtype):
            raise ValueError(f"it holds {array.dtype} {array.shape}, not {self.dtype} {self.shape}")
        return array


def strides_of(shape: Sequence[int], itemsize: int, column_major: bool = False) -> list[int]:
    """Return the strides, in bytes, of a dense array."""
    faster = (shape[:n] if column_major else shape[n + 1 :] for n in range(len(shape)))
    return [itemsize * math.prod(sizes) for sizes in faster]


class FileArray(StoredArray):
    """An uncompressed array in a file. `reader` copies, since mapped pages count as resident."""

    def __init__(
        self,
        file: AnyPath,
        offset: int,
        shape: Sequence[int],
        dtype: npt.DTypeLike,
        strides: Sequence[int] | None = None,
    ) -> None:
        super().__init__(shape, dtype)
        self._file, self._offset = file, offset
        self._strides = strides or strides_of(self.shape, self.dtype.itemsize)
        self.is_interleaved = len(shape) > 1 and self._strides[0] < max(self._strides)
        span = max(self._span(self.shape, range(len(shape))), self.nbytes)
        if min(*self.shape, *self._strides, offset, 0) < 0 or offset + span > file.stat().st_size:
            raise self.unfilled()

    def _span(self, shape: Sequence[int], axes: Sequence[int]) -> int:
        last = sum((shape[axis] - 1) * self._strides[axis] for axis in axes)
        return last + self.dtype.itemsize if all(shape) else 0

    def _load(self) -> Array:
        with self.reader(0) as read:
            return read(0, self.shape[0])

    @contextmanager
    def reader(self, axis: int) -> Iterator[ReadRange]:
        # One read for each position along the axes that are slower than this one.
        axes, step = range(len(self.shape)), self._strides[axis]
        outer = [n for n in axes if self._strides[n] > step]
        inner = [n for n in axes if n not in outer]
        offsets = np.array([self._offset])
        for n in outer:
            offsets = np.add.outer(offsets, np.arange(self.shape[n]) * self._strides[n]).ravel()

        def read(start: int, stop: int) -> Array:
            shape = [stop - start if n == axis else self.shape[n] for n in axes]
            if not all(shape):
                return np.empty(shape, self.dtype)
            runs = np.empty((len(offsets), span := self._span(shape, inner)), np.uint8)
            for run, offset in zip(runs, (offsets + start * step).tolist(), strict=True):
                opened.seek(offset)
                if opened.readinto(run.data) != span:
                    raise ValueError("it is cut short")
            packed = dict(zip(outer, strides_of([shape[n] for n in outer], span), strict=True))
            strides = [packed.get(n, self._strides[n]) for n in axes]
            return np.ndarray(shape, self.dtype, runs, strides=strides)

        with io.BufferedReader(io.FileIO(self._file), 512) as opened:
            yield read

    def in_place(self) -> "FileArray":
        return self

    def mapped(self) -> Array:
        """Map it. The file is open for as long as the array lives."""
        with self._file.open("rb") as opened:
            pages = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
        return np.ndarray(self.shape, self.dtype, pages, self._offset, self._strides)


class StreamedArray(StoredArray):
    """A row-major array in a compressed file. Reading its last row checks the file's checksum."""

    def __init__(
        self, file: AnyPath, offset: int, shape: Sequence[int], dtype: npt.DTypeLike
    ) -> None:
        super().__init__(shape, dtype)
        self._file, self._offset = file, offset

    def _open(self) -> AbstractContextManager[IO[bytes]]:
        return open_decompressed(self._file)

    def _load(self) -> Array:
        with self._open() as stream:
            return self._read(stream, 0, self.shape[0])

    def reader(self, axis: int) -> AbstractContextManager[ReadRange]:
        return super().reader(axis) if axis else self._row_reader()

    @contextmanager
    def _row_reader(self) -> Iterator[ReadRange]:
        with self._open() as stream:
            yield partial(self._read, stream)

    def _read(self, stream: IO[bytes], start: int, stop: int) -> Array:
        rows, *row_shape = self.shape
        row_bytes = math.prod(row_shape) * self.dtype.itemsize
        position = self._offset + start * row_bytes
        if start == stop and (stop < rows or stream.tell() > position):
            return np.empty((0, *row_shape), self.dtype)
        # Not seek(), which turns zipfile's checksum off for stored members.
        while (gap := position - stream.tell()) > 0:
            if not stream.read(min(gap, _SKIP_BYTES)):
                raise ValueError("it is cut short")
        if gap < 0:
            raise RuntimeError("rows of a streamed array must be read in order")
        data = stream.read(size := (stop - start) * row_bytes)
        if len(data) < size:
            raise ValueError("it is cut short")
        if stop == rows and stream.read(1):
            raise ValueError(f"it holds more than the shape {self.shape} that it declares")
        return np.frombuffer(data, self.dtype).reshape(stop - start, *row_shape)
