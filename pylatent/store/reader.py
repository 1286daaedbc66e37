"""`open_store`: rows in source order, read only when asked for."""

import functools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from ..common.episodes import (
    LAYOUTS,
    camera_field,
    cameras_in,
    check_action_order,
    layout_of_usual_names,
)
from ..common.rows import Array, Arrays, Int64s, Kind, LazyIds, Rows, row_id, row_numbers
from ..errors import PylatentError
from ..io.locations import Location, absolute, locate, wrap_outages
from ..io.urls import Url
from .access import Access, Column
from .episodes import Episode, Steps, by_row, read_steps, window_starts
from .fields import Field, RaggedField, open_field
from .index import Index
from .manifest import Manifest
from .scaling import Floats, scaling_of
from .versions import Version, newest_version

if TYPE_CHECKING:  # they import torch, which reading as NumPy does not need
    from .sampler import StoreBatchSampler
    from .torch_dataset import Item, StoreRows, StoreWindows

_EPISODES_AT_ONCE = 256


@wrap_outages()
def open_store(
    path: str | os.PathLike[str] | Location, cache: str | os.PathLike[str] | None = None
) -> "Store":
    """Open the newest version of a store, by its path or URL. One that has none is an error.

    `cache` is a local folder, in which a store at a URL keeps the shards that it reads.
    """
    folder = None if cache is None else locate(cache)
    if isinstance(folder, Url) or (folder and folder.is_file()):
        raise PylatentError(f"{folder}: is not a local folder. Set `cache` to one.")
    store = Store(locate(path), cache=folder.absolute() if folder else None)
    len(store)
    return store


def _with_access(access: Access, cache: Path | None) -> "Store":
    store = Store(access.folder, access.version, cache)
    store._access = access
    return store


class Store:
    """One version of a store of latents, open for reading. Later runs do not change what it reads.

    A name gives that field, which reads as NumPy. An integer gives that row of every field as
    tensors, so torch's DataLoader takes a store as it does a map-style Dataset.
    """

    def __init__(
        self, folder: Location, version: Version | None = None, cache: Path | None = None
    ) -> None:
        self.path, self.cache = absolute(folder), cache
        self._set_version(version or newest_version(self.path))
        self._fields: dict[str, Field | RaggedField] = {}

    def _set_version(self, found: Version | Manifest) -> None:
        self._version = found if isinstance(found, Version) else None
        self.manifest = found.manifest if isinstance(found, Version) else found

    @property
    def version(self) -> Version:
        """The version that it reads. Raise if the store has never been finished."""
        if self._version is None:  # a rank's store, which the others may since have ended
            with wrap_outages():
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
    def _access(self) -> Access:
        return Access(self.path, self.version, self.cache)

    @functools.cached_property
    def _rows(self) -> "StoreRows":
        return self.rows()

    def __len__(self) -> int:
        return self._access.rows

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
    def cameras(self) -> list[str]:
        """The cameras' names if there are several. Each then has fields such as `NAME.mu`."""
        return cameras_in(self.manifest["recipe"].get("reading", {}))

    @functools.cached_property
    def ids(self) -> LazyIds:
        """Each row's id: its file's relative path, and its place in a file of several rows."""
        names = Column(self._access, "rows/name", np.dtype(object), ())
        return LazyIds(np.array([0, len(self)]), functools.partial(_ids, self._access, names))

    @property
    def has_episodes(self) -> bool:
        """Whether the rows are frames of episodes, rather than separate images."""
        return self.manifest["episodes"] > 0

    @functools.cached_property
    def episodes(self) -> list[str]:
        """Each episode's path, relative to the source."""
        return self._episode_access().from_index(lambda index: list(index.input_path))

    @property
    def episode_starts(self) -> Array:
        """Each episode's first row, then the number of rows."""
        return self._episode_access().from_index(lambda index: index.input_starts.copy())

    @overload
    def __getitem__(self, key: str) -> Field | RaggedField: ...
    @overload
    def __getitem__(self, key: int) -> "Item": ...
    def __getitem__(self, key: str | int) -> "Field | RaggedField | Item":
        if not isinstance(key, str):
            return self._rows[key]
        if key not in self._fields:
            if key not in (names := self.fields + self.label_fields):
                raise KeyError(f"{self.path} has no field {key!r}; it has {', '.join(names)}")
            self._fields[key] = open_field(self._access, key)
        return self._fields[key]

    def __getitems__(self, numbers: Sequence[int]) -> "list[Item]":
        return self._rows.__getitems__(numbers)

    def __add__(self, other: Any) -> Any:
        return self.rows() + other

    def rows(
        self, sample: bool = False, scaled: bool = False, view: int | str | None = None
    ) -> "StoreRows":
        """Return the rows as a torch Dataset.

        Args:
            sample: add a `z` drawn from mu and logvar. With no logvar, `z` is mu.
            scaled: add a `z`, sampled or not, that is scaled as a diffusion model takes it.
            view: keep one view, by its number or name, or with "random" one drawn at each read.
        """
        from .torch_dataset import Contents, StoreRows
        from .views import ViewPicker

        cameras = self.cameras or [""]
        if (sample or scaled) and camera_field(cameras[0], "mu") not in self.fields:
            raise PylatentError(
                f"{self.path}: holds {', '.join(self.fields)}, but z is made from an "
                f"autoencoder's mu. Leave out {'sample' if sample else 'scaled'}=True."
            )
        kept = self.manifest["recipe"].get("model", {}).get("kept_fields")
        if sample and kept and "logvar" not in kept:
            raise PylatentError(
                f"{self.path}: was extracted with only the fields {', '.join(kept)}, but z is "
                "sampled from mu and logvar. Leave out sample=True, or extract both."
            )
        latents = {name: self[name].take for name in self.fields}
        labels = {name: self[name].take for name in self.label_fields}
        scaling = scaling_of(self.path, self.manifest) if scaled else None
        picker = None if view is None else ViewPicker(self.path, self.manifest, self.ids, view)
        return StoreRows(len(self), Contents(latents, labels, sample, scaling, picker, cameras))

    def scale(self, z: Floats) -> Floats:
        """Scale the model's latents, an array or tensor, as `rows(scaled=True)` does."""
        return scaling_of(self.path, self.manifest).apply(z)

    def unscale(self, z: Floats) -> Floats:
        """Undo `scale`, which gives latents that `model.decode` takes."""
        return scaling_of(self.path, self.manifest).undo(z)

    def batch_sampler(
        self,
        batch_size: int,
        shuffle: bool = False,
        *,
        drop_last: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> "StoreBatchSampler":
        """Return batches of one shape for a DataLoader, with equally many for each rank.

        Args:
            batch_size: the most rows in one rank's batch.
            drop_last: leave out short batches, and those that do not fill a step on every rank.
            seed: with the epoch, it decides the shuffle. All ranks must use the same.
            rank, world_size: by default those of torch.distributed, or else of torchrun or Slurm.
        """
        from .sampler import StoreBatchSampler, rows_by_shape

        if not (isinstance(batch_size, int | np.integer) and batch_size > 0):
            raise ValueError(
                f"batch_sampler: batch_size must be a whole number from 1, got {batch_size!r}"
            )
        if (rank is None) != (world_size is None):
            raise TypeError("batch_sampler: give both rank and world_size, or neither")
        given = None if rank is None or world_size is None else (int(rank), int(world_size))
        # Through a cache, reading the shapes would first download every shard whole.
        store = Store(self.path, self.version) if self.cache else self
        fields = [field for name in self.fields if isinstance(field := store[name], RaggedField)]
        groups = rows_by_shape(len(self), fields)
        return StoreBatchSampler(groups, int(batch_size), shuffle, drop_last, seed, given)

    def windows(
        self,
        length: int,
        stride: int = 1,
        sample: bool = False,
        action_order: str | None = None,
        *,
        frame_skip: int = 1,
        episodes: Rows | None = None,
    ) -> "StoreWindows":
        """Return the runs of `length` frames of an episode as a torch Dataset.

        Args:
            stride: the rows from one window's start to the next one's.
            action_order: overrides what the store says.
            frame_skip: take every nth frame. Actions, rewards and dones keep all n steps.
            episodes: the numbers of those to use, as for a split. By default, all.
        """
        from .torch_dataset import StoreWindows

        rows = self.rows(sample)
        check_action_order(action_order)
        if not all(isinstance(size, int | np.integer) and size > 0 for size in (length, stride)):
            raise ValueError(
                f"windows: length and stride must be whole numbers from 1, got {length!r} and "
                f"{stride!r}"
            )
        if not (isinstance(frame_skip, int | np.integer) and frame_skip > 0):
            raise ValueError(
                f"windows: frame_skip must be a whole number from 1, got {frame_skip!r}"
            )
        if not (steps := self.steps(episodes, action_order)):
            raise ValueError("windows: episodes must name at least one")
        starts, steps = window_starts(self.path, steps, length, stride, frame_skip)
        arrays = by_row(self.path, steps, len(self), [*self.fields, *self.label_fields, "z"])
        return StoreWindows(rows, length, frame_skip, starts, arrays)

    def steps(self, episodes: Rows | None = None, action_order: str | None = None) -> list[Steps]:
        """Return episodes' per-frame arrays, lined up with their rows as `windows` has them."""
        bounds, stated = self.episode_starts.tolist(), self.manifest.get("action_orders", {})
        orders = dict.fromkeys(LAYOUTS, action_order) if action_order else stated
        numbers = row_numbers(
            slice(None) if episodes is None else episodes, len(bounds) - 1
        ).ravel()
        return [
            read_steps(self.path, episode, bounds[number], bounds[number + 1], orders)
            for number, episode in zip(numbers, self._in_groups(numbers, False), strict=True)
        ]

    def layouts(self) -> dict[str, int]:
        """Return the number of episodes in each layout."""
        if self.manifest["format_version"] == 1:
            return Counter(episode.layout for episode in self.read_episodes(latents=False))
        return self._episode_access().from_index(lambda index: Counter(index.texts("input_layout")))

    def __iter__(self) -> Iterator[str]:
        return iter(self.fields)

    def episode(self, number: int, latents: bool = True) -> Episode:
        """Read an episode's side arrays, and unless `latents` is False its latents."""
        numbers = row_numbers(number, self._episode_count()).reshape(1)
        return next(self._episodes(numbers, latents))

    def read_episodes(self, latents: bool = True) -> Iterator[Episode]:
        """Yield every episode, in fewer requests than `episode` would make."""
        return self._in_groups(np.arange(self._episode_count()), latents)

    def _in_groups(self, numbers: Int64s, latents: bool) -> Iterator[Episode]:
        for start in range(0, len(numbers), _EPISODES_AT_ONCE):
            yield from self._episodes(numbers[start : start + _EPISODES_AT_ONCE], latents)

    def check(self) -> None:
        """Read every file, and raise if one fails its checksum."""
        self._access.check()

    def __reduce__(self) -> tuple[Any, ...]:
        return _with_access, (self._access, self.cache)

    def __repr__(self) -> str:
        rows = f"{len(self):,}" if self.manifest["complete"] else "unfinished,"
        return f"<Store {self.path}: {rows} rows of {', '.join(self.fields)}>"

    def _episode_access(self) -> Access:
        access = self._access
        if not self.has_episodes:
            raise PylatentError(f"{self.path}: holds images, not episodes. Read it by rows.")
        return access

    def _episode_count(self) -> int:
        return self._episode_access().from_index(lambda x: x.layout("input_kind").shape[0])

    def _episodes(self, numbers: Int64s, latents: bool) -> Iterator[Episode]:
        def describe(index: Index) -> tuple[list[Any], ...]:
            texts = (index.take_texts(name, numbers) for name in ("input_path", "input_layout"))
            return *texts, *index.take("input_starts", np.array([numbers, numbers + 1])).tolist()

        described, sides = self._access.from_index(describe), self._access.side_arrays(numbers)
        for path, layout, start, stop, side_arrays in zip(*described, sides, strict=True):
            if layout == "ctallec" and self.manifest["format_version"] == 1:
                layout = self._true_layout(path, stop - start, side_arrays)
            arrays = {name: self[name].stack(slice(start, stop)) for name in self.fields if latents}
            yield Episode(path, layout, arrays, side_arrays)

    def _true_layout(self, path: str, frames: int, side_arrays: Arrays) -> str:
        """Version 1 took every file with ctallec's names for its arrays to be ctallec's."""
        actions = side_arrays.get("actions", np.array(0))
        file = f"{self.manifest['source']['path']}/{path}"
        return layout_of_usual_names(file, frames, len(actions) if actions.ndim else None)


def _ids(access: Access, row_names: Column, _: int, rows: Int64s) -> list[str]:
    def describe(index: Index) -> tuple[Array, Array, Array]:
        pieces, offsets = index.pieces_of(rows)
        inputs, places = np.unique(index.take("piece_input", pieces), return_inverse=True)
        paths = np.array(index.take_texts("input_path", inputs), object)
        in_input = index.take("piece_row_in_input", pieces) + offsets
        return paths[places], index.take("input_kind", inputs)[places], in_input

    paths, kinds, in_input = access.from_index(describe)
    names = in_input.astype(object)
    names[kinds == Kind.FILES] = None
    if (is_named := kinds == Kind.NAMED).any():
        names[is_named] = row_names.take(rows[is_named])
    return list(map(row_id, paths.tolist(), names.tolist()))
