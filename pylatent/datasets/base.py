"""The dataset interface: input files in source order, each a run of frames."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from ..errors import PylatentError, cause
from ..fingerprint import Stamp, content_hash, stamp
from ..fitting import Fitting, Frames
from ..rows import Int64s, RowIds, Rows, by_owner, row_numbers

Arrays = dict[str, npt.NDArray[Any]]
ReadFrames = Callable[[int, int], Frames]
# Told the row and the message, where one image of an archive cannot be decoded.
OnBadRow = Callable[[int, str], None]
# No read asks for more than this, unless one frame is larger.
BYTES_PER_READ = 4 << 20


class Column(NamedTuple):
    dtype: str
    shape: tuple[int, ...] = ()  # of one row


class Input(ABC):
    """One file. Making one reads nothing; any later step may raise PylatentError.

    Inputs are pickled to worker processes, so one holds no open file and no large shared table.
    """

    # One image, whose id is `path`. Its labels come from the listing, and cost nothing to ask for.
    is_single = False
    # Its frames follow each other in time, so they are stored all or not at all.
    is_episode = False

    def __init__(self, file: Path, path: str) -> None:
        self.file = file
        self.path = path  # relative to the source, with forward slashes

    @property
    @abstractmethod
    def rows(self) -> int:
        """How many frames it has, without decoding any."""

    @property
    @abstractmethod
    def layout(self) -> str:
        """Whose conventions the file follows."""

    @property
    @abstractmethod
    def frames_per_read(self) -> int:
        """How many frames to ask for at once, to take BYTES_PER_READ."""

    @abstractmethod
    def open(
        self, fitting: Fitting, on_bad_row: OnBadRow | None = None
    ) -> AbstractContextManager[ReadFrames]:
        """A function from (start, stop) to fitted frames. Calls must move forwards, from any start.

        With `on_bad_row`, an image that cannot be decoded is reported and reads as zeros.
        """

    def check(self, fitting: Fitting) -> None:  # noqa: B027
        """Raise if the header alone shows that the frames cannot be fitted."""

    def labels(self, start: int, stop: int) -> Arrays:
        """Those rows of each of the dataset's `label_columns`."""
        return {}

    def row_names(self, start: int, stop: int) -> list[str] | None:
        """What follows `path:` in those rows' ids, if that is not the row's number."""
        return None

    def side_arrays(self) -> Arrays:
        """What an episode holds besides frames, as it was saved."""
        return {}

    @property
    def side_bytes(self) -> int:
        """The size of the side arrays, from the header alone."""
        return 0

    def stamp(self) -> Stamp:
        """Covers, as `content_hash` does, every file that the frames and labels come from."""
        return stamp(self.file)

    def content_hash(self) -> int:
        return content_hash(self.file)

    def refusal(self, reason: str) -> PylatentError:
        return PylatentError(f"{self.file}: {reason}")

    @contextmanager
    def naming_the_file(self) -> Iterator[None]:
        """Turns whatever reading raises into this input's failure."""
        try:
            yield
        except PylatentError:
            raise
        except Exception as error:  # zipfile, zlib, libdeflate and NumPy each raise their own.
            raise self.refusal(
                f"is damaged or unreadable ({cause(error)}). "
                "Restore it, or move it out of the source."
            ) from error


class Dataset:
    """Indexing by an integer, a slice or a list reads those frames as one NHWC array."""

    dtype: np.dtype[Any] = np.dtype(np.uint8)  # or float32
    max_value = 255.0
    # "labels" is the class: int64, counted from 0, and -1 where it is missing.
    label_columns: Mapping[str, Column] = {}
    classes: Sequence[str] = ()  # the names of the classes, where the source gives them
    fitting = Fitting()  # applied as frames are read by index
    # For a store, as JSON: the options that decide which pixels a row has.
    recipe: Mapping[str, Any] = {}

    def __init__(self, source: Path | None, format: str, inputs: Sequence[Input]) -> None:
        self.source = source  # None for arrays in memory
        self.format = format
        self.inputs = inputs  # in source order

    @cached_property
    def _starts(self) -> Int64s:
        return np.cumsum([0, *(one.rows for one in self.inputs)])

    @property
    def ids(self) -> Sequence[str]:
        return RowIds([one.path for one in self.inputs], self._starts)

    @cached_property
    def columns(self) -> Arrays:
        """Every row of each of `label_columns`."""
        each = [one.labels(0, one.rows) for one in self.inputs]
        return {name: np.concatenate([some[name] for some in each]) for name in self.label_columns}

    @property
    def labels(self) -> Int64s | None:
        return self.columns.get("labels")

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, rows: Rows) -> Frames:
        numbers = row_numbers(rows, len(self))
        frames = None
        for owner, places, offsets in by_owner(numbers.ravel(), self._starts):
            one = self.inputs[owner]
            bounds = np.append(np.arange(0, one.rows, one.frames_per_read), one.rows)
            with one.open(self.fitting) as read:
                for block, within, picks in by_owner(offsets, bounds):
                    some = read(bounds[block], bounds[block + 1])
                    if frames is None:
                        frames, first = np.empty((numbers.size, *some.shape[1:]), self.dtype), one
                    if some.shape[1:] != frames.shape[1:]:
                        raise one.refusal(
                            f"its frames are {some.shape[1:]}, but those of {first.path} are "
                            f"{frames.shape[1:]}. Read them separately."
                        )
                    frames[places[within]] = some[picks]
                read(one.rows, one.rows)  # a streamed file's checksum is at its end
        if frames is None:
            frames = self[[0]][:0]
        return frames.reshape(*numbers.shape, *frames.shape[1:])
