"""`Input`: what every format gives, and all that datasets and extraction know of a format."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import xxhash

from ..common.accounting import Tally
from ..common.paths import PathTable
from ..common.rows import Arrays, Int64s, Kind, by_owner, row_id
from ..errors import PylatentError
from ..images.batch import Encoded
from ..images.fit import Frames
from ..images.pixels import Range
from ..io.files import File, Stamp
from ..io.remote import RemotePath
from .cache import Cache


class Column(NamedTuple):
    """A value for each row: a number or array of a NumPy dtype, or text if `dtype` is "str"."""

    dtype: str
    shape: tuple[int, ...] = ()  # of one row


CLASS_COLUMN = {"labels": Column("int64")}


class BadRows(PylatentError):
    """Some rows' metadata cannot be read. `errors` is by position; `columns` serves the others."""

    def __init__(self, errors: dict[int, PylatentError], columns: Arrays) -> None:
        super().__init__(*(str(error) for error in list(errors.values())[:10]))
        self.errors, self.columns = errors, columns

    def __reduce__(self) -> tuple[type, tuple[str, ...]]:
        return PylatentError, self.args


class Chunk(NamedTuple):
    """Some rows of an input as they were read: NHWC pixels of any size, or image files."""

    rows: Int64s
    images: Frames | Encoded
    max_value: float = 255.0

    @property
    def nbytes(self) -> int:
        """How much memory its images take."""
        return self.images.nbytes

    def split(self, most: int) -> Iterator["Chunk"]:
        """Yield it in parts of at most that many rows."""
        for start in range(0, len(self.rows), most):
            images, part = self.images, slice(start, start + most)
            if isinstance(images, Encoded):
                yield Chunk(self.rows[part], images.part(part))
            else:
                yield Chunk(self.rows[part], images[part], self.max_value)


def in_runs(rows: Int64s, stacks: Iterable[Frames]) -> Iterator[Chunk]:
    """Yield the chunks of those rows, whose frames come in several arrays."""
    start = 0
    for stack in stacks:
        yield Chunk(rows[start : (start := start + len(stack))], stack)


# Takes increasing row numbers, and whether then to read on to a checksum at the file's end.
Read = Callable[[Int64s, bool], Iterator[Chunk]]


class Input(ABC):
    """A run of rows: an array, an episode, an archive, or a group of image files.

    Making one reads nothing; any later step may raise PylatentError. Inputs are pickled to worker
    processes, so they hold no open file and no large shared table.
    """

    kind = Kind.NUMBERED
    pixel_range: Range | None = None  # the values of black and white, where they are known
    # Whether `content_hash` leaves its columns to `labels_hash`, so editing those encodes nothing.
    hashes_images_only = False
    can_stream = False  # whether it has `stream`

    def __init__(self, file: File, path: str) -> None:
        self.file = file
        self.path = path  # relative to the source, with forward slashes

    @property
    @abstractmethod
    def rows(self) -> int:
        """How many rows it has, found without decoding any."""

    @property
    def is_slow_to_count(self) -> bool:
        """Whether `rows` downloads it or reads all of it, so only its encoding should ask."""
        return False

    @property
    def layout(self) -> str:
        """For an episode, which of `episodes.LAYOUTS` it follows."""
        return ""

    @abstractmethod
    def open(self, cache: Cache | None = None) -> AbstractContextManager[Read]:
        """Open it for reading. Each call of the reader must ask for later rows than the last.

        An input that is slow to read in part may keep itself in `cache` for the next time.
        """

    def stream(
        self, one_thread_up_to: int = 0
    ) -> Generator[tuple[Chunk, dict[str, float]], None, None]:
        """Yield each row as a chunk of pixels, with its columns, without counting them first.

        An input of at most `one_thread_up_to` frames is decoded on one thread.
        """
        raise NotImplementedError

    @property
    def cameras(self) -> Sequence["Input"]:
        """The inputs that each give one frame of each row. Nearly always that is itself alone."""
        return [self]

    def columns(self, rows: Int64s) -> Arrays:
        """Return those rows of each of the dataset's `label_columns`. Text has the dtype object.

        Metadata may add columns or widen their types, as `common/widening.py` says.
        """
        return {}

    def labels(self, rows: Int64s) -> Int64s:
        """Return those rows' classes, which may take less reading than all the columns."""
        return self.columns(rows)["labels"]

    def names(self, rows: Int64s) -> Sequence[str | int]:
        """Return what follows `path:` in those rows' ids: for Kind.NAMED, not their numbers."""
        return list[int](rows.tolist())

    def ids(self, rows: Int64s) -> list[str]:
        """Return those rows' ids."""
        if self.kind == Kind.FILES:
            return [row_id(self.paths[row], None) for row in rows.tolist()]
        return [row_id(self.path, name) for name in self.names(rows)]

    def file_at(self, row: int) -> str | RemotePath | None:
        """Return the whole path of the image file that is that row, if the row is one."""
        return None

    def side_arrays(self) -> Arrays:
        """Return what an episode holds besides frames, such as its actions."""
        return {}

    @property
    def side_bytes(self) -> int:
        """The size of the side arrays, from the header alone."""
        return 0

    def unread(self) -> Tally:
        """Return the members or arrays that it holds besides its rows and side arrays."""
        return {}

    def select(self, rows: Int64s) -> "Input":
        """Return an input of just those rows, which keep their ids."""
        return _Selection(self, rows)

    # A rerun uses the rest to check that stored rows are still valid.

    @property
    def paths(self) -> Sequence[str]:
        """The paths that its rows are stored under: its own, or for Kind.FILES each row's."""
        return [self.path]

    def part(self, number: int) -> "Input":
        """Return the input of just the rows that are stored under `paths[number]`."""
        return self

    def stamp(self) -> Stamp:
        """Return a value that is cheap to get, and changes whenever its rows may have."""
        return self.file.stamp()

    def content_hash(self) -> int:
        """Return a hash of all that its rows come from."""
        return self.file.content_hash()

    def listed_labels(self) -> list[bytes]:
        """Return, for each of `paths`, what shows a change to the labels from outside it."""
        return [b""]

    def labels_hash(self, listed: int, stored: int | None = None) -> int:
        """Return the hash of its labels, given that of `listed_labels`.

        `stored` is an earlier result, and is given only if the file has not changed since.
        """
        return listed


class _Selection(Input):
    kind = Kind.NAMED

    def __init__(self, whole: Input, chosen: Int64s) -> None:
        super().__init__(whole.file, whole.path)
        self._whole, self._chosen = whole, chosen
        self.hashes_images_only = whole.hashes_images_only
        # Other rows of the same file are another input.
        self._choice = xxhash.xxh3_64_intdigest(chosen.tobytes()) >> 1

    @property
    def rows(self) -> int:
        return len(self._chosen)

    @contextmanager
    def open(self, cache: Cache | None = None) -> Iterator[Read]:
        with self._whole.open(cache) as read:
            yield lambda rows, to_end: (
                chunk._replace(rows=self._chosen.searchsorted(chunk.rows))
                for chunk in read(self._chosen[rows], to_end)
            )

    def columns(self, rows: Int64s) -> Arrays:
        return self._whole.columns(self._chosen[rows])

    def labels(self, rows: Int64s) -> Int64s:
        return self._whole.labels(self._chosen[rows])

    def names(self, rows: Int64s) -> list[str]:
        return list(map(str, self._whole.names(self._chosen[rows])))

    def unread(self) -> Tally:
        return self._whole.unread()

    def stamp(self) -> Stamp:
        return self._whole.stamp().salted(str(self._choice).encode())

    def content_hash(self) -> int:
        return self._whole.content_hash() ^ self._choice

    def listed_labels(self) -> list[bytes]:
        return self._whole.listed_labels()

    def labels_hash(self, listed: int, stored: int | None = None) -> int:
        return self._whole.labels_hash(listed, stored)


class InputsByPath(Mapping[str, Input]):
    """The input behind each stored path. A group of image files is split only when asked."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self._inputs = inputs

    @cached_property
    def table(self) -> PathTable:
        """The paths, numbered in source order."""
        return PathTable(self)

    @cached_property
    def starts(self) -> Int64s:
        """The number of each input's first path, then the number of paths."""
        return np.cumsum([0, *(len(source.paths) for source in self._inputs)])

    def at(self, number: int) -> Input:
        """Return the input behind the path of that number."""
        owner = int(self.starts.searchsorted(number, "right")) - 1
        return self._inputs[owner].part(number - int(self.starts[owner]))

    def file_stamps(self, numbers: Int64s) -> Int64s:
        """Return the stamps of those paths, with -1 for any that is not an image file in reach."""
        stamps = np.full((len(numbers), len(Stamp._fields)), -1)
        for owner, places, rows in by_owner(numbers, self.starts):
            if (source := self._inputs[owner]).kind == Kind.FILES:
                stamps[places] = [_stamp_of(source.file_at(row)) for row in rows.tolist()]
        return stamps

    def __getitem__(self, path: str) -> Input:
        if (number := self.table.number(path)) < 0:
            raise KeyError(path)
        return self.at(number)

    def __contains__(self, path: object) -> bool:
        return isinstance(path, str) and self.table.number(path) >= 0

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(source.paths for source in self._inputs)

    def __len__(self) -> int:
        return int(self.starts[-1])


def _stamp_of(file: str | RemotePath | None) -> tuple[int, ...]:
    try:
        status = file.stat() if isinstance(file, RemotePath) else os.stat(file or "")  # noqa: PTH116
        return tuple(Stamp.of([status]))
    except OSError:
        return -1, -1, -1
