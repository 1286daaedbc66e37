"""HDF5 files."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from ...common.rows import Array
from ...errors import import_extra
from ...io.remote import AnyPath
from ..arrays.container import CONTAINER_OPTIONS, Container
from ..arrays.storage import FileArray, ReadRange, StoredArray
from ..format import Format, by_suffix

# A chunk is inflated whole for any part of it, so up to this much is read ahead.
_MAX_CHUNK_ROW_BYTES = 256 << 20
# No filter packs tighter. Beyond it, the array was declared and never written.
_MAX_RATIO = 100_000


def open_hdf5(file: AnyPath) -> Any:
    """Open a file for reading."""
    return import_extra("h5py", "hdf5").File(file, "r", locking=False)


class _Hdf5File(Container):
    def find_arrays(self) -> dict[str, StoredArray]:
        """Return its arrays. Links are not followed, so all that is read is in this file."""
        arrays: dict[str, StoredArray] = {}

        def visit(name: str, node: Any) -> None:
            if getattr(node, "shape", None):
                arrays[name] = Hdf5Array(self.file.path, node)

        with open_hdf5(self.file.path) as opened:
            opened.visititems(visit)
        return arrays


class Hdf5Array(StoredArray):
    """An array in an HDF5 file."""

    def __init__(self, file: AnyPath, node: Any) -> None:
        super().__init__(node.shape, node.dtype)
        self._file, self._name, self._chunks = file, node.name, node.chunks
        self._offset = node.id.get_offset()
        self._elsewhere = bool(node.is_virtual or node.external)
        self._is_written = node.id.get_storage_size() * _MAX_RATIO >= self.nbytes

    def check(self) -> None:
        if self._elsewhere:
            raise ValueError(f"the data of {self._name} is in other files, which are not read")
        if not self._is_written:
            raise self.unfilled()

    def _load(self) -> Array:
        self.check()
        with open_hdf5(self._file) as opened:
            node = opened[self._name]
            is_text = import_extra("h5py", "hdf5").check_string_dtype(node.dtype)
            return np.array(node.asstr("utf-8")[()], str) if is_text else np.asarray(node[()])

    def reader(self, axis: int) -> AbstractContextManager[ReadRange]:
        step = self._chunks[axis] if self._chunks else 1
        most = _MAX_CHUNK_ROW_BYTES * self.shape[axis] // max(1, self.nbytes)
        return self._reader(axis, max(1, min(step, most)))

    def peek(self, axis: int) -> AbstractContextManager[ReadRange]:
        return self._reader(axis, 1)

    @contextmanager
    def _reader(self, axis: int, step: int) -> Iterator[ReadRange]:
        before = (slice(None),) * axis
        with open_hdf5(self._file) as opened:
            node = opened[self._name]
            first, held = 0, node[(*before, slice(0, 0))]

            def read(start: int, stop: int) -> Array:
                nonlocal first, held
                if stop > (end := first + held.shape[axis]):
                    kept = held[(*before, slice(start - first, None))]
                    more = node[(*before, slice(max(start, end), -(-stop // step) * step))]
                    first, held = start, np.concatenate([kept, more], axis) if kept.size else more
                return np.asarray(held[(*before, slice(start - first, stop - first))])

            yield read

    def in_place(self) -> FileArray | None:
        if self._offset is None:
            return None
        return FileArray(self._file, self._offset, self.shape, self.dtype)


SUFFIXES = ".h5", ".hdf5", ".hdf", ".he5"
HDF5 = Format("hdf5", ".h5", by_suffix(*SUFFIXES), _Hdf5File.open_all, CONTAINER_OPTIONS)
