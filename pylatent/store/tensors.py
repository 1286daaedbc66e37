"""NumPy arrays and columns of text in safetensors files."""

import ctypes
import json
import math
import mmap
import operator
import os
import stat
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..common.ragged import ragged
from ..common.rows import Array, Arrays, Int64s
from ..errors import cause
from ..io.locations import Location
from .files import damaged
from .remote.ranges import RemoteFile, Span, download

_DTYPES = {"BOOL": "?", "F16": "<f2", "F32": "<f4", "F64": "<f8"} | {
    f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)
}
# The order in which safetensors lays out arrays, which keeps each one aligned.
_FILE_ORDER = ["U64", "I64", "F64", "F32", "U32", "I32", "F16", "U16", "I16", "I8", "U8", "BOOL"]
_DTYPE_NAMES = {np.dtype(code): name for name, code in _DTYPES.items()}
_TEXTS_AT_ONCE = 8192
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_BAD_HEADER = ValueError, TypeError, KeyError, AttributeError, RecursionError

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def serialize(
    arrays: Mapping[str, Array], metadata: dict[str, str] | None = None, widen: bool = False
) -> Iterator[bytes | memoryview]:
    """Yield the parts of a safetensors file. `widen` writes all signed integers as int64.

    safetensors' own writer copies everything twice, and holds the GIL meanwhile.
    """
    dtypes = {name: _dtype_name(x, widen) for name, x in arrays.items()}
    names = file_order(arrays, widen)
    entries: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    start = 0
    for name in names:
        dtype, shape = dtypes[name], arrays[name].shape
        stop = start + arrays[name].size * np.dtype(_DTYPES[dtype]).itemsize
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}
        start = stop
    header = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    yield len(header).to_bytes(8, "little") + header
    for name in names:
        yield np.asarray(arrays[name], _DTYPES[dtypes[name]]).ravel().view(np.uint8).data


def file_order(arrays: Mapping[str, Array], widen: bool = False) -> list[str]:
    """Return the arrays' names, in the order of the parts that follow `serialize`'s header."""
    return sorted(arrays, key=lambda x: (_FILE_ORDER.index(_dtype_name(arrays[x], widen)), x))


def _dtype_name(array: Array, widen: bool) -> str:
    return (
        "I64" if widen and array.dtype.kind == "i" else _DTYPE_NAMES[array.dtype.newbyteorder("<")]
    )


def entry_text(name: str, dtype: np.dtype[Any], row_shape: Sequence[int]) -> tuple[str, str]:
    """Return the text that `serialize` writes before an array's length, and then up to its span."""
    before = f'{json.dumps(name, ensure_ascii=False)}:{{"dtype":"{_DTYPE_NAMES[dtype]}","shape":['
    return before, "".join(f",{length}" for length in row_shape) + '],"data_offsets":['


class _MemoryMap:
    """A file's bytes, read-only, mapped for as long as any array views them.

    Not Python's mmap, which before 3.13 keeps a descriptor open for each map: a store can have
    thousands of shards, and a process often only 1,024 descriptors.
    """

    def __init__(self, file: Path) -> None:
        if not stat.S_ISREG(file.stat().st_mode):  # opening a pipe would hang
            raise damaged(file, "it is a pipe, device or folder")
        with file.open("rb", buffering=0) as opened:
            if not (size := opened.seek(0, os.SEEK_END)):
                raise damaged(file, "it is empty")
            address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_PRIVATE, opened.fileno(), 0)
        if address == -1:
            raise OSError(code := ctypes.get_errno(), os.strerror(code), str(file))
        # Not at exit, when another thread may still be reading.
        weakref.finalize(self, _libc.munmap, address, size).atexit = False
        self.__array_interface__ = {"data": (address, True), "shape": (size,), "typestr": "B"}


class Layout(NamedTuple):
    """Where an array is in its file."""

    span: Span
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class MappedFile:
    """A safetensors file whose arrays are read-only, and are read only when they are used.

    A local file is mapped, since safetensors' own readers either copy or need torch. One at a URL
    is read in ranges through `remote`, or without that is downloaded at once.
    """

    def __init__(self, file: Location, remote: RemoteFile | None = None) -> None:
        self.file = file
        self._arrays: Arrays = {}
        self._layouts: dict[str, Layout] = {}
        self._content = remote or _content_of(file)
        size = self._content.size  # which need not be known of a remote file
        length = (
            int.from_bytes(self._bytes([(0, 8)])[0], "little") if size is None or size >= 8 else 0
        )
        if length > _MAX_HEADER_BYTES or (size is not None and length > size - 8):
            raise damaged(file, "its header is cut short or too long")
        self._data_start = 8 + length
        header = bytes(self._bytes([(8, self._data_start)])[0])
        try:
            self._entries: dict[str, Any] = json.loads(header)
            self.metadata: dict[str, str] = dict(self._entries.pop("__metadata__", None) or {})
            spans = sorted(entry["data_offsets"] for entry in self._entries.values())
            starts, stops = [start for start, _ in spans], [0, *(stop for _, stop in spans)]
            self.size = self._data_start + operator.index(stops.pop())
        except _BAD_HEADER as error:
            raise damaged(file, f"its header is invalid: {cause(error)}") from error
        if starts != stops or size not in (None, self.size):
            raise damaged(file, "its size is not what its header says")

    def names(self) -> list[str]:
        """Return the arrays' names, sorted."""
        return sorted(self._entries)

    def layout(self, name: str) -> Layout:
        """Describe an array without reading it."""
        if name not in self._layouts:
            try:
                entry = self._entries[name]
                start, stop = (self._data_start + operator.index(x) for x in entry["data_offsets"])
                dtype = np.dtype(_DTYPES[entry["dtype"]])
                shape = tuple(map(operator.index, entry["shape"]))
                if math.prod(shape) * dtype.itemsize != stop - start:
                    raise ValueError("another size")
                np.broadcast_shapes(shape)  # which refuses what no array can have
            except _BAD_HEADER as error:
                raise damaged(self.file, f"it has no valid {name}") from error
            self._layouts[name] = Layout((start, stop), dtype, shape)
        return self._layouts[name]

    def __getitem__(self, name: str) -> Array:
        if name not in self._arrays:
            self._arrays |= self.read([name])
        return self._arrays[name]

    def read(self, names: Sequence[str]) -> Arrays:
        """Return whole arrays, in few requests and without keeping them."""
        layouts = [self.layout(name) for name in names]
        parts = self._bytes([layout.span for layout in layouts])
        return {
            name: np.frombuffer(part, layout.dtype).reshape(layout.shape)
            for name, layout, part in zip(names, layouts, parts, strict=True)
        }

    def take(self, name: str, rows: Int64s) -> Array:
        """Return a copy of some rows of an array, and read no others."""
        (start, _), dtype, shape = self.layout(name)
        if rows.size and not (shape and rows.min() >= 0 and rows.max() < shape[0]):
            raise damaged(self.file, f"its {name} lacks a row that the index names")
        if name in self._arrays or isinstance(self._content, np.ndarray):
            return self[name][rows]
        distinct, places = np.unique(rows, return_inverse=True)
        firsts = distinct[np.diff(distinct, prepend=-2) > 1]
        lasts = distinct[np.diff(distinct, append=shape[0] + 1) > 1]
        bounds = start + np.array([firsts, lasts + 1]) * (dtype.itemsize * math.prod(shape[1:]))
        data = b"".join(self._bytes(list(zip(*bounds.tolist(), strict=True))))
        values = np.frombuffer(data, dtype).reshape(len(distinct), *shape[1:])
        return values[places.reshape(rows.shape)]

    def release_pages(self) -> None:
        """Take what has been read of a mapped file out of this process's memory."""
        if isinstance(self.file, Path) and isinstance(content := self._content, np.ndarray):
            _libc.madvise(content.ctypes.data, content.size, mmap.MADV_DONTNEED)

    def texts(self, name: str) -> "TextColumn":
        """Return the column of text that `text_arrays` wrote as `name`."""
        return TextColumn(self[f"{name}_bytes"], self[f"{name}_offsets"])

    def take_texts(self, name: str, rows: Int64s) -> list[str]:
        """Return some rows of a column of text, and read no others."""
        return [str(x, errors="surrogateescape") for x in self._spans(name, "bytes", rows)]

    def take_flat(self, name: str, rows: Int64s) -> Array:
        """Return a ragged column with a flat copy of each of those rows, and read no others."""
        dtype = self.layout(f"{name}_values").dtype
        return ragged(np.frombuffer(x, dtype).copy() for x in self._spans(name, "values", rows))

    def _spans(self, name: str, content: str, rows: Int64s) -> list[memoryview]:
        (start, stop), dtype, _ = self.layout(f"{name}_{content}")
        offsets = self.take(f"{name}_offsets", np.array([rows, rows + 1]))
        bounds = (start + offsets * dtype.itemsize).clip(start, stop).tolist()
        return self._bytes(list(zip(*bounds, strict=True)))

    def _bytes(self, spans: Sequence[Span]) -> list[memoryview]:
        if isinstance(self._content, RemoteFile):
            return self._content.read(spans)
        content = self._content.data
        return [content[start:stop] for start, stop in spans]


def _content_of(file: Location) -> Array:
    if not isinstance(file, Path):
        return np.frombuffer(download(file), np.uint8)
    try:
        return np.asarray(_MemoryMap(file))
    except (FileNotFoundError, NotADirectoryError) as error:
        raise damaged(file, cause(error)) from error


def text_arrays(name: str, texts: Iterable[str]) -> Arrays:
    """Return a column of text as two arrays: its bytes, and each text's offset in them.

    safetensors' metadata is capped in size, and cannot hold every file name.
    """
    data, lengths, texts = bytearray(), [np.zeros(1, np.int64)], iter(texts)
    while some := list(islice(texts, _TEXTS_AT_ONCE)):
        joined = "".join(some)
        data += joined.encode(errors="surrogateescape")
        each = some if joined.isascii() else [x.encode(errors="surrogateescape") for x in some]
        lengths.append(np.fromiter(map(len, each), "i4") if joined else np.zeros(len(some), "i1"))
    offsets = np.concatenate(lengths)
    return {
        f"{name}_bytes": np.frombuffer(data, np.uint8),
        f"{name}_offsets": offsets.cumsum(out=offsets),
    }


class TextColumn(Sequence[str]):
    """A column of text in a mapped file, decoded when it is read."""

    def __init__(self, data: Array, offsets: Array) -> None:
        self._data = data
        self._offsets = offsets

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(map(self._block, range(0, len(self), _TEXTS_AT_ONCE)))

    def _block(self, first: int) -> list[str]:
        offsets = self._offsets[first : first + _TEXTS_AT_ONCE + 1]
        if not (data := self._data[offsets[0] : offsets[-1]].tobytes()):
            return [""] * (len(offsets) - 1)
        spans = pairwise((offsets - offsets[0]).tolist())
        if data.isascii():
            text = data.decode()
            return [text[start:stop] for start, stop in spans]
        return [data[start:stop].decode(errors="surrogateescape") for start, stop in spans]

    def __getitem__(self, position: Any) -> Any:
        picked = range(len(self))[position]
        if isinstance(picked, range):
            return [self[row] for row in picked]
        start, stop = self._offsets[picked : picked + 2]
        return self._data[start:stop].tobytes().decode(errors="surrogateescape")
