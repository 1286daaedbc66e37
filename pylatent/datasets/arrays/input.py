"""The input for formats whose images are one array in each file."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, Self

import numpy as np

from ...common.rows import Int64s
from ...errors import Ambiguous, PylatentError
from ...images.batch import interleaved
from ...images.fit import Frames
from ...images.pixels import Pixels, as_nhwc, find_layout
from ...io.remote import AnyPath
from ..cache import Cache, cached_property
from ..dataset import Dataset
from ..file_input import FileInput, infer_columns
from ..gather import InputTable, refuse_masks
from ..input import Chunk, Read
from ..listing.splits import by_split
from .storage import FileArray, ReadRange, StoredArray

# No chunk is larger than this, unless one frame is.
CHUNK_BYTES = 4 << 20
MAX_FRAME_BYTES = 256 << 20
MAX_ROWS = 1 << 31
_FILES_SAMPLED = 16


class _Header(NamedTuple):
    array: StoredArray
    axes: str  # such as NCHW
    shape: tuple[int, ...]  # as (N, H, W, C)
    pixels: Pixels


class ArrayInput(FileInput):
    """A file with an array of pixels. A format says where that array and its labels are."""

    # What the format knows of its arrays, with `pixel_range`. The user's options come first.
    axes: str | None = None  # such as NCHW
    first: _Header | None = None  # of the first valid file

    @abstractmethod
    def find_frames(self) -> StoredArray:
        """Return where the pixels are, from the file's header."""

    @property
    def rows(self) -> int:
        return self.header.shape[0]

    @property
    def is_slow_to_count(self) -> bool:
        return self.file.is_remote and "header" not in vars(self)

    @contextmanager
    def open(self, cache: Cache | None = None) -> Iterator[Read]:
        pixels = self.header.pixels

        def read(rows: Int64s, to_end: bool) -> Iterator[Chunk]:
            with self.file.wrap_errors():
                start, step = 0, self._chunk_rows
                while start < len(rows):
                    if whole is not None:
                        values = whole[wanted := rows[start : start + step]]
                    else:  # a stream is read by ranges, which take in the rows between those wanted
                        first = int(rows[start])
                        wanted = rows[start : rows.searchsorted(first + step)]
                        values = read_range(first, int(wanted[-1]) + 1)
                        values = values if len(values) == len(wanted) else values[wanted - first]
                    yield Chunk(wanted, pixels.convert(values), pixels.max_value)
                    start += len(wanted)
                if to_end and whole is None:
                    read_range(self.rows, self.rows)
            if to_end:
                self.file.mark_spent()

        with self.file.held(), ExitStack() as stack:
            with self.file.wrap_errors():
                if cache is None or self not in cache:
                    self.file.check_unchanged()
                if (whole := None if cache is None else self._random_access(cache)) is None:
                    read_range = stack.enter_context(self._range_reader())
            yield read

    def _random_access(self, cache: Cache) -> Frames | None:
        """Return all the stored values, mapped or unpacked once, unless they are too many."""
        array, axes, shape, _ = self.header

        def unpack() -> Frames:
            values = np.empty(shape, array.dtype)
            with self._range_reader() as read:
                for start in range(0, self.rows, step := self._chunk_rows):
                    stop = min(start + step, self.rows)
                    values[start:stop] = interleaved(read(start, stop))
            return values

        if self._in_place is not None:
            return as_nhwc(cache.mapped(self, self._in_place.mapped), axes)
        return cache.get(self, array.nbytes, unpack) if cache.has_room_for(array.nbytes) else None

    @contextmanager
    def _range_reader(self, peek: bool = False) -> Iterator[ReadRange]:
        """Open the stored values for reading ranges of rows, as NHWC."""
        array, axes, *_ = self.header
        if "N" not in axes:
            image = as_nhwc(array.whole(), axes)
            yield lambda start, stop: image[start:stop]
            return
        with (array.peek if peek else array.reader)(axes.index("N")) as read:
            yield lambda start, stop: as_nhwc(read(start, stop), axes)

    @property
    def _chunk_rows(self) -> int:
        array, _, shape, pixels = self.header
        size = CHUNK_BYTES * (16 if array.is_interleaved else 1)
        itemsize = max(array.dtype.itemsize, pixels.dtype.itemsize)
        return max(1, size // max(1, math.prod(shape[1:]) * itemsize))

    @cached_property
    def header(self) -> _Header:
        """The array's place, shape and meaning, checked against the limits and the first file."""
        first = self.first
        with self.file.pinned():
            array = self.find_frames()
            array.check()
            pixels = Pixels.of(array.dtype, self.options.pixel_range or self.pixel_range)
            # Frames shaped like the first file's have its axes, however few they are.
            usual = first.axes if first and array.shape[1:] == first.array.shape[1:] else None
            axes = self.options.layout or self.axes or usual or find_layout(array.shape)
        if len(axes) != len(array.shape):
            raise self.file.error(
                f"has the shape {array.shape}, which is not {axes}. Check `layout`."
            )
        shape = tuple(array.shape[axes.index(axis)] if axis in axes else 1 for axis in "NHWC")
        if math.prod(shape[1:]) * array.dtype.itemsize > MAX_FRAME_BYTES or shape[0] > MAX_ROWS:
            raise self.file.error(
                f"the shape {array.shape} is over the limits of 256 MiB a frame and "
                f"{MAX_ROWS:,} frames a file. Save smaller or fewer frames."
            )
        if first and pixels != first.pixels:
            raise self.file.error(
                f"holds {array.dtype.name}, but other files hold {first.array.dtype.name}. "
                "Save them alike, or read them separately."
            )
        is_mask = pixels.dtype == np.uint8 and pixels.white < 255
        if first and is_mask and shape[1:] != first.shape[1:]:
            raise self.file.error("its masks differ in size from other files'. Read it separately.")
        return _Header(array, axes, shape, pixels)

    @cached_property
    def _in_place(self) -> FileArray | None:
        return self.header.array.in_place()

    @cached_property
    def _looks_like_masks(self) -> bool | None:
        """Whether its brightest pixel is 1; None if all are black. It stops at the first over 1."""
        pixels, start, step, brightest = self.header.pixels, 0, 4, 0.0
        if not pixels.is_assumed:
            return False
        if 0 in self.header.shape:
            return None
        with self.file.wrap_errors(), self._range_reader(peek=True) as read:
            while start < self.rows and brightest <= 1:
                stop = min(start + min(step, self._chunk_rows), self.rows)
                brightest = max(brightest, pixels.convert(read(start, stop)).max())
                if pixels.dtype != np.uint8:  # later floats are checked as they are read
                    return False
                start, step = stop, step * 4
        return bool(brightest == 1) if brightest else None

    @classmethod
    def infer_dataset(
        cls,
        source: AnyPath | None,
        inputs: Sequence[Self],
        splits: Sequence[str] = (),
        unchosen: Iterable[Self] = (),
    ) -> Dataset:
        """Return a dataset whose dtype and columns are those of each split's first valid file."""
        by_path = {array.path: array for array in inputs}
        groups = [list(by_path), *by_split(by_path).values()]
        doubts: list[Ambiguous] = []
        firsts = (_first_valid([by_path[path] for path in group], doubts) for group in groups)
        valid = [array for array in dict.fromkeys(firsts) if array]
        if doubts and not valid:
            raise doubts[0]
        first = (valid or inputs)[0].header  # if none is valid, this raises the first one's error
        sample: list[ArrayInput] = [*valid, *inputs[:: -(-len(inputs) // _FILES_SAMPLED)]]
        refuse_masks(sample, lambda array: [array._looks_like_masks])
        if not inputs[0].label_columns:
            infer_columns(inputs, valid, unchosen)
        for array in inputs if len(inputs) > 1 else ():
            array.first = first
            if array not in valid[:1]:  # to be compared with the first
                vars(array).pop("header", None)
        return Dataset(
            source,
            InputTable(inputs),
            stored_dtype=first.pixels.dtype,
            stored_shape=first.shape[1:],
            max_value=first.pixels.max_value,
            label_columns=inputs[0].label_columns,
            classes=inputs[0].classes,
            splits=splits,
        )


def _first_valid(inputs: Sequence[ArrayInput], doubts: list[Ambiguous]) -> ArrayInput | None:
    """Return the first that opens. Give up after a few ambiguous ones, as the rest will be too."""
    before = len(doubts)
    for array in inputs:
        try:
            _ = array._looks_like_masks
            return array
        except Ambiguous as doubt:
            doubts.append(doubt)
            if len(doubts) == before + _FILES_SAMPLED:
                break
        except PylatentError:  # it fails when it is read
            continue
    return None
