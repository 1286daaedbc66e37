"""A dataset: inputs in source order, read by row number."""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..common import accounting
from ..common.accounting import Count, Tally
from ..common.rows import Arrays, Int64s, LazyIds, Rows, by_owner, grouped, row_numbers
from ..errors import PylatentError
from ..images.fit import Fitting, Frames
from .gather import Cache, gather
from .input import Column, Input

if TYPE_CHECKING:
    from .views import InMemory, Pairs


class Dataset:
    """Indexing by an integer, a slice or a list reads those frames as one NHWC array."""

    # Before fitting: uint8 or float32, and the (H, W, C) of a mask, whose resizing makes floats.
    stored_dtype: np.dtype[Any] = np.dtype(np.uint8)
    stored_shape: tuple[int, ...] | None = None
    max_value = 255.0
    # "labels" is the class: int64, counted from 0, and -1 where it is missing.
    label_columns: Mapping[str, Column] = {}
    classes: Sequence[str] = ()  # the names of the classes, where the source gives them
    attribute_names: Sequence[str] = ()  # likewise for the column "attributes"
    is_encoded = False  # whether each row is an image file's bytes, with a size of its own
    notes: Sequence[str] = ()  # for a summary: what was decided about the source
    unread: Tally = {}  # noqa: RUF012 - the files that are no inputs
    splits: Sequence[str] = ()  # all that the source has
    split: str | None = None  # those chosen
    fitting = Fitting()  # applied as frames are read by index
    asked_fitting: Mapping[str, Any] = {}  # the members of `fitting` that the user set
    # For a store, as JSON: the options, besides `fitting`, that decide which pixels a row has.
    recipe: Mapping[str, Any] = {}

    def __init__(self, source: Path | None, format: str, inputs: Sequence[Input]) -> None:
        self.source = source  # None for arrays in memory
        self.format = format
        self.inputs = inputs  # in source order
        self._cache = Cache()

    @property
    def dtype(self) -> np.dtype[Any]:
        resized = self.stored_shape is not None and self.fitting.resizes(self.stored_shape)
        return self.fitting.dtype_of(self.stored_dtype, resized, self.max_value)

    @cached_property
    def frame_shape(self) -> tuple[int, ...]:
        """The (H, W, C) of the first row."""
        if not len(self):
            raise PylatentError(f"{self.source or 'array'}: holds no frames. Name another source.")
        return self._shape_of(0)

    @property
    def nbytes(self) -> int:
        """What `in_memory` takes."""
        return len(self) and len(self) * math.prod(self.frame_shape) * self.dtype.itemsize

    @property
    def ids(self) -> Sequence[str]:
        return LazyIds(np.array([0, len(self)]), lambda _, numbers: self._ids(numbers))

    @cached_property
    def columns(self) -> Arrays:
        """Every row of each of `label_columns`."""
        each = [one.labels(0, one.rows) for one in self.inputs] if self.label_columns else []
        return {name: np.concatenate([some[name] for some in each]) for name in self.label_columns}

    @property
    def ignored(self) -> dict[str, Count]:
        """What the source holds that is not read: a count and examples for each reason."""
        return accounting.ignored_in(self.all_unread())

    def all_unread(self) -> Tally:
        """Return `unread` with what the inputs hold besides their rows, which opens each."""
        return accounting.merged([self.unread, *(one.unread() for one in self.inputs)])

    @property
    def labels(self) -> Int64s | None:
        return self.columns.get("labels")

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, rows: Rows) -> Frames:
        numbers = row_numbers(rows, len(self))
        if not numbers.size:
            return np.empty((*numbers.shape, *self.frame_shape), self.dtype)
        frames = self._read(numbers.ravel(), True)
        return frames.reshape(*numbers.shape, *frames.shape[1:])

    def __getitems__(self, rows: Sequence[int]) -> list[Frames]:
        """torch's DataLoader asks for a batch this way."""
        return list(self[rows])

    def __repr__(self) -> str:
        return f"<Dataset: {self.format} in {self.source or 'memory'}>"

    def subset(self, rows: Rows) -> "Dataset":
        """A slice, list or mask of rows, which may repeat. They keep their ids; nothing is read."""
        from .views import Subset

        return Subset(self, row_numbers(rows, len(self)).ravel())

    def repeat(self, times: int) -> "Dataset":
        if times < 0:
            raise PylatentError(f"times is {times}. Use 0 or more.")
        return self.subset(np.tile(np.arange(len(self)), times))

    def by_class(self) -> dict[int, "Dataset"]:
        """The rows of each label that occurs, rising. Those that have none are under -1."""
        if self.labels is None:
            raise PylatentError(f"{self.source or 'array'}: has no labels, so it has no classes.")
        return {label: self.subset(rows) for label, rows in grouped(self.labels)}

    def in_memory(self) -> "InMemory":
        """The same dataset, read once into its `frames`."""
        from .views import InMemory

        return InMemory(self, self._read(np.arange(len(self)), False) if self else self[:])

    def with_labels(self, transform: Callable[[Frames], Any] | None = None) -> "Pairs":
        from .views import Pairs

        return Pairs(self, transform)

    def adopt(self, **members: Any) -> None:
        """While it is being opened: set members here and in any dataset that it is made from."""
        vars(self).update(members)

    def fitted_to(self, wanted: Fitting) -> "Dataset":
        """The same rows by a model's rule, but for what the user set when opening them."""
        asked = dict(self.asked_fitting)
        if wanted.channels and asked.get("channels", wanted.channels) != wanted.channels:
            raise PylatentError(
                f"channels is {asked['channels']}, but the model takes {wanted.channels}. "
                "Leave the option out."
            )
        if asked.get("fit", wanted.fit) != wanted.fit:
            asked["crop_fraction"] = 1.0  # it was part of the rule that is replaced
        fitted = copy.copy(self)
        fitted.fitting = dataclasses.replace(wanted, **asked)
        vars(fitted).pop("frame_shape", None)
        return fitted

    @cached_property
    def _starts(self) -> Int64s:
        return np.cumsum([0, *(one.rows for one in self.inputs)])

    def _shape_of(self, number: int) -> tuple[int, ...]:
        owner, _, rows = next(by_owner(np.array([number]), self._starts))
        with self.inputs[owner].open_rows(self.fitting) as read:
            return read(rows, False).shape[1:]

    def _ids(self, numbers: Int64s) -> list[str]:
        owners = np.searchsorted(self._starts, numbers, "right") - 1
        inputs = [self.inputs[owner] for owner in owners.tolist()]
        if all(one.is_single for one in inputs):
            return [one.path for one in inputs]
        ids = np.empty(len(numbers), object)
        for owner, places, rows in by_owner(numbers, self._starts):
            one = self.inputs[owner]
            ids[places] = one.ids_at(rows)
        return list(ids)

    def _read(self, numbers: Int64s, keep: bool) -> Frames:
        """`keep`: whether what had to be unpacked is worth keeping for later reads."""
        return gather(
            self.inputs, self._starts, numbers, self.fitting, self._cache if keep else None
        )
