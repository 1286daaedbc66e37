"""`open_store`: rows in source order, read only when asked for."""

import functools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from ..common.episodes import LAYOUTS, check_action_order, layout_of_usual_names
from ..common.rows import Array, Arrays, Int64s, Kind, LazyIds, Rows, grouped, row_id, row_numbers
from ..errors import PylatentError
from ..io.locations import Location, absolute, locate
from .episodes import Episode, find_windows
from .files import RETIRED
from .index import Index
from .manifest import Manifest
from .shard import Shard
from .versions import Version, newest_version, removed, same_version
from .writing.checks import report_damage

if TYPE_CHECKING:  # it imports torch, which reading as NumPy does not need
    from .torch_dataset import Item, StoreRows, StoreWindows

# Well under the 65,530 maps that Linux allows a process.
_MAPPED_SHARDS = 4096


def open_store(path: str | os.PathLike[str] | Location) -> "Store":
    """Open the newest version of a store, by its path or URL. One that has none is an error."""
    store = Store(locate(path))
    len(store)
    return store


def _reopen(folder: Location, number: int, index_checksum: str) -> "Store":
    return Store(folder, same_version(folder, number, index_checksum))


class Store:
    """One version of a store of latents, open for reading. Later runs do not change what it reads.

    A name gives that field, which reads as NumPy. An integer gives that row of every field as
    tensors, so torch's DataLoader takes a store as it does a map-style Dataset.
    """

    def __init__(self, folder: Location, version: Version | None = None) -> None:
        self.path = absolute(folder)
        self._set_version(version or newest_version(self.path))
        self._shard = functools.lru_cache(_MAPPED_SHARDS)(self._open_shard)

    def _set_version(self, found: Version | Manifest) -> None:
        self._version = found if isinstance(found, Version) else None
        self.manifest = found.manifest if isinstance(found, Version) else found

    @property
    def version(self) -> Version:
        """The version that it reads. Raise if the store has never been finished."""
        if self._version is None:  # a rank's store, which the others may since have ended
            self._set_version(newest_version(self.path))
        if self._version is None:
            problem = ". Run the same extraction again to finish it."
            if failed := next(iter(self.manifest["failures"]), None):
                problem = (
                    f" ({failed} failed). Restore or exclude that and run the same extraction "
                    "again, or run it with `allow_skips=True`."
                )
            raise PylatentError(f"{self.path}: the store is unfinished{problem}")
        return self._version

    @functools.cached_property
    def _index(self) -> Index:
        return self.version.index

    @functools.cached_property
    def _rows(self) -> "StoreRows":
        return self.rows()

    def __len__(self) -> int:
        return int(self._index.piece_starts[-1])

    @property
    def fields(self) -> list[str]:
        """The latents' names."""
        return list(self.manifest["fields"])

    @property
    def label_fields(self) -> list[str]:
        """The labels' names."""
        return list(self.manifest["label_fields"])

    @property
    def views(self) -> int | None:
        """The length of the latents' second axis, if they were extracted with views."""
        views = self.manifest["recipe"].get("views")
        return len(views["names"]) if views else None

    @property
    def ids(self) -> LazyIds:
        """Each row's id: its file's relative path, and its place in a file of several rows."""
        return LazyIds(self._index.piece_starts, self._ids_in)

    @property
    def has_episodes(self) -> bool:
        """Whether the rows are frames of episodes, rather than separate images."""
        return self.manifest["episodes"] > 0

    @functools.cached_property
    def episodes(self) -> list[str]:
        """Each episode's path, relative to the source."""
        return list(self._episode_index().input_path)

    @property
    def episode_starts(self) -> Array:
        """Each episode's first row, then the number of rows."""
        return self._episode_index().input_starts.copy()

    @overload
    def __getitem__(self, key: str) -> "Field": ...
    @overload
    def __getitem__(self, key: int) -> "Item": ...
    def __getitem__(self, key: str | int) -> "Field | Item":
        if not isinstance(key, str):
            return self._rows[key]
        if key not in (names := self.fields + self.label_fields):
            raise KeyError(f"{self.path} has no field {key!r}; it has {', '.join(names)}")
        return Field(self, key)

    def __getitems__(self, numbers: Sequence[int]) -> "list[Item]":
        return self._rows.__getitems__(numbers)

    def __add__(self, other: Any) -> Any:
        return self.rows() + other

    def rows(self, sample: bool = False) -> "StoreRows":
        """Return the rows as a torch Dataset. `sample` adds a `z` drawn from mu and logvar."""
        from .torch_dataset import StoreRows

        if sample and not {"mu", "logvar"} <= set(self.fields):
            raise PylatentError(
                f"{self.path}: holds {', '.join(self.fields)}, but z is sampled from mu and "
                "logvar. Leave out sample=True."
            )
        latents = {name: self[name].__getitem__ for name in self.fields}
        labels = {name: self[name].__getitem__ for name in self.label_fields}
        return StoreRows(len(self), latents, labels, sample)

    def windows(
        self, length: int, stride: int = 1, sample: bool = False, action_order: str | None = None
    ) -> "StoreWindows":
        """Return the runs of `length` frames of an episode as a torch Dataset.

        `action_order` overrides what the store says.
        """
        from .torch_dataset import StoreWindows

        rows = self.rows(sample)
        check_action_order(action_order)
        if not all(isinstance(size, int | np.integer) and size > 0 for size in (length, stride)):
            raise ValueError(
                f"windows: length and stride must be whole numbers from 1, got {length!r} and "
                f"{stride!r}"
            )
        bounds, stated = self.episode_starts, self.manifest.get("action_orders", {})
        orders = dict.fromkeys(LAYOUTS, action_order) if action_order else stated
        episodes = (self.episode(number, latents=False) for number in range(len(bounds) - 1))
        starts, steps = find_windows(self.path, episodes, bounds, orders, length, stride)
        return StoreWindows(rows, length, starts, steps)

    def layouts(self) -> dict[str, int]:
        """Return the number of episodes in each layout."""
        return Counter(map(self._layout, range(len(self.episodes))))

    def __iter__(self) -> Iterator[str]:
        return iter(self.fields)

    def episode(self, number: int, latents: bool = True) -> Episode:
        """Read an episode's side arrays, and unless `latents` is False its latents."""
        index = self._episode_index()
        number = int(row_numbers(number, len(index.input_path)))
        rows = slice(*index.input_starts[number : number + 2])
        return Episode(
            index.input_path[number],
            self._layout(number),
            {field: self[field][rows] for field in self.fields if latents},
            self._side_arrays(number),
        )

    def check(self) -> None:
        """Read every file, and raise if one fails its checksum."""
        self.version.check(self.path)
        for number, name in enumerate(self._index.shard_name):
            try:
                self._open_shard(number).check()
            except PylatentError:
                report_damage(self.path, name)
                raise

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path, self.version.number, self.manifest["index_checksum"])

    def __repr__(self) -> str:
        rows = f"{len(self):,}" if self.manifest["complete"] else "unfinished,"
        return f"<Store {self.path}: {rows} rows of {', '.join(self.fields)}>"

    def _episode_index(self) -> Index:
        index = self._index
        if not self.has_episodes:
            raise PylatentError(f"{self.path}: holds images, not episodes. Read it by rows.")
        return index

    def _side_arrays(self, episode: int) -> Arrays:
        index = self._index
        first = index.input_pieces[episode]
        shard = self._shard(int(index.piece_shard[first]))
        return shard.side_arrays(int(index.piece_number_in_shard[first]))

    def _layout(self, episode: int) -> str:
        index = self._index
        layout: str = index.input_layout[episode]
        if layout != "ctallec" or self.manifest["format_version"] > 1:
            return layout
        # Version 1 took every file with ctallec's names for its arrays to be ctallec's.
        actions = self._side_arrays(episode).get("actions", np.array(0))
        file = f"{self.manifest['source']['path']}/{index.input_path[episode]}"
        frames = int(np.diff(index.input_starts[episode : episode + 2])[0])
        return layout_of_usual_names(file, frames, len(actions) if actions.ndim else None)

    def _ids_in(self, piece: int, offsets: Int64s) -> list[str]:
        index = self._index
        owner = index.piece_input[piece]
        path, kind = index.input_path[owner], index.input_kind[owner]
        names: Sequence[str | int | None] = (offsets + index.piece_row_in_input[piece]).tolist()
        if kind == Kind.FILES:
            names = [None] * len(offsets)
        elif kind == Kind.NAMED:
            texts = self._shard(int(index.piece_shard[piece])).texts("rows/name")
            names = [texts[row] for row in offsets + index.piece_row_in_shard[piece]]
        return [row_id(path, name) for name in names]

    def _open_shard(self, number: int) -> Shard:
        name = self._index.shard_name[number]
        try:
            return Shard(self.path, name)
        except PylatentError:
            with suppress(PylatentError):
                return Shard(self.path, name, RETIRED)
            newest = newest_version(self.path)
            if not isinstance(newest, Version) or name not in set(newest.index.shard_name):
                raise removed(self.path) from None
            raise

    def _gather(self, tensor: str, rows: Array, values: Array) -> None:
        index = self._index
        pieces = np.searchsorted(index.piece_starts, rows, "right") - 1
        in_shard = rows - index.piece_starts[pieces] + index.piece_row_in_shard[pieces]
        for shard, places in grouped(index.piece_shard[pieces]):
            values[places] = self._shard(shard).take(tensor, in_shard[places])


class Field:
    """One column of a store. Indexing reads the chosen rows into a new NumPy array."""

    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self.name = name
        column = (store.manifest["label_fields"] | store.manifest["fields"])[name]
        self.is_text = column["dtype"] == "str"
        group = "" if name in store.fields else "texts/" if self.is_text else "labels/"
        self._tensor = group + name
        self.dtype = np.dtype(object if self.is_text else column["dtype"])
        self.shape = (len(store), *column["shape"])

    def __len__(self) -> int:
        return len(self._store)

    def __getitem__(self, key: Rows | tuple[Any, ...]) -> Array:
        rows, *others = key if isinstance(key, tuple) else (key,)
        if rows is Ellipsis:
            return self[:][key]
        numbers = row_numbers(rows, len(self))
        values = np.empty((numbers.size, *self.shape[1:]), self.dtype)
        self._store._gather(self._tensor, numbers.ravel(), values)
        if isinstance(rows, slice):
            return values[:, *others]
        # Through an index array, so that it pairs up with any other as it does in NumPy.
        return values[np.arange(numbers.size).reshape(numbers.shape), *others]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def __repr__(self) -> str:
        return f"<Field {self.name}: {self.dtype} {self.shape}>"
