"""NumPy arrays and columns of text in safetensors files."""

import ctypes
import json
import mmap
import os
import stat
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..common.rows import Array, Arrays
from ..errors import cause
from ..io.locations import Location
from .files import damaged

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


def serialize(
    arrays: Mapping[str, Array], metadata: dict[str, str] | None = None, widen: bool = False
) -> Iterator[bytes | memoryview]:
    """Yield the parts of a safetensors file. `widen` writes all signed integers as int64.

    safetensors' own writer copies everything twice, and holds the GIL meanwhile.
    """
    dtypes = {
        name: "I64" if widen and x.dtype.kind == "i" else _DTYPE_NAMES[x.dtype.newbyteorder("<")]
        for name, x in arrays.items()
    }
    names = sorted(arrays, key=lambda name: (_FILE_ORDER.index(dtypes[name]), name))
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


class MappedFile:
    """A safetensors file whose arrays are read-only views of a memory map.

    Only the rows that are used get read. safetensors' own readers either copy or need torch.
    """

    def __init__(self, file: Location) -> None:
        self.file = file
        self._arrays: Arrays = {}
        try:
            if isinstance(file, Path):
                content = np.asarray(_MemoryMap(file))
            else:
                content = np.frombuffer(file.read(), np.uint8)
        except (FileNotFoundError, NotADirectoryError) as error:
            raise damaged(file, cause(error)) from error
        self.size = len(content)
        length = int.from_bytes(content[:8].tobytes(), "little")
        if length > min(len(content) - 8, _MAX_HEADER_BYTES):
            raise damaged(file, "its header is cut short or too long")
        self._data = content[8 + length :]
        try:
            self._entries: dict[str, Any] = json.loads(content[8 : 8 + length].tobytes())
            self.metadata: dict[str, str] = dict(self._entries.pop("__metadata__", None) or {})
            spans = sorted(entry["data_offsets"] for entry in self._entries.values())
            starts, stops = [start for start, _ in spans], [stop for _, stop in spans]
        except _BAD_HEADER as error:
            raise damaged(file, f"its header is invalid: {cause(error)}") from error
        if [0, *stops] != [*starts, len(self._data)]:
            raise damaged(file, "its size is not what its header says")

    def names(self) -> list[str]:
        """Return the arrays' names, sorted."""
        return sorted(self._entries)

    def __getitem__(self, name: str) -> Array:
        if name not in self._arrays:
            try:
                entry = self._entries[name]
                values = self._data[slice(*entry["data_offsets"])].view(_DTYPES[entry["dtype"]])
                if min(entry["shape"], default=0) < 0:
                    raise ValueError("a negative length")  # which NumPy would fill in
                self._arrays[name] = values.reshape(entry["shape"])
            except _BAD_HEADER as error:
                raise damaged(self.file, f"it has no valid {name}") from error
        return self._arrays[name]

    def texts(self, name: str) -> "TextColumn":
        """Return the column of text that `text_arrays` wrote as `name`."""
        return TextColumn(self[f"{name}_bytes"], self[f"{name}_offsets"])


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
