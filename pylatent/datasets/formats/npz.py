""".npz files. An array is inflated whole by libdeflate if small, streamed if large."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import IO, Any, NamedTuple

import deflate
import numpy as np

from ...common.rows import Array
from ...io.archives import data_offset
from ...io.remote import AnyPath, peek
from ..arrays.container import CONTAINER_OPTIONS, Container
from ..arrays.storage import MAX_DEFLATE_RATIO, FileArray, ReadRange, StreamedArray, strides_of
from ..format import Format, by_suffix
from .npy import never_loaded, read_header

# libdeflate is several times faster than zlib, but cannot stream.
MAX_WHOLE_BYTES = 64 << 20
# Column-major arrays cannot be read a row at a time.
MAX_COLUMN_MAJOR_BYTES = 2 << 30


class Member(NamedTuple):
    """An array's place in the archive, and its header."""

    info: zipfile.ZipInfo
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    column_major: bool
    header_bytes: int


def array_names(archive: zipfile.ZipFile) -> list[str]:
    """Return the names that np.load would give."""
    return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def describe(archive: zipfile.ZipFile, name: str) -> Member:
    """Read an array's header, and check it against the size that the archive gives."""
    info = archive.getinfo(f"{name}.npy")
    with archive.open(info) as stream:
        shape, column_major, dtype = read_header(stream)
        member = Member(info, shape, dtype, column_major, stream.tell())
    declared = member.header_bytes + math.prod(shape) * dtype.itemsize
    inflatable = info.compress_type != zipfile.ZIP_DEFLATED or (
        info.file_size <= (info.compress_size + 1) * MAX_DEFLATE_RATIO
    )
    if not dtype.hasobject and (
        declared != info.file_size or not inflatable or min(shape, default=0) < 0
    ):
        raise ValueError(f"{name} declares the shape {shape}, which its data does not fill")
    return member


def read_whole(archive: zipfile.ZipFile, member: Member) -> Array:
    """Read an array, and check its checksum."""
    info = member.info
    if member.dtype.hasobject:
        raise never_loaded(info.filename)
    if info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        assert archive.fp is not None
        archive.fp.seek(data_offset(archive.fp, info.header_offset))
        data: bytes | bytearray = archive.fp.read(info.compress_size)
        if info.compress_type == zipfile.ZIP_DEFLATED:
            data = deflate.deflate_decompress(data, info.file_size)
        if deflate.crc32(data) != info.CRC:
            raise ValueError(f"{info.filename} fails its checksum")
    else:
        data = archive.read(info)
    order = "F" if member.column_major else "C"
    return np.ndarray(member.shape, member.dtype, data, member.header_bytes, order=order)  # type: ignore[arg-type]


class NpzArray(StreamedArray):
    """An array in an .npz file."""

    def __init__(self, file: AnyPath, member: Member) -> None:
        super().__init__(file, member.header_bytes, member.shape, member.dtype)
        self._member = member

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with zipfile.ZipFile(self._file) as archive, archive.open(self._member.info) as stream:
            yield stream

    def _load(self) -> Array:
        with zipfile.ZipFile(self._file) as archive:
            return read_whole(archive, self._member)

    def reader(self, axis: int) -> AbstractContextManager[ReadRange]:
        is_small = self._member.info.file_size <= MAX_WHOLE_BYTES
        return self._loaded_reader(axis) if is_small else self.peek(axis)

    def peek(self, axis: int) -> AbstractContextManager[ReadRange]:
        if not self._member.column_major:
            return super().reader(axis)
        if axis == 0 and self._member.info.file_size > MAX_COLUMN_MAJOR_BYTES:
            raise ValueError("its frames are column-major and over 2 GiB: use np.ascontiguousarray")
        return self._loaded_reader(axis)

    def in_place(self) -> FileArray | None:
        info = self._member.info
        if info.compress_type != zipfile.ZIP_STORED:
            return None
        with self._open() as stream:  # to the end, which proves its checksum
            while stream.read(4 << 20):
                pass
        with self._file.open("rb") as opened:
            offset = data_offset(opened, info.header_offset) + self._offset
        strides = strides_of(self.shape, self.dtype.itemsize, self._member.column_major)
        return FileArray(self._file, offset, self.shape, self.dtype, strides)


def locate_arrays(file: AnyPath) -> dict[str, NpzArray]:
    """Return where each of a file's arrays is."""
    with zipfile.ZipFile(file) as archive:
        return {name: NpzArray(file, describe(archive, name)) for name in array_names(archive)}


def names_in(file: AnyPath) -> list[str]:
    """Return the arrays' names, to detect the format. A damaged file has none, and fails later."""
    with suppress(Exception):
        if file.is_file():
            with peek(file) as opened, zipfile.ZipFile(opened) as archive:
                return array_names(archive)
    return []


class _NpzFile(Container):
    def find_arrays(self) -> dict[str, NpzArray]:
        return locate_arrays(self.file.path)


NPZ = Format("npz", ".npz", by_suffix(".npz"), _NpzFile.open_all, CONTAINER_OPTIONS)
