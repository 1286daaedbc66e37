"""Reading one version's rows, wherever its files are and wherever later runs move them."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ..common.rows import Array, Arrays, Int64s, Rows, grouped, row_numbers
from ..errors import PylatentError
from ..io.concurrency import IN_FLIGHT, concurrently
from ..io.locations import Location, Parts, wrap_outages
from ..io.urls import Url
from .files import RETIRED, SHARDS, checksum_of, damaged, shard_file
from .index import Index
from .native import NativeReader, Take
from .remote.cache import Cache
from .remote.ranges import download
from .shard import Shard
from .tensors import serialize
from .versions import MANIFEST_ARRAY, Version, is_store, newest_version, removed, same_version
from .writing.checks import report_damage

T = TypeVar("T")
R = TypeVar("R")

_OPEN_SHARDS = 1024
_WHOLE_SHARDS_AT_ONCE = 4  # each is in memory until it has been checked


class Access:
    """One version of a store. Its methods turn an outage into a PylatentError."""

    def __init__(self, folder: Location, version: Version, cache: Path | None) -> None:
        self.folder, self.version, self._index = folder, version, version.index
        self._is_remote = isinstance(folder, Url)
        self._cache = Cache(cache) if cache and self._is_remote else None
        self._shards: dict[int, Shard] = {}
        self.rows = self.from_index(lambda index: index.rows)

    def __reduce__(self) -> tuple[Any, ...]:
        checksum, cache = self.version.manifest["index_checksum"], self._cache
        return _reopen, (self.folder, self.version.number, checksum, cache and cache.folder)

    @wrap_outages()
    def from_index(self, read: Callable[[Index], R]) -> R:
        """Read the index. A remote one may have been replaced by another of the same rows."""
        try:
            return read(self._index)
        except PylatentError:
            if not isinstance(self._index.file, Url):
                raise
        checksum = self.version.manifest["index_checksum"]
        self.version = _same_version(self.folder, self.version.number, checksum)
        self._index = self.version.index
        return read(self._index)

    def native_column(self, tensor: str, *description: Any) -> Take:
        """Return the fastest way to try to read a `Column`."""
        return self._native.column(tensor, *description) if self._native else lambda _: None

    @wrap_outages()
    def gather(self, tensor: str, rows: Int64s, values: Array, is_ragged: bool) -> None:
        """Read those rows of a column into `values`."""
        shards, in_shard = self.from_index(lambda index: index.places(rows))

        def read(shard: Shard, places: Int64s) -> None:
            take = shard.take_texts if values.dtype.hasobject else shard.take
            values[places] = (shard.take_flat if is_ragged else take)(tensor, in_shard[places])

        self._by_shard(shards, read)

    @wrap_outages()
    def side_arrays(self, episodes: Int64s) -> list[Arrays]:
        """Return the side arrays of each episode."""

        def first_pieces(index: Index) -> tuple[Array, Array]:
            pieces = index.take("input_pieces", episodes)
            return index.take("piece_shard", pieces), index.take("piece_number_in_shard", pieces)

        def read(shard: Shard, places: Int64s) -> None:
            found.update(zip(places, shard.side_arrays(numbers[places].tolist()), strict=True))

        found: dict[int, Arrays] = {}
        shards, numbers = self.from_index(first_pieces)
        self._by_shard(shards, read)
        return [found[place] for place in range(len(episodes))]

    @wrap_outages()
    def check(self) -> None:
        """Read every file, or its cached copy, and raise if one fails its checksum."""

        def check_shard(name: str) -> None:
            try:
                self._follow(name, lambda subfolder: self._open(name, subfolder, check=True))
            except PylatentError:
                report_damage(self.folder, name)
                raise

        self.from_index(lambda _: self.version.check(self.folder))
        names = self.from_index(lambda index: list(index.shard_name))
        self._map(check_shard, names, _WHOLE_SHARDS_AT_ONCE)

    @functools.cached_property
    def _native(self) -> NativeReader | None:
        if isinstance(self.folder, Path):
            folders = [self.folder / SHARDS, self.folder / RETIRED]
        elif self._cache and self._cache_index(self._cache):
            folders = [self._cache.folder]
        else:
            return None
        try:
            return NativeReader(folders, self._index)
        except ImportError:
            return None

    def _cache_index(self, cache: Cache) -> bool:
        name = self.version.manifest["index_checksum"]

        def checked(index: Index) -> Parts:
            arrays = index.read([key for key in index.names() if key != MANIFEST_ARRAY])
            return _checked(index.file, name, list(serialize(arrays)))

        for _ in range(2):
            if not cache.add(name, lambda: self.from_index(checked)):
                break
            with suppress(PylatentError):
                self._index = Index(cache.file(name))
                return True
            cache.drop(name)
        return False

    def _map(self, function: Callable[[T], None], items: Sequence[T], most: int) -> None:
        concurrently(function, items, most if self._is_remote else 1)

    def _by_shard(self, shards: Int64s, read: Callable[[Shard, Int64s], None]) -> None:
        """Call `read` with each distinct shard, and its places in `shards`."""

        def attempt(number: int, subfolder: str) -> None:
            shard = self._open(names[number], subfolder)
            read(shard, groups[number])
            if len(self._shards) >= _OPEN_SHARDS:
                self._shards = {}
            self._shards[number] = shard

        def read_one(number: int) -> None:
            if shard := self._shards.get(number):
                with suppress(PylatentError):  # it may have moved since
                    return read(shard, groups[number])
            return self._follow(names[number], functools.partial(attempt, number))

        groups = dict(grouped(shards))
        found = self.from_index(lambda x: x.take_texts("shard_name", np.fromiter(groups, int)))
        names = dict(zip(groups, found, strict=True))
        is_caching = self._cache and not self._cache.is_full
        self._map(read_one, list(groups), _WHOLE_SHARDS_AT_ONCE if is_caching else IN_FLIGHT)

    def _follow(self, name: str, attempt: Callable[[str], object]) -> None:
        """Try each folder that a shard may be in. If none will do, tell removal from damage."""
        try:
            attempt(SHARDS)
        except PylatentError:
            with suppress(PylatentError):
                attempt(RETIRED)
                return
            if not is_store(self.folder):
                raise removed(self.folder) from None
            newest = newest_version(self.folder)
            if not isinstance(newest, Version) or name not in set(newest.index.shard_name):
                raise removed(self.folder) from None
            raise

    def _open(self, name: str, subfolder: str, check: bool = False) -> Shard:
        def opened(folder: Location, subfolder: str) -> Shard:
            shard = Shard(folder, name, subfolder)
            if check:
                shard.check()
            return shard

        file = shard_file(self.folder, name, subfolder)
        if self._cache and isinstance(file, Url):
            for _ in range(2):
                if not self._cache.add(name, lambda: _checked(file, name, [download(file)])):
                    break
                with suppress(PylatentError):
                    return opened(self._cache.folder, "")
                self._cache.drop(name)
        return opened(self.folder, subfolder)


class Column:
    """The rows of one array of every shard.

    With the dtype object a row is a text, or if there is an `item_dtype` a flat array of that.
    """

    def __init__(
        self,
        access: Access,
        tensor: str,
        dtype: np.dtype[Any],
        row_shape: Sequence[int],
        item_dtype: np.dtype[Any] | None = None,
    ) -> None:
        self._access, self._tensor, self.dtype, self._item_dtype = access, tensor, dtype, item_dtype
        self.shape = (access.rows, *row_shape)
        self._try = access.native_column(tensor, dtype, row_shape, item_dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return Column, (self._access, self._tensor, self.dtype, self.shape[1:], self._item_dtype)

    def take(self, rows: Rows) -> Array:
        """Read rows into a new array, which is an array even if it has one value."""
        if (values := self._try(rows)) is None:
            numbers = row_numbers(rows, self.shape[0])
            if (values := self._try(numbers)) is None:
                values = np.empty((numbers.size, *self.shape[1:]), self.dtype)
                self._access.gather(
                    self._tensor, numbers.ravel(), values, self._item_dtype is not None
                )
                values = values.reshape(numbers.shape + self.shape[1:])
        return values


def _checked(file: Location, checksum: str, parts: Parts) -> Parts:
    if checksum_of(parts) != checksum:
        raise damaged(file, "it fails its checksum")
    return parts


def _same_version(folder: Location, number: int, index_checksum: str) -> Version:
    try:
        return same_version(folder, number, index_checksum)
    except PylatentError:
        if not is_store(folder):
            raise removed(folder) from None
        raise


@wrap_outages()
def _reopen(folder: Location, number: int, index_checksum: str, cache: Path | None) -> Access:
    return Access(folder, _same_version(folder, number, index_checksum), cache)
