"""Finding an array's labels, and bringing them to the columns of their dataset."""

import re
from collections.abc import Sequence

import numpy as np

from ...common.rows import Array, Arrays
from ...errors import Ambiguous
from ..input import CLASS_COLUMN, Column

_FRAME_WORD = re.compile(r"(?<![a-z])(images?|imgs?|frames|data|x)(?![a-z])", re.IGNORECASE)
_LABEL_WORDS = ("labels", "label", "y", "targets", "target")


def label_names(frames: str, alone: bool) -> set[str]:
    """Return the usual names, in lower case, of the labels of the array named `frames`.

    That is `y_train` for `x_train`, `a_labels` for `a`, and just `labels` if it is `alone`.
    """
    folder, slash, name = frames.lower().rpartition("/")
    paired = {folder + slash + _FRAME_WORD.sub(word, name) for word in _LABEL_WORDS}
    paired |= {f"{frames.lower()}{joint}labels" for joint in "_-"}
    plain = {folder + slash + word for word in _LABEL_WORDS if alone}
    return (paired | plain) - {frames.lower()}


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


def class_names(found: Arrays) -> list[str]:
    """Return the distinct labels, sorted, if they are text."""
    labels = found.get("labels", np.empty(0))
    return np.unique(_as_text(labels)).tolist() if labels.dtype.kind in "US" else []


def columns_of(found: Arrays) -> dict[str, Column]:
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


def column_of(found: Arrays, name: str, column: Column, rows: int, classes: Sequence[str]) -> Array:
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
        raise Ambiguous("its labels are not among the first file's classes. Save them as integers.")
    if values.min(initial=0) < -1:
        raise Ambiguous(f"it has the label {values.min()}. Count from 0, with -1 for none.")
    return values.astype(np.int64)
