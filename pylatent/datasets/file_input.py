"""The input for a format that has many rows in each file, and the labels that those files hold."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from ..common.rows import Array, Arrays, Int64s
from ..errors import Ambiguous, PylatentError
from ..io.files import File
from ..io.remote import AnyPath
from .cache import cached_property
from .dataset import Dataset
from .format import Options, choose_files
from .input import CLASS_COLUMN, Column, Input
from .listing.files import Listing


class FileInput(Input):
    """One file of rows, which may hold their labels too."""

    # Set by the format or by `infer_columns`, so that all of a source's inputs agree.
    label_columns: Mapping[str, Column] = {}
    classes: Sequence[str] = ()

    def __init__(self, file: File, path: str, options: Options) -> None:
        super().__init__(file, path)
        self.options = options

    @classmethod
    def open_all(
        cls,
        listing: Listing,
        paths: list[str],
        options: Options,
        companions: Mapping[str, Sequence[str]] = {},
    ) -> Dataset:
        """Open each path, with its companions, as an input of this class. It is a `Format.open`."""
        chosen, splits = choose_files(listing, paths, options)
        inputs = {}
        for path in dict.fromkeys([*paths, *chosen]):
            files = (listing.root / name for name in (path, *companions.get(path, ())))
            inputs[path] = cls(File(*files), path, options)
        return cls.infer_dataset(
            listing.source, list(map(inputs.pop, chosen)), splits, inputs.values()
        )

    @classmethod
    @abstractmethod
    def infer_dataset(
        cls,
        source: AnyPath,
        inputs: Sequence[Self],
        splits: Sequence[str],
        unchosen: Iterable[Self],
    ) -> Dataset:
        """Return the dataset of `inputs`. Those of the other splits are `unchosen`."""

    def find_labels(self) -> Mapping[str, npt.ArrayLike]:
        """Return a value for each row, by column. The column "labels" holds the classes."""
        return {}

    def columns(self, rows: Int64s) -> Arrays:
        return {name: values[rows] for name, values in self._labels.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_labels"}

    def _found_labels(self) -> Arrays:
        with self.file.pinned():
            found = {name: np.asarray(values) for name, values in self.find_labels().items()}
            is_text = {
                n: x.dtype == object and set(map(type, x.flat)) == {str} for n, x in found.items()
            }
            return {name: x.astype(str) if is_text[name] else x for name, x in found.items()}

    @cached_property
    def _labels(self) -> Arrays:
        if (found := self._found_labels()) and not self.label_columns:
            raise self.file.error("has labels, but the first file has none. Give all of them some.")
        with self.file.wrap_errors():
            return {
                name: _column_of(found, name, column, self.rows, self.classes)
                for name, column in self.label_columns.items()
            }


def infer_columns(
    inputs: Sequence[FileInput], sample: Iterable[FileInput], unchosen: Iterable[FileInput]
) -> None:
    """Give all `inputs` the columns of the first of `sample` that has any."""
    for first in sample:
        if found := first._found_labels():
            with first.file.wrap_errors():
                columns = _columns_of(found)
            names = set(_class_names(found))
            # Every split must give a class the same number, whichever is chosen.
            for other in [*inputs, *unchosen] if names else ():
                with suppress(PylatentError):  # it fails when it is read
                    names.update(_class_names(other._found_labels()))
            classes = sorted(names)
            for source in inputs:
                source.label_columns, source.classes = columns, classes
            return


def _flat(values: Array) -> Array:
    return values[:, 0] if values.shape[1:] == (1,) else values


def _are_classes(values: Array) -> bool:
    if values.ndim != 1 or values.dtype.kind not in "buifUS":
        return False
    return values.dtype.kind != "f" or bool(
        (np.isfinite(values) & (values == values.round())).all()
    )


def _as_text(values: Array) -> Array:
    return np.char.decode(values) if values.dtype.kind == "S" else values.astype(str)


def _class_names(found: Arrays) -> list[str]:
    """Return the distinct labels, sorted, if they are text."""
    labels = found.get("labels", np.empty(0))
    return np.unique(_as_text(labels)).tolist() if labels.dtype.kind in "US" else []


def _columns_of(found: Arrays) -> dict[str, Column]:
    """Describe a file's columns. Labels such as one-hot rows become "targets", not classes."""
    columns: dict[str, Column] = {}
    for name, values in found.items():
        if name == "labels" and _are_classes(_flat(values)):
            columns |= CLASS_COLUMN
        elif values.dtype.kind in "buif":
            column = Column(values.dtype.name, values.shape[1:])
            columns["targets" if name == "labels" else name] = column
        elif values.dtype.kind in "US" and values.ndim == 1:
            columns[name] = Column("str")
        else:
            raise Ambiguous(f"its {name} are {values.dtype}. Save them as numbers or strings.")
    return columns


def _column_of(
    found: Arrays, name: str, column: Column, rows: int, classes: Sequence[str]
) -> Array:
    """Return one of a file's columns in the form that its dataset has."""
    values = found.get(name, found.get("labels") if name == "targets" else None)
    if values is None and name == "labels":
        return np.full(rows, -1)
    if values is not None and name == "labels":
        values = _flat(values)
    if values is None or values.shape != (rows, *column.shape):
        raise Ambiguous(
            f"has {rows:,} images, but {name} of shape {getattr(values, 'shape', None)}, not "
            f"{(rows, *column.shape)}. Give each image one, or check `layout` and `label_key`."
        )
    if column.dtype == "str":
        return _as_text(values).astype(object)
    if name != "labels":
        return values.astype(column.dtype, copy=False)
    if classes and np.isin(names := _as_text(values), classes).all():
        return np.searchsorted(classes, names)
    if values.dtype.kind in "US" or classes or not _are_classes(values):
        raise Ambiguous(
            "its labels are not of the first file's kind. Save all as integers or strings."
        )
    if values.min(initial=0) < -1:
        raise Ambiguous(f"it has the label {values.min()}. Count from 0, with -1 for none.")
    return values.astype(np.int64)
