"""NumPy arrays and columns of text in safetensors files."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from ..common.rows import Array, Arrays
from ..errors import cause
from .files import damaged


def serialize(arrays: Mapping[str, Array], metadata: dict[str, str] | None = None) -> bytes:
    # safetensors writes an array's memory as it lies, whatever its strides.
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return safetensors.numpy.save(dense, metadata)


class MappedFile:
    """Arrays are views of a memory map, so only the rows that are used get read."""

    def __init__(self, file: Path) -> None:
        self._file = file
        if file.is_fifo():  # opening it would hang
            raise damaged(file, "it is a pipe")
        with self._naming_the_file():
            # Of safetensors' readers, only torch's maps without copying.
            self._opened = safetensors.safe_open(file, "pt")
        self.metadata: dict[str, str] = self._opened.metadata() or {}
        self._arrays: Arrays = {}

    def names(self) -> list[str]:
        return list(self._opened.keys())

    def __getitem__(self, name: str) -> Array:
        if name not in self._arrays:
            with self._naming_the_file():
                self._arrays[name] = self._opened.get_tensor(name).numpy()
        return self._arrays[name]

    def texts(self, name: str) -> "TextColumn":
        return TextColumn(self[f"{name}_bytes"], self[f"{name}_offsets"])

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (safetensors.SafetensorError, FileNotFoundError) as error:
            raise damaged(self._file, cause(error)) from error


def text_arrays(name: str, texts: Iterable[str]) -> Arrays:
    """Not as metadata, which is capped in size and cannot hold every file name."""
    encoded = [text.encode(errors="surrogateescape") for text in texts]
    return {
        f"{name}_bytes": np.frombuffer(b"".join(encoded), np.uint8),
        f"{name}_offsets": np.cumsum([0, *map(len, encoded)], dtype=np.int64),
    }


class TextColumn(Sequence[str]):
    def __init__(self, data: Array, offsets: Array) -> None:
        self._data = data
        self._offsets = offsets

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __iter__(self) -> Iterator[str]:
        data = self._data.tobytes()
        for start, stop in pairwise(self._offsets.tolist()):
            yield data[start:stop].decode(errors="surrogateescape")

    def __getitem__(self, position: Any) -> Any:
        picked = range(len(self))[position]
        if isinstance(picked, range):
            return [self[one] for one in picked]
        start, stop = self._offsets[picked : picked + 2]
        return self._data[start:stop].tobytes().decode(errors="surrogateescape")
