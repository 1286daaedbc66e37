"""One type for a column whose values differ in type or are missing, so that none is lost.

Integers widen to float64, in which NaN is missing. Any other mixture becomes text.
"""

import json
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from .rows import Array, Arrays

# A value's kind is the name of a dtype, or one of these.
TEXT, MISSING, LARGE = "str", "missing", "integer that float64 would round"
_EXACT = 2**53
_KINDS = {str: TEXT, bool: "bool", float: "float64", type(None): MISSING}


def kind_of(value: Any) -> str:
    """Return the kind of a value from JSON or a table."""
    if type(value) is int:
        return "int64" if abs(value) < _EXACT else LARGE if abs(value) < 2**63 else TEXT
    return _KINDS.get(type(value), TEXT)


def column_kind(values: Array) -> str:
    """Return the kind of a column. Text that is all empty goes with any other."""
    if values.dtype.hasobject:
        return TEXT if any(values) else MISSING
    is_large = values.dtype == np.int64 and (np.abs(values.astype(float)) >= _EXACT).any()
    return LARGE if is_large else values.dtype.name


def common_dtype(kinds: set[str]) -> str:
    """Return the name of the dtype that holds values of all these kinds."""
    if kinds <= {MISSING}:
        return TEXT
    if kinds <= {"int64", LARGE}:
        return "int64"
    if kinds <= {"int64", "float64", MISSING}:
        return "float64"
    return min(kinds) if len(kinds) == 1 else TEXT


def as_text(value: Any) -> str:
    """Return text as it is, "" for a missing value, and anything else as JSON."""
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer() and abs(value) < _EXACT:
        value = int(value)  # as it is in the rows that were never widened to float64
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    # JSON can hold half of a surrogate pair, which UTF-8 cannot.
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def as_column(values: Sequence[Any], dtype: str) -> Array:
    """Return values as a column of a dtype that holds them. None is missing."""
    return np.fromiter(map(as_text, values), object) if dtype == TEXT else np.array(values, dtype)


def widened(values: Array | None, dtype: str, rows: int) -> Array:
    """Return a column in a dtype that holds it. One that is None has only missing values."""
    if values is not None and values.dtype == (object if dtype == TEXT else dtype):
        return values
    if values is None or values.dtype.hasobject:
        return as_column([None] * rows, dtype)
    return as_column(values.tolist(), dtype)


def join_widened(parts: Sequence[Arrays], counts: Sequence[int]) -> Arrays:
    """Return every column of any part, with the rows of all. `counts` has each part's rows."""
    parts, counts = list(compress(parts, counts)) or parts[:1], [*filter(None, counts)] or [0]
    columns = Arrays()
    for name in dict.fromkeys(name for part in parts for name in part):
        found = [part[name] for part in parts if name in part]
        lacking = {MISSING} if len(found) < len(parts) else set()
        if lacking or len({values.dtype for values in found}) > 1:
            dtype = common_dtype(lacking.union(map(column_kind, found)))
            found = [widened(x.get(name), dtype, n) for x, n in zip(parts, counts, strict=True)]
        columns[name] = np.concatenate(found)
    return columns


def narrowest_kinds(values: Array) -> set[str]:
    """Return the kinds that a column's values had, if they were widened at all."""
    if not values.dtype.hasobject:
        return {_number_kind(value) for value in np.unique(values).tolist()}
    kinds = set[str]()
    for text in values:
        kinds.add(_text_kind(text))
        if TEXT in kinds:
            break
    return kinds


def _number_kind(value: float) -> str:
    return MISSING if value != value else "int64" if value.is_integer() else "float64"


def _text_kind(text: str) -> str:
    try:
        return kind_of(json.loads(text)) if text else MISSING
    except (ValueError, RecursionError):
        return TEXT
