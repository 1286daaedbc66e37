"""Arrays in an .npz file: inflated whole by libdeflate if small, streamed if large."""

import math
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import deflate
import numpy as np
import numpy.typing as npt

# libdeflate is several times faster than zlib, but cannot stream.
MAX_WHOLE_BYTES = 64 << 20
# Column-major arrays cannot be read a row at a time.
MAX_COLUMN_MAJOR_BYTES = 2 << 30
_SKIP_BYTES = 4 << 20
_MAX_DEFLATE_RATIO = 1032
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field

Array = npt.NDArray[Any]


class Member(NamedTuple):
    info: zipfile.ZipInfo
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    column_major: bool
    header_bytes: int


def array_names(archive: zipfile.ZipFile) -> list[str]:
    return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def describe(archive: zipfile.ZipFile, name: str) -> Member:
    """Read an array's header, and check it against the size that the archive gives."""
    info = archive.getinfo(f"{name}.npy")
    with archive.open(info) as stream:
        major, _ = np.lib.format.read_magic(stream)
        formats = np.lib.format
        read_header = formats.read_array_header_1_0 if major == 1 else formats.read_array_header_2_0
        shape, column_major, dtype = read_header(stream)
        member = Member(info, shape, dtype, column_major, stream.tell())
    declared = member.header_bytes + math.prod(shape) * dtype.itemsize
    inflatable = info.compress_type != zipfile.ZIP_DEFLATED or (
        info.file_size <= (info.compress_size + 1) * _MAX_DEFLATE_RATIO
    )
    if not dtype.hasobject and (
        declared != info.file_size or not inflatable or min(shape, default=0) < 0
    ):
        raise ValueError(f"{name} declares the shape {shape}, which its data does not fill")
    return member


def _read_whole(archive: zipfile.ZipFile, member: Member) -> Array:
    info = member.info
    if info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        data: bytes | bytearray = _stored_bytes(archive, info)
        if info.compress_type == zipfile.ZIP_DEFLATED:
            data = deflate.deflate_decompress(data, info.file_size)
        if deflate.crc32(data) != info.CRC:
            raise ValueError(f"{info.filename} fails its checksum")
    else:
        data = archive.read(info)
    order = "F" if member.column_major else "C"
    return np.ndarray(member.shape, member.dtype, data, member.header_bytes, order=order)  # type: ignore[arg-type]


def _stored_bytes(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bytes:
    file = archive.fp
    assert file is not None
    file.seek(info.header_offset)
    file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), 1)
    return file.read(info.compress_size)


@contextmanager
def row_reader(archive: zipfile.ZipFile, member: Member) -> Iterator[Callable[[int, int], Array]]:
    """Reads rows [start, stop), forwards only. Reaching the last row proves the checksum."""
    size = member.info.file_size
    if member.column_major and size > MAX_COLUMN_MAJOR_BYTES:
        raise ValueError("its frames are column-major and over 2 GiB: use np.ascontiguousarray")
    if size <= MAX_WHOLE_BYTES or member.column_major:
        whole = _read_whole(archive, member)
        yield lambda start, stop: whole[start:stop]
    else:
        with archive.open(member.info) as stream:
            yield lambda start, stop: _read_forwards(stream, member, start, stop)


def _read_forwards(stream: IO[bytes], member: Member, start: int, stop: int) -> Array:
    row_bytes = math.prod(member.shape[1:]) * member.dtype.itemsize
    # Not seek(), which turns zipfile's checksum off for stored members.
    while (gap := member.header_bytes + start * row_bytes - stream.tell()) > 0:
        if not stream.read(min(gap, _SKIP_BYTES)):
            raise ValueError(f"{member.info.filename} is cut short")
    if gap < 0:
        raise RuntimeError("rows of a streamed array must be read in order")
    data = stream.read((stop - start) * row_bytes)
    return np.frombuffer(data, member.dtype).reshape(stop - start, *member.shape[1:])
