"""What all formats share whose frames are one array a file."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...common.rows import Array, Arrays
from ...errors import Ambiguous, PylatentError
from ...images.fit import Fitting, Frames
from ...images.pixels import Pixels, as_nhwc, find_layout, maybe_a_mask
from .. import input
from ..dataset import Dataset
from ..gather import Cache
from ..input import Column, Input, OnBadRow, ReadFrames, ReadRows
from ..listing.splits import by_split
from ..options import Options
from .labels import class_names, column_of, columns_of
from .storage import FileArray, ReadRange, StoredArray

MAX_ROWS = 1 << 31
_MAX_DOUBTS = 16


class _Header(NamedTuple):
    array: StoredArray
    layout: str
    shape: tuple[int, ...]  # as (N, H, W, C)
    pixels: Pixels


class ArrayInput(Input):
    format: str
    label_files: Sequence[Path] = ()  # where the labels are not in the file itself
    # Set by `settle`, so that all inputs of a dataset agree.
    label_columns: Mapping[str, Column] = {}
    classes: Sequence[str] = ()
    first: _Header | None = None  # of the first sound file

    def __init__(self, file: Path, path: str, options: Options) -> None:
        super().__init__(file, path)
        self.options = options

    @abstractmethod
    def find_frames(self) -> StoredArray: ...

    def find_labels(self) -> Arrays:
        """As the file has them. The array named "labels" holds the classes."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_labels"}

    @property
    def files(self) -> Sequence[Path]:
        return [self.file, *self.label_files]

    @property
    def rows(self) -> int:
        return self._header.shape[0]

    @property
    def layout(self) -> str:
        return self.format

    @property
    def max_value(self) -> float:  # type: ignore[override]
        return self._header.pixels.max_value

    @property
    def frames_per_read(self) -> int:
        array = self._header.array
        size = input.BYTES_PER_READ * (16 if array.is_interleaved else 1)
        return max(1, size * self.rows // max(1, array.nbytes, self.unpacked_bytes))

    @property
    def unpacked_bytes(self) -> int:
        return math.prod(self._header.shape) * self._header.pixels.dtype.itemsize

    def check(self, fitting: Fitting) -> None:
        try:
            fitting.check(self._header.shape)
        except ValueError as error:
            raise self.refusal(
                f"{error}. Check `layout` and `fit`, or use another model."
            ) from None

    @contextmanager
    def _open(self, fitting: Fitting, on_bad_row: OnBadRow | None) -> Iterator[ReadFrames]:
        self.check(fitting)
        with ExitStack() as stack:
            with self.naming_the_file():
                read = stack.enter_context(self._reader())

            def read_frames(start: int, stop: int) -> Frames:
                with self.naming_the_file():
                    return self._frames(read(start, stop), fitting)

            yield read_frames

    def at_random(self, fitting: Fitting, cache: Cache) -> ReadRows | None:
        self.check(fitting)
        with self.naming_the_file():
            if self._in_place is None:
                return super().at_random(fitting, cache)
            mapped = as_nhwc(cache.mapped(self, self._in_place.mapped), self._header.layout)
        return lambda rows, _: self._frames(mapped[rows], fitting)

    def labels(self, start: int, stop: int) -> Arrays:
        return {name: values[start:stop] for name, values in self._labels.items()}

    @contextmanager
    def naming_the_file(self) -> Iterator[None]:
        with super().naming_the_file():
            try:
                yield
            except Ambiguous as error:
                named = str(error).startswith(f"{self.file}: ")
                raise error if named else Ambiguous(f"{self.file}: {error}") from None

    def _frames(self, values: Array, fitting: Fitting) -> Frames:
        with self.naming_the_file():
            return fitting.apply(self._header.pixels.convert(values), self.max_value)

    @contextmanager
    def _reader(self, glance: bool = False) -> Iterator[ReadRange]:
        """Stored values, as NHWC."""
        array, layout, *_ = self._header
        if "N" not in layout:
            image = as_nhwc(array.whole(), layout)
            yield lambda start, stop: image[start:stop]
            return
        with (array.glance if glance else array.reader)(layout.index("N")) as read:
            yield lambda start, stop: as_nhwc(read(start, stop), layout)

    @cached_property
    def _header(self) -> _Header:
        self.watch()
        with self.naming_the_file():
            array = self.find_frames()
            array.check()
            pixels = Pixels.of(array.dtype, self.options.pixel_range)
            layout = self.options.layout or self._usual_layout(array) or find_layout(array.shape)
        if len(layout) != len(array.shape):
            raise self.refusal(
                f"has the shape {array.shape}, which is not {layout}. Check `layout`."
            )
        shape = tuple(array.shape[layout.index(a)] if a in layout else 1 for a in "NHWC")
        if (
            math.prod(shape[1:]) * array.dtype.itemsize > input.MAX_FRAME_BYTES
            or shape[0] > MAX_ROWS
        ):
            raise self.refusal(
                f"the shape {array.shape} is over the limits of 256 MiB a frame and "
                f"{MAX_ROWS:,} frames a file. Save smaller or fewer frames."
            )
        if (first := self.first) and pixels != first.pixels:
            raise self.refusal(
                f"holds {array.dtype.name}, but other files hold {first.array.dtype.name}. "
                "Save them alike, or read them separately."
            )
        if (
            first
            and pixels.dtype == np.uint8
            and pixels.white < 255
            and shape[1:] != first.shape[1:]
        ):
            raise self.refusal("its masks differ in size from other files'. Read it separately.")
        return _Header(array, layout, shape, pixels)

    @cached_property
    def _in_place(self) -> FileArray | None:
        return self._header.array.in_place()

    def _usual_layout(self, array: StoredArray) -> str | None:
        """Frames shaped like those of the other files lie as theirs do, however few they are."""
        first = self.first
        return first.layout if first and array.shape[1:] == first.array.shape[1:] else None

    @cached_property
    def _looks_like_masks(self) -> bool | None:
        """None if it is all black. It reads only until a pixel is over 1, as most are."""
        pixels, start, step, brightest = self._header.pixels, 0, 4, 0.0
        if not pixels.is_assumed:
            return False
        if 0 in self._header.shape:
            return None
        with self.naming_the_file(), self._reader(glance=True) as read:
            while start < self.rows and brightest <= 1:
                stop = min(start + min(step, self.frames_per_read), self.rows)
                brightest = max(brightest, pixels.convert(read(start, stop)).max())
                if pixels.dtype != np.uint8:  # later floats are checked as they are read
                    return False
                start, step = stop, step * 4
        return bool(brightest == 1) if brightest else None

    @cached_property
    def _labels(self) -> Arrays:
        self.watch()
        with self.naming_the_file():
            found = self.find_labels()
            if found and not self.label_columns:
                raise self.refusal(
                    "has labels, but the first file has none. Give all of them some."
                )
            return {
                name: column_of(found, name, column, self.rows, self.classes)
                for name, column in self.label_columns.items()
            }


def of_bytes(
    source: Path, inputs: Sequence[ArrayInput], splits: Sequence[str], columns: Mapping[str, Column]
) -> Dataset:
    """For a format that says what its files hold, so that none need be touched."""
    dataset = Dataset(source, inputs[0].format, inputs)
    dataset.splits, dataset.label_columns = splits, columns
    for one in inputs:
        one.label_columns = columns
    return dataset


def settle(
    source: Path | None,
    inputs: Sequence[ArrayInput],
    splits: Sequence[str] = (),
    columns: Mapping[str, Column] | None = None,
) -> Dataset:
    """The first sound file of each split says what the dataset holds. No other is touched."""
    by_path = {one.path: one for one in inputs}
    groups = [list(by_path), *by_split(by_path).values()]
    doubts: list[Ambiguous] = []
    firsts = (_first_sound([by_path[path] for path in group], doubts) for group in groups)
    sound = [one for one in dict.fromkeys(firsts) if one]
    if doubts and not sound:
        raise doubts[0]
    first = (sound or inputs)[0]._header  # with none sound, this raises the first one's failure
    _refuse_masks([*sound, *inputs[:: -(-len(inputs) // _MAX_DOUBTS)]])
    dataset = Dataset(source, inputs[0].format, inputs)
    dataset.stored_dtype, dataset.max_value = first.pixels.dtype, first.pixels.max_value
    dataset.stored_shape, dataset.splits = first.shape[1:], splits
    dataset.label_columns = columns or {}
    for one in sound if columns is None else ():
        with one.naming_the_file():
            if found := one.find_labels():
                dataset.label_columns = columns_of(found)
                dataset.classes = class_names(found)
                break
    for one in inputs:
        one.label_columns, one.classes = dataset.label_columns, dataset.classes
        if len(inputs) > 1:
            one.first = first
            if one not in sound[:1]:  # to be compared with the first
                vars(one).pop("_header", None)
    return dataset


def _first_sound(inputs: Sequence[ArrayInput], doubts: list[Ambiguous]) -> ArrayInput | None:
    """Gives up after a few that are ambiguous, since the rest will be too."""
    before = len(doubts)
    for one in inputs:
        try:
            _ = one._looks_like_masks
            return one
        except Ambiguous as doubt:
            doubts.append(doubt)
            if len(doubts) == before + _MAX_DOUBTS:
                break
        except PylatentError:  # it fails in its turn
            continue
    return None


def _refuse_masks(inputs: Sequence[ArrayInput]) -> None:
    """Raise if the pixels are all 0 and 1. One dark file among others is no such sign."""
    masks = []
    for one in inputs:
        with suppress(PylatentError):  # it fails when it is read
            if one._looks_like_masks is False:
                return
            masks += [one] if one._looks_like_masks else []
    if masks:
        raise Ambiguous(f"{masks[0].file}: {maybe_a_mask()}")
