"""Datasets made from another: some of its rows, all of it in memory, or with its labels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from ..common.accounting import Tally
from ..common.rows import Arrays, Int64s, Rows, by_owner, row_numbers
from ..errors import PylatentError
from ..images.fit import Fitting, Frames
from ..io.files import Stamp
from .dataset import Dataset
from .input import Input, OnBadRow, ReadFrames

_SHARED = (
    *("source", "format", "stored_dtype", "stored_shape", "max_value", "label_columns"),
    *("classes", "attribute_names", "splits", "split", "fitting", "asked_fitting", "recipe"),
    *("is_encoded", "notes", "unread"),
)


class _View(Dataset):
    def __init__(self, whole: Dataset) -> None:
        self._whole = whole
        for name in _SHARED:
            setattr(self, name, getattr(whole, name))

    def all_unread(self) -> Tally:
        return self._whole.all_unread()

    def adopt(self, **members: Any) -> None:
        super().adopt(**members)
        self._whole.adopt(**members)


class Subset(_View):
    def __init__(self, whole: Dataset, numbers: Int64s) -> None:
        super().__init__(whole)
        self._numbers = numbers
        chosen = f"{len(numbers)} ({xxhash.xxh3_64_hexdigest(np.sort(numbers).tobytes())})"
        self.recipe = {**whole.recipe, "rows": chosen}

    @cached_property
    def inputs(self) -> Sequence[Input]:  # type: ignore[override]
        """In source order, whatever the order of the rows."""
        numbers = np.unique(self._numbers)
        if len(numbers) < len(self._numbers):
            raise PylatentError(
                f"{self.source or 'array'}: this subset repeats rows, but a store holds each once. "
                "Extract it without the repeats, and index the store."
            )
        inputs = self._whole.inputs
        parts = [(inputs[owner], rows) for owner, _, rows in by_owner(numbers, self._whole._starts)]
        if all(len(rows) == one.rows for one, rows in parts):
            return [one for one, _ in parts]
        return [one if one.is_single else SomeRows(one, rows) for one, rows in parts]

    @cached_property
    def columns(self) -> Arrays:
        return {name: values[self._numbers] for name, values in self._whole.columns.items()}

    @cached_property
    def frame_shape(self) -> tuple[int, ...]:
        return self._shape_of(0) if self else self._whole.frame_shape

    def __len__(self) -> int:
        return len(self._numbers)

    def subset(self, rows: Rows) -> Dataset:
        smaller = Subset(self._whole, self._numbers[row_numbers(rows, len(self)).ravel()])
        smaller.recipe = {**self.recipe, **smaller.recipe}
        return smaller

    def fitted_to(self, wanted: Fitting) -> Dataset:
        fitted = Subset(self._whole.fitted_to(wanted), self._numbers)
        fitted.recipe = self.recipe
        return fitted

    def _shape_of(self, number: int) -> tuple[int, ...]:
        return self._whole._shape_of(int(self._numbers[number]))

    def _ids(self, numbers: Int64s) -> list[str]:
        return self._whole._ids(self._numbers[numbers])

    def _read(self, numbers: Int64s, keep: bool) -> Frames:
        return self._whole._read(self._numbers[numbers], keep)


class InMemory(_View):
    """`frames` holds every row, fitted. It may be a view of an array that the user gave."""

    def __init__(self, whole: Dataset, frames: Frames) -> None:
        super().__init__(whole)
        self.frames = frames
        self.columns = whole.columns
        self.frame_shape = self._shape_of(0)

    @property
    def inputs(self) -> Sequence[Input]:  # type: ignore[override]
        return self._whole.inputs

    def __len__(self) -> int:
        return len(self.frames)

    def in_memory(self) -> "InMemory":
        return self

    def subset(self, rows: Rows) -> Dataset:
        return _SubsetInMemory(self, row_numbers(rows, len(self)).ravel())

    def fitted_to(self, wanted: Fitting) -> Dataset:
        """Starts from the source's pixels again, since fitting twice gives other ones."""
        fitted = self._whole.fitted_to(wanted)
        if fitted.fitting == self.fitting:
            return InMemory(fitted, self.frames)
        return fitted

    def _shape_of(self, number: int) -> tuple[int, ...]:
        return self.frames.shape[1:]

    def _ids(self, numbers: Int64s) -> list[str]:
        return self._whole._ids(numbers)

    def _read(self, numbers: Int64s, keep: bool) -> Frames:
        return self.frames[numbers]


class _SubsetInMemory(Subset):
    """Indexed from memory, and extracted as the same rows of the source."""

    def __init__(self, whole: InMemory, numbers: Int64s) -> None:
        self._in_source = whole._whole.subset(numbers)
        super().__init__(whole, numbers)
        self.recipe = self._in_source.recipe

    @property
    def inputs(self) -> Sequence[Input]:  # type: ignore[override]
        return self._in_source.inputs

    def subset(self, rows: Rows) -> Dataset:
        return self._whole.subset(self._numbers[row_numbers(rows, len(self)).ravel()])

    def fitted_to(self, wanted: Fitting) -> Dataset:
        return self._whole.fitted_to(wanted).subset(self._numbers)


class Pairs:
    """(frame, label) pairs, for torch's DataLoader. The label is -1 where there is none."""

    def __init__(self, data: Dataset, transform: Callable[[Frames], Any] | None) -> None:
        self._data, self._transform = data, transform
        self._labels = np.full(len(data), -1) if data.labels is None else data.labels

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, row: int) -> tuple[Any, int]:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: Sequence[int]) -> list[tuple[Any, int]]:
        frames = self._data[rows]
        each = map(self._transform, frames) if self._transform else frames
        return list(zip(each, self._labels[list(rows)].tolist(), strict=True))


class SomeRows(Input):
    """Rising rows of another input, under their own ids."""

    def __init__(self, whole: Input, chosen: Int64s) -> None:
        super().__init__(whole.file, whole.path)
        self._whole, self._chosen = whole, chosen
        # Other rows of the same file are another input.
        self._choice = xxhash.xxh3_64_intdigest(chosen.tobytes()) >> 1

    @property
    def rows(self) -> int:
        return len(self._chosen)

    @property
    def layout(self) -> str:
        return self._whole.layout

    @property
    def frames_per_read(self) -> int:
        return self._whole.frames_per_read

    @contextmanager
    def _open(self, fitting: Fitting, on_bad_row: OnBadRow | None) -> Iterator[ReadFrames]:
        def renumbered(row: int, message: str) -> None:
            assert on_bad_row
            on_bad_row(int(self._chosen.searchsorted(row)), message)

        with self._whole.open_rows(fitting, renumbered if on_bad_row else None) as read:
            yield lambda start, stop: read(self._chosen[start:stop], stop == self.rows)

    def check(self, fitting: Fitting) -> None:
        self._whole.check(fitting)

    def labels(self, start: int, stop: int) -> Arrays:
        return self._whole.labels_at(self._chosen[start:stop])

    def row_names(self, start: int, stop: int) -> list[str]:
        return self._whole.names_at(self._chosen[start:stop])

    def stamp(self) -> Stamp:
        return self._whole.stamp().salted(str(self._choice).encode())

    def listed_labels(self) -> bytes:
        return self._whole.listed_labels()

    def unread(self) -> Tally:
        return self._whole.unread()

    def rows_with_more_frames(self, start: int, stop: int) -> list[str]:
        found = self._whole.rows_with_more_frames(0, self._whole.rows)
        ours = set(self.ids_at(np.arange(start, stop))) if found else set()
        return [row_id for row_id in found if row_id in ours]

    @property
    def is_missing(self) -> bool:
        return self._whole.is_missing

    def content_hash(self) -> int:
        return self._whole.content_hash() ^ self._choice
