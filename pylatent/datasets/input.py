"""An input: one file of a source, as a run of frames."""

import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..common.accounting import Tally
from ..common.rows import Arrays, Int64s, grouped
from ..errors import PylatentError, cause
from ..images.fit import Fitting, Frames
from ..io.files import UNKNOWN, Stamp, content_hash, stamp
from . import gather as _gather
from .gather import Cache, gather

ReadFrames = Callable[[int, int], Frames]
# Takes rising rows, and whether they are the last that will be asked for.
ReadRows = Callable[[Int64s, bool], Frames]
# Told the row and the message, where one image of an archive cannot be decoded.
OnBadRow = Callable[[int, str], None]
# No read asks for more than this, unless one frame is larger.
BYTES_PER_READ = 4 << 20
MAX_FRAME_BYTES = 256 << 20


class Column(NamedTuple):
    dtype: str
    shape: tuple[int, ...] = ()  # of one row


CLASS_COLUMN = {"labels": Column("int64")}


class Input(ABC):
    """One file. Making one reads nothing; any later step may raise PylatentError.

    Inputs are pickled to worker processes, so one holds no open file and no large shared table.
    """

    # One image, whose id is `path`. Its labels come from the listing, and cost nothing to ask for.
    is_single = False
    # Its frames follow each other in time, so they are stored all or not at all.
    is_episode = False
    max_value = 255.0
    _first_stamp: Stamp | None = None  # from before anything that it keeps was read

    def __init__(self, file: Path, path: str) -> None:
        self.file = file
        self.path = path  # relative to the source, with forward slashes

    def __getstate__(self) -> dict[str, Any]:
        stamp = self._first_stamp
        return vars(self) | {"_first_stamp": stamp.portable} if stamp else vars(self)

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

    def open(
        self, fitting: Fitting, on_bad_row: OnBadRow | None = None
    ) -> AbstractContextManager[ReadFrames]:
        """A function from (start, stop) to fitted frames. Calls must move forwards, from any start.

        With `on_bad_row`, an image that cannot be decoded is reported and reads as zeros.
        """
        self.check_unchanged()
        return self._open(fitting, on_bad_row)

    def open_rows(
        self, fitting: Fitting, on_bad_row: OnBadRow | None = None
    ) -> AbstractContextManager[ReadRows]:
        """As `open`, for rows with gaps between them."""
        self.check_unchanged()
        return self._open_rows(fitting, on_bad_row)

    @abstractmethod
    def _open(
        self, fitting: Fitting, on_bad_row: OnBadRow | None
    ) -> AbstractContextManager[ReadFrames]: ...

    @contextmanager
    def _open_rows(self, fitting: Fitting, on_bad_row: OnBadRow | None) -> Iterator[ReadRows]:
        self.check(fitting)
        with self._open(Fitting(), on_bad_row) as read:

            def read_rows(rows: Int64s, last: bool) -> Frames:
                blocks = [rows[at] for _, at in grouped((rows - rows[:1]) // self.frames_per_read)]
                parts = [_picked(read(int(b[0]), int(b[-1]) + 1), b - b[0]) for b in blocks]
                if last or not parts:  # a streamed file's checksum is at its end
                    nothing = read(self.rows, self.rows) if last else read(0, 0)
                    parts = parts or [nothing]
                frames = parts[0] if len(parts) == 1 else np.concatenate(parts)
                return fitting.apply(frames, self.max_value)

            yield read_rows

    def at_random(self, fitting: Fitting, cache: Cache) -> ReadRows | None:
        """For many reads in any order: the frames, unpacked once. None where that does not pay."""
        if not 0 < self.unpacked_bytes <= _gather.CACHE_BYTES:
            return None
        self.check(fitting)

        def unpack() -> Frames:
            return gather([self], np.array([0, self.rows]), np.arange(self.rows), Fitting(), None)

        frames = cache.get(self, self.unpacked_bytes, unpack)
        return lambda rows, _: fitting.apply(frames[rows], self.max_value)

    @property
    def unpacked_bytes(self) -> int:
        """The size of all frames before they are fitted; 0 if that is not known."""
        return 0

    def check(self, fitting: Fitting) -> None:  # noqa: B027
        """Raise if the header alone shows that the frames cannot be fitted."""

    def labels(self, start: int, stop: int) -> Arrays:
        """Those rows of each of the dataset's `label_columns`."""
        return {}

    def listed_labels(self) -> bytes:
        """Return the labels that come from the source's folders and lists, not from its files."""
        return b""

    def unread(self) -> Tally:
        """Return the members or arrays that it holds besides its rows and side arrays."""
        return {}

    def rows_with_more_frames(self, start: int, stop: int) -> list[str]:
        """Return the ids of the animations and documents among those rows, once they are read."""
        return []

    def row_names(self, start: int, stop: int) -> list[str] | None:
        """What follows `path:` in those rows' ids, if that is not the row's number."""
        return None

    def labels_at(self, rows: Int64s) -> Arrays:
        """`labels` for rising rows."""
        first, stop = (int(rows[0]), int(rows[-1]) + 1) if len(rows) else (0, 0)
        return {name: values[rows - first] for name, values in self.labels(first, stop).items()}

    def names_at(self, rows: Int64s) -> list[str]:
        numbers = rows.tolist()
        first = min(numbers, default=0)
        names = self.row_names(first, max(numbers, default=-1) + 1)
        return list(map(str, numbers)) if names is None else [names[n - first] for n in numbers]

    def ids_at(self, rows: Int64s) -> list[str]:
        if self.is_single:
            return [self.path] * len(rows)
        return [f"{self.path}:{name}" for name in self.names_at(rows)]

    def side_arrays(self) -> Arrays:
        """What an episode holds besides frames, as it was saved."""
        return {}

    @property
    def side_bytes(self) -> int:
        """The size of the side arrays, from the header alone."""
        return 0

    def stamp(self) -> Stamp:
        """Covers, as `content_hash` does, every file that the frames and labels come from."""
        return stamp(*self.files)

    def content_hash(self) -> int:
        self.check_regular()
        return content_hash(*self.files)

    @property
    def files(self) -> Sequence[Path]:
        return [self.file]

    def watch(self) -> None:
        """Call before reading what will be kept, such as a header, an index or labels."""
        if self._first_stamp is None:
            self.check_regular()
            with self.naming_the_file():
                self._first_stamp = stamp(*self.files)
        else:
            self.check_unchanged()

    def check_unchanged(self) -> None:
        if self._first_stamp is None:
            return
        with self.naming_the_file():
            now = stamp(*self.files)
            if self._first_stamp.ctime_inode == UNKNOWN and now.portable == self._first_stamp:
                self._first_stamp = now
            if now != self._first_stamp:
                # With an errno as its cause, it counts as a passing fault and not as damage.
                stale = OSError(errno.ESTALE, "changed")
                raise self.refusal("changed since it was opened. Open the source again.") from stale

    def check_regular(self) -> None:
        if not self.file.is_file() and self.file.exists():  # opening a pipe would hang
            raise self.refusal("is not a regular file. Move it out of the source.")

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
            problem = "is missing" if self.is_missing else "is damaged or unreadable"
            raise self.refusal(
                f"{problem} ({cause(error)}). Restore it, or leave it out with `exclude`."
            ) from error

    @property
    def is_missing(self) -> bool:
        """Whether nothing lies at its path, as for a part that a numbered set lacks."""
        return not os.path.lexists(self.file)


def _picked(frames: Frames, rows: Int64s) -> Frames:
    return frames if len(rows) == len(frames) else frames[rows]
