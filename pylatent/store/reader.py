"""`open_store`: rows in source order, read only when asked for."""

import functools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import PylatentError
from ..layouts import LAYOUTS
from ..rows import RowIds, Rows, grouped, row_numbers
from .files import MANIFEST
from .index import Index
from .manifest import read_manifest
from .shard import Shard
from .tensors import Array, Arrays

# Well under the 65,530 maps that Linux allows a process.
_MAPPED_SHARDS = 4096


def open_store(path: str | os.PathLike[str]) -> "Store":
    """Open a finished store. An unfinished one is an error."""
    return Store(Path(path).expanduser())


class Store:
    def __init__(self, folder: Path) -> None:
        if not (folder / MANIFEST).is_file():
            problem = f"has no {MANIFEST}" if folder.exists() else "no such folder"
            raise PylatentError(f"{folder}: {problem}. Name a folder that extract wrote.")
        self.path = folder.absolute()
        self.manifest = read_manifest(folder)
        if not self.manifest["complete"]:
            failed = next(iter(self.manifest["failures"]), None)
            raise PylatentError(
                f"{folder}: the store is unfinished{f' ({failed} failed)' if failed else ''}. "
                "Run the same extraction again to finish it."
            )
        self._index = Index(self.path)
        self._shard = functools.lru_cache(_MAPPED_SHARDS)(self._open_shard)

    def __len__(self) -> int:
        return int(self._index.piece_starts[-1])

    @property
    def fields(self) -> list[str]:
        return list(self.manifest["fields"])

    @property
    def ids(self) -> RowIds:
        return RowIds(self._index.input_path, self._index.input_starts)

    @functools.cached_property
    def episodes(self) -> list[str]:
        """Each episode's path, relative to the source."""
        return list(self._index.input_path)

    @property
    def episode_starts(self) -> Array:
        """Each episode's first row, then the number of rows."""
        return self._index.input_starts.copy()

    def __getitem__(self, field: str) -> "Field":
        if field not in self.fields:
            raise KeyError(f"{self.path} has no field {field!r}; it has {', '.join(self.fields)}")
        return Field(self, field)

    def __iter__(self) -> Iterator[str]:
        return iter(self.fields)

    def episode(self, number: int) -> "Episode":
        index = self._index
        number = int(row_numbers(number, len(index.input_path)))
        rows = slice(*index.input_starts[number : number + 2])
        first = index.input_pieces[number]
        shard = self._shard(int(index.piece_shard[first]))
        return Episode(
            index.input_path[number],
            index.input_layout[number],
            {field: self[field][rows] for field in self.fields},
            shard.side_arrays(int(index.piece_number_in_shard[first])),
        )

    def check(self) -> None:
        """Read every shard, and raise if one fails its checksum."""
        for number in range(len(self._index.shard_name)):
            self._open_shard(number).check()

    def __reduce__(self) -> tuple[Any, ...]:
        return open_store, (self.path,)

    def __repr__(self) -> str:
        return f"<Store {self.path}: {len(self):,} rows of {', '.join(self.fields)}>"

    def _open_shard(self, number: int) -> Shard:
        return Shard(self.path, self._index.shard_name[number])

    def _gather(self, field: str, rows: Array, values: Array) -> None:
        index = self._index
        pieces = np.searchsorted(index.piece_starts, rows, "right") - 1
        in_shard = rows - index.piece_starts[pieces] + index.piece_row_in_shard[pieces]
        for shard, places in grouped(index.piece_shard[pieces]):
            values[places] = self._shard(shard)[field][in_shard[places]]


class Field:
    """One column of a store. Indexing reads the chosen rows into a new NumPy array."""

    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self.name = name
        self.dtype = np.dtype(store.manifest["fields"][name]["dtype"])
        self.shape = (len(store), *store.manifest["fields"][name]["shape"])

    def __len__(self) -> int:
        return len(self._store)

    def __getitem__(self, key: Rows | tuple[Any, ...]) -> Array:
        rows, *others = key if isinstance(key, tuple) else (key,)
        if rows is Ellipsis:
            return self[:][key]
        numbers = row_numbers(rows, len(self))
        values = np.empty((numbers.size, *self.shape[1:]), self.dtype)
        self._store._gather(self.name, numbers.ravel(), values)
        if isinstance(rows, slice):
            return values[:, *others]
        # Through an index array, so that it pairs up with any other as it does in NumPy.
        return values[np.arange(numbers.size).reshape(numbers.shape), *others]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def __repr__(self) -> str:
        return f"<Field {self.name}: {self.dtype} {self.shape}>"


@dataclass(frozen=True, eq=False)
class Episode(Mapping[str, Array]):
    """Latents and side arrays by name. "actions", "rewards" and "dones" work in any layout."""

    path: str
    layout: str
    latents: Arrays
    side_arrays: Arrays

    def __getitem__(self, name: str) -> Array:
        arrays = self.side_arrays | self.latents
        return arrays[name if name in arrays else LAYOUTS[self.layout].side_arrays.get(name, name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self.latents | self.side_arrays)

    def __len__(self) -> int:
        return len(self.latents | self.side_arrays)
