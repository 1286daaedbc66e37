"""The input for a Python object's items, which have no file whose stamp would show a change.

Each item is stored under its position, with a hash of the image that was encoded. A rerun reads
every item again and compares.
"""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ...common.accounting import Tally
from ...common.rows import Arrays, Int64s, Kind
from ...errors import PylatentError
from ...images.batch import Encoded
from ...images.codecs.bitmap import Bitmap
from ...images.files import fetch_file, read_file
from ...images.fit import Fitting
from ...images.pixels import Range
from ...io.files import File, Stamp
from ...io.locations import locate
from ...io.remote import RemotePath, as_path
from ...io.urls import is_outage
from ..cache import Cache
from ..dataset import Dataset
from ..encoded import in_chunks
from ..formats.images.loose import GROUP_FILES
from ..gather import InputTable
from ..input import Chunk, Column, Input, Read

FORMAT = "items"
RANDOM = (
    "Take random transforms out of the dataset, since a store keeps one result for each item. "
    "`views` stores mirrored and cropped copies."
)

_UNKNOWN, _FAILED = 0, 2  # a hash is odd
_GROUPS_KEPT = 16


class Picture(NamedTuple):
    """An item's image as a file's bytes or as pixels, or why it has none."""

    data: bytes | memoryview | Bitmap | PylatentError
    hash: int = _FAILED

    @classmethod
    def of(cls, data: bytes | memoryview | Bitmap) -> "Picture":
        """Return an image with its hash."""
        if not isinstance(data, Bitmap):
            return cls(data, _hash(data))
        colour, digest = np.asarray(data.colour), xxhash.xxh3_64()
        digest.update(f"{colour.shape} {colour.dtype} {data.bits} {data.orientation}".encode())
        digest.update(np.ascontiguousarray(colour).data)
        digest.update(data.alpha.tobytes() if data.alpha else b"")
        return cls(data, digest.intdigest() >> 1 | 1)

    @classmethod
    def at(cls, number: int, name: str | os.PathLike[str]) -> "Picture":
        """Return the image file that the user's own object names, wherever it is."""
        try:
            file = as_path(locate(name))
            is_remote = isinstance(file, RemotePath)
            return cls.of((fetch_file(file) if is_remote else read_file(str(file)))[0])  # type: ignore[arg-type]
        except PylatentError as error:
            if is_outage(error):
                raise
            problem = str(error).replace(", or leave it out with `exclude`", "")
            return cls(item_error(number, problem, error.__cause__))


def item_error(number: int, problem: str, cause: BaseException | None = None) -> PylatentError:
    """Return an error that names an item."""
    error = PylatentError(f"item {number}: {problem}")
    error.__cause__ = cause
    return error


def _hash(data: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(data) >> 1 | 1


class Items(ABC):
    """A user's object, and the hashes of the items that have been read from it."""

    label_columns: Mapping[str, Column]
    classes: Sequence[str] = ()
    unread: Tally

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.count = dataset, len(dataset)
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        """A copy reads the items anew."""
        return {name: x for name, x in vars(self).items() if not name.startswith("_own_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._own_images, self._own_labels = np.zeros((2, self.count), np.int64)
        self._own_hashed: dict[bytes, Arrays] = {}  # the latest columns, which are wanted next

    @abstractmethod
    def read_pictures(self, numbers: Int64s) -> Iterator[Picture]:
        """Yield those items' images."""

    @abstractmethod
    def read_columns(self, numbers: Int64s) -> Arrays:
        """Return those items' `label_columns`."""

    def checked(self, number: int, picture: Picture) -> Picture:
        """Return an item's image, or an error if it was another when it was read before."""
        if self._own_images[number] == _UNKNOWN:
            self._own_images[number] = picture.hash
        if picture.hash in (self._own_images[number], _FAILED):
            return picture
        return Picture(item_error(number, f"is not the same each time that it is read. {RANDOM}"))

    def pictures(self, numbers: Int64s) -> Iterator[Picture]:
        """Yield those items' images, checked against what they were."""
        return map(self.checked, numbers.tolist(), self.read_pictures(numbers))

    def image_hash(self, number: int) -> int:
        """Return the hash of an item's image."""
        if self._own_images[number] == _UNKNOWN:  # the next ones will be asked for too
            numbers = number + np.flatnonzero(self._own_images[number:][:GROUP_FILES] == _UNKNOWN)
            for _ in self.pictures(numbers):
                pass
        return int(self._own_images[number])

    def columns(self, numbers: Int64s) -> Arrays:
        """Return those items' columns."""
        hashed = self._own_hashed.pop(numbers.tobytes(), None)
        return hashed or (self.read_columns(numbers) if self.label_columns else {})

    def label_hashes(self, numbers: Int64s) -> Int64s:
        """Return the hash of each of those items' columns."""
        if len(unknown := numbers[self._own_labels[numbers] == _UNKNOWN]):
            columns = self._own_hashed[unknown.tobytes()] = self.read_columns(unknown)
            for key in list(self._own_hashed)[:-_GROUPS_KEPT]:
                self._own_hashed.pop(key, None)
            rows = zip(unknown, *(values.tolist() for values in columns.values()), strict=True)
            self._own_labels[unknown] = [_hash(ascii(row[1:]).encode()) for row in rows]
        return self._own_labels[numbers]


class _Item(File):
    is_missing = False


class ItemGroup(Input):
    """Some items, which are stored as loose image files are."""

    kind = Kind.FILES

    def __init__(self, items: Items, numbers: Int64s, pixel_range: Range | None) -> None:
        self.items, self.numbers, self.pixel_range = items, numbers, pixel_range
        self.path = str(numbers[0])

    @property
    def file(self) -> File:  # type: ignore[override]
        """What errors call its first item."""
        return _Item(Path(f"item {self.path}"))

    @property
    def paths(self) -> Sequence[str]:
        return list(map(str, self.numbers.tolist()))

    @property
    def rows(self) -> int:
        return len(self.numbers)

    def ids(self, rows: Int64s) -> list[str]:
        return list(map(str, self.numbers[rows].tolist()))

    def open(self, cache: Cache | None = None) -> AbstractContextManager[Read]:
        return nullcontext(self._read)

    def columns(self, rows: Int64s) -> Arrays:
        return self.items.columns(self.numbers[rows])

    def select(self, rows: Int64s) -> "ItemGroup":
        return ItemGroup(self.items, self.numbers[rows], self.pixel_range)

    def part(self, number: int) -> "ItemGroup":
        return self.select(np.array([number]))

    def stamp(self) -> Stamp:
        return Stamp(0, self.content_hash(), 1)

    def content_hash(self) -> int:
        return self.items.image_hash(int(self.numbers[0]))

    def listed_labels(self) -> list[bytes]:
        return [b"%d" % value for value in self.items.label_hashes(self.numbers).tolist()]

    def _read(self, rows: Int64s, to_end: bool) -> Iterator[Chunk]:
        versions = np.zeros((self.rows, 4), np.int64)

        def images() -> Iterator[bytes | memoryview | Bitmap | Exception]:
            for row, picture in zip(rows, self.items.pictures(self.numbers[rows]), strict=True):
                versions[row] = *Stamp(0, picture.hash, 1), picture.hash
                yield picture.data

        for chunk in in_chunks(rows, images(), self.pixel_range):
            assert isinstance(chunk.images, Encoded)
            yield chunk._replace(images=chunk.images._replace(versions=versions[chunk.rows]))


class _ItemDataset(Dataset):
    def fitted_to(self, rule: Fitting) -> Dataset:
        """Return it fitted, and to be hashed again: the user may have changed the object."""
        first = self.table.inputs[0]
        assert isinstance(first, ItemGroup)
        if len(first.items.dataset) != first.items.count:
            raise PylatentError(
                "the source's length has changed since it was opened. Open it again."
            )
        table = _in_groups(copy.copy(first.items), first.pixel_range)
        return replace(super().fitted_to(rule), table=table)


def _in_groups(items: Items, pixel_range: Range | None) -> InputTable:
    groups = np.split(np.arange(items.count), range(GROUP_FILES, items.count, GROUP_FILES))
    return InputTable([ItemGroup(items, numbers, pixel_range) for numbers in groups])


def open_items(items: Items, pixel_range: Range | None) -> Dataset:
    """Return the dataset of an object's items."""
    return _ItemDataset(
        None,
        _in_groups(items, pixel_range),
        format=FORMAT,
        is_encoded=True,
        label_columns=items.label_columns,
        classes=list(items.classes),
        unread=items.unread,
    )
