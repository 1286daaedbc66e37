"""The dataset interface: input files in source order, each a run of frames."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from ..errors import PylatentError, cause
from ..rows import Int64s, RowIds, Rows, by_owner, row_numbers

Frames = npt.NDArray[np.uint8]
ReadFrames = Callable[[int, int], Frames]
# No read asks for more than this, unless one frame is larger.
_BYTES_PER_READ = 4 << 20


class Input(ABC):
    """One file. Making one reads nothing; any later step may raise PylatentError."""

    def __init__(self, file: Path, path: str) -> None:
        self.file = file
        self.path = path  # relative to the source, with forward slashes

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """(frames, H, W, C), from the header alone."""

    @property
    @abstractmethod
    def layout(self) -> str:
        """Whose conventions the file follows."""

    @property
    @abstractmethod
    def side_bytes(self) -> int:
        """The size of the side arrays, from the header alone."""

    @abstractmethod
    def open(self) -> AbstractContextManager[ReadFrames]:
        """A function from (start, stop) to frames. Calls must move forwards through the file."""

    @abstractmethod
    def side_arrays(self) -> dict[str, npt.NDArray[Any]]:
        """What the file holds besides frames, as it was saved."""

    @property
    def frames_per_read(self) -> int:
        return max(1, _BYTES_PER_READ // max(1, int(np.prod(self.shape[1:]))))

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
    """Indexing by an integer, a slice or a list reads those frames as one uint8 NHWC array."""

    dtype = np.dtype(np.uint8)
    max_value = 255.0

    def __init__(self, source: Path, format: str, inputs: Sequence[Input]) -> None:
        self.source = source
        self.format = format
        self.inputs = inputs

    @cached_property
    def _starts(self) -> Int64s:
        return np.cumsum([0, *(one.shape[0] for one in self.inputs)])

    @property
    def ids(self) -> RowIds:
        return RowIds([one.path for one in self.inputs], self._starts)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, rows: Rows) -> Frames:
        numbers = row_numbers(rows, len(self))
        groups = [
            (self.inputs[owner], places, offsets)
            for owner, places, offsets in by_owner(numbers.ravel(), self._starts)
        ]
        first = groups[0][0] if groups else self.inputs[0]
        frames = np.empty((numbers.size, *first.shape[1:]), self.dtype)
        for one, places, offsets in groups:
            if one.shape[1:] != first.shape[1:]:
                raise one.refusal(
                    f"its frames are {one.shape[1:]}, but those of {first.path} are "
                    f"{first.shape[1:]}. Read them separately."
                )
            bounds = np.append(np.arange(0, one.shape[0], one.frames_per_read), one.shape[0])
            with one.open() as read:
                for block, within, picks in by_owner(offsets, bounds):
                    frames[places[within]] = read(bounds[block], bounds[block + 1])[picks]
                read(one.shape[0], one.shape[0])  # a streamed file's checksum is at its end
        return frames.reshape(*numbers.shape, *frames.shape[1:])
