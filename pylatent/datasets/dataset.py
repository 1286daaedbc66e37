"""`Dataset`: a source's rows, or some of them, read by number."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from ..common import accounting
from ..common.accounting import Count, Tally
from ..common.rows import Arrays, Int64s, Kind, LazyIds, Rows, grouped, row_numbers
from ..common.threads import parallel_map
from ..errors import PylatentError
from ..images.crops import Crops
from ..images.fit import Fitting, Frames
from ..io.locations import Location
from .gather import InputTable, read_frames
from .input import Column, Input, InputsByPath


@dataclass(eq=False, repr=False)
class Dataset:
    """The images of a source. An integer, slice or list as index reads one NHWC array."""

    source: Location | None  # None for arrays in memory; for a pattern, the folder before it
    table: InputTable
    _: KW_ONLY
    pattern: str | None = None  # which chooses among the files in `source`
    format: str = ""
    # Before fitting: uint8 or float32, and the (H, W, C) of a mask, whose resizing makes floats.
    stored_dtype: np.dtype[Any] = field(default=np.dtype(np.uint8))
    stored_shape: tuple[int, ...] | None = None
    max_value: float = 255.0
    is_encoded: bool = False  # whether each row is an image file's bytes, with a size of its own
    # "labels" is the class: int64, counted from 0, and -1 where it is missing.
    label_columns: Mapping[str, Column] = field(default_factory=dict)
    classes: Sequence[str] = ()  # the names of the classes, where the source gives them
    attribute_names: Sequence[str] = ()  # likewise for the column "attributes"
    splits: Sequence[str] = ()  # all that the source has
    split: str | None = None  # those chosen
    cameras: Sequence[str] = ()  # if each row has a frame from several, as after `by_step`
    notes: Sequence[str] = ()  # for a summary: what was decided about the source
    unread: Tally = field(default_factory=dict)  # the files that are not inputs
    fitting: Fitting = field(default_factory=Fitting)  # applied as frames are read
    asked_fitting: Mapping[str, Any] = field(default_factory=dict)  # the options that set it
    # For a store, as JSON: the options, besides `fitting`, that decide which pixels a row has.
    recipe: Mapping[str, Any] = field(default_factory=dict)
    selection: Int64s | None = None  # of a subset: its rows in `table`
    memory: Frames | None = None  # fitted frames that were read earlier
    memory_rows: Int64s | None = None  # this dataset's rows in `memory`, unless it has them all

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of fitted frames."""
        resized = self.stored_shape is not None and self.fitting.resizes(self.stored_shape)
        return self.fitting.dtype_of(self.stored_dtype, resized, self.max_value)

    @cached_property
    def frame_shape(self) -> tuple[int, ...]:
        """The (H, W, C) of the first row."""
        if self.memory is not None:
            return self.memory.shape[1:]
        if not self.table.starts[-1]:
            raise PylatentError(f"{self.source or 'array'}: holds no frames. Name another source.")
        first = np.array([0])
        source, _, rows = self.table.by_input(self._in_table(first) if self else first)[0]
        with closing(read_frames(source, rows, self.fitting)) as frames:
            return next(frames).shape[1:]

    @property
    def nbytes(self) -> int:
        """How much memory `in_memory` takes."""
        return len(self) and len(self) * math.prod(self.frame_shape) * self.dtype.itemsize

    @property
    def ids(self) -> Sequence[str]:
        """Each row's id, made when it is asked for."""
        ids = LazyIds(self.table.starts, lambda n, rows: self.table.inputs[n].ids(rows))
        return LazyIds(np.array([0, len(self)]), lambda _, rows: ids[self._in_table(rows)])

    @cached_property
    def columns(self) -> Arrays:
        """Every row of each of `label_columns`, and of any others that images' sidecars add."""
        if not (self.label_columns or self.is_encoded):
            return {}
        columns, rows = self.table.columns(), self.selection
        return columns if rows is None else {name: x[rows] for name, x in columns.items()}

    @cached_property
    def labels(self) -> Int64s | None:
        """Each row's class, if the source has classes."""
        if "labels" not in self.label_columns:
            return None
        return self.table.labels if self.selection is None else self.table.labels[self.selection]

    @property
    def ignored(self) -> dict[str, Count]:
        """What the source holds that is not read: a count and examples for each reason."""
        return accounting.ignored_in(self.all_unread())

    @property
    def frames(self) -> Frames:
        """Every row of a dataset from `in_memory`. It may be a view of the user's own array."""
        if self.memory is None or self.memory_rows is not None:
            raise AttributeError("only the result of in_memory() has frames")
        return self.memory

    @cached_property
    def inputs(self) -> Sequence[Input]:
        """The inputs that hold its rows, in source order whatever the order of the rows."""
        if self.selection is None:
            return self.table.inputs
        numbers = np.unique(self.selection)
        if len(numbers) < len(self):
            raise PylatentError(
                f"{self.source or 'array'}: this subset repeats rows, but a store holds each once. "
                "Extract it without the repeats, and index the store."
            )
        groups = [(source, rows) for source, _, rows in self.table.by_input(numbers)]
        # If one is cut, all are selections, so that a store has only episodes or none.
        is_cut = any(
            source.kind != Kind.FILES and len(rows) < source.rows for source, rows in groups
        )
        return [
            source.select(rows) if is_cut or len(rows) < source.rows else source
            for source, rows in groups
        ]

    @cached_property
    def by_path(self) -> InputsByPath:
        """The input behind each path that a store would hold."""
        return InputsByPath(self.inputs)

    @property
    def has_episodes(self) -> bool:
        """Whether the source's rows are frames of episodes, rather than separate images."""
        return any(source.kind == Kind.EPISODE for source in self.table.inputs[:1])

    def all_unread(self) -> Tally:
        """Return `unread` with what the inputs hold besides their rows, which opens each."""
        return accounting.merged([self.unread, *(source.unread() for source in self.table.inputs)])

    def __len__(self) -> int:
        return int(self.table.starts[-1]) if self.selection is None else len(self.selection)

    def __getitem__(self, rows: Rows) -> Frames:
        numbers = row_numbers(rows, len(self))
        frames = self._read(numbers.ravel(), keep=True)
        return frames.reshape(*numbers.shape, *frames.shape[1:])

    def __getitems__(self, rows: Sequence[int]) -> list[Frames]:
        """Read a batch for torch's DataLoader: in one go, unless its images may differ in size."""
        if self.is_encoded and not self.fitting.has_one_shape and self.memory is None:
            return parallel_map(self.__getitem__, rows)
        return list(self[rows])

    def __repr__(self) -> str:
        return f"<Dataset: {self.format} in {self.source or 'memory'}>"

    def subset(self, rows: Rows) -> "Dataset":
        """Select rows by a slice, list or mask. They may repeat, and they keep their ids."""
        numbers = row_numbers(rows, len(self)).ravel()
        selection = self._in_table(numbers)
        chosen = f"{len(numbers)} ({xxhash.xxh3_64_hexdigest(np.sort(selection).tobytes())})"
        recipe = {**self.recipe, "rows": chosen}
        return replace(
            self, selection=selection, memory_rows=self._in_memory(numbers), recipe=recipe
        )

    def repeat(self, times: int) -> "Dataset":
        """Return all the rows that many times over."""
        if times < 0:
            raise PylatentError(f"times is {times}. Use 0 or more.")
        return self.subset(np.tile(np.arange(len(self)), times))

    def by_class(self) -> dict[int, "Dataset"]:
        """Return the rows of each label that occurs. Those that have none are under -1."""
        if self.labels is None:
            raise PylatentError(f"{self.source or 'array'}: has no labels, so it has no classes.")
        return {label: self.subset(rows) for label, rows in grouped(self.labels)}

    def in_memory(self) -> "Dataset":
        """Return the same dataset, read once into its `frames`."""
        if self.memory is not None and self.memory_rows is None:
            return self
        frames, _ = self._read(np.arange(len(self)), keep=False), self.columns
        return replace(self, memory=frames, memory_rows=None)

    def with_labels(self, transform: Callable[[Frames], Any] | None = None) -> "Pairs":
        """Return (frame, label) pairs for torch's DataLoader. The label is -1 if there is none."""
        return Pairs(self, transform)

    def fitted_to(self, rule: Fitting) -> "Dataset":
        """Return the same rows, fitted by a model's rule but for what the user set on opening."""
        channels = self.asked_fitting.get("channels")
        if rule.channels and channels not in (None, rule.channels):
            raise PylatentError(
                f"`channels` is {channels}, but the model takes {rule.channels}. "
                "Leave the option out."
            )
        fitting = rule.overridden(**self.asked_fitting)
        # Fitting twice gives other pixels, so frames in memory serve only the same rule.
        return replace(
            self, fitting=fitting, memory=self.memory if fitting == self.fitting else None
        )

    def read_cropped(self, numbers: Int64s, crops: Crops) -> Frames:
        """Read a crop of each row's original image, resized to the shape of the fitted frames."""
        if not len(numbers):
            return self[numbers]
        height, width = (
            self.fitting.height or self.frame_shape[0],
            self.fitting.width or self.frame_shape[1],
        )
        rule = replace(self.fitting, height=height, width=width, fit="squash", crop_fraction=1.0)
        return self.table.gather(self._in_table(numbers), rule, True, crops)

    def _in_table(self, numbers: Int64s) -> Int64s:
        return numbers if self.selection is None else self.selection[numbers]

    def _in_memory(self, numbers: Int64s) -> Int64s:
        return numbers if self.memory_rows is None else self.memory_rows[numbers]

    def _read(self, numbers: Int64s, keep: bool) -> Frames:
        if not len(numbers):
            return np.empty((0, *self.frame_shape), self.dtype)
        if self.memory is not None:
            return self.memory[self._in_memory(numbers)]
        return self.table.gather(self._in_table(numbers), self.fitting, keep)


class Pairs:
    """A map-style dataset of (frame, label) pairs."""

    def __init__(self, data: Dataset, transform: Callable[[Frames], Any] | None) -> None:
        self._data, self._transform = data, transform
        self._labels = np.full(len(data), -1) if data.labels is None else data.labels

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, row: int) -> tuple[Any, int]:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: Sequence[int]) -> list[tuple[Any, int]]:
        frames = self._data.__getitems__(rows)
        each = map(self._transform, frames) if self._transform else frames
        return list(zip(each, self._labels[list(rows)].tolist(), strict=True))
