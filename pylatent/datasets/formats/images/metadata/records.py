"""From the bytes of each image's sidecars and table row to columns."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from .....common.rows import Arrays
from .....common.widening import MISSING, as_column, common_dtype, kind_of
from .....errors import PylatentError, cause
from .....io.text import decoded
from ....columns import CAPTION, as_caption, stored_names
from ....input import BadRows, Column

SUFFIXES = (".caption", ".txt", ".json")  # of sidecars: the files that are named after an image
MAX_BYTES = 16 << 20  # of a sidecar, or of a table's row
MAX_COLUMNS = 1000
TOO_LARGE = "is over the limit of 16 MiB. Shorten it, or leave it out with `exclude`."
YOLO = "yolo"

Record = dict[str, Any]  # an image's values, by stored name
# An image's sidecar of each suffix: its bytes, why it cannot be read, or None if it has none.
Sidecars = Sequence[bytes | PylatentError | None]

# Each line is a class and then a box, a polygon or keypoints.
_YOLO = re.compile(r"(\d+([ \t]+-?\d[\d.e-]*+){4,}+[ \t]*+(\n+|\Z))++")
_names = lru_cache(256)(stored_names)


def as_record(values: Mapping[str, Any]) -> Record:
    """Return a JSON object or a table's row under its stored names."""
    record = dict(zip(_names(tuple(values)).values(), values.values(), strict=True))
    if (caption := record.get(CAPTION)) is not None:
        record[CAPTION] = as_caption(caption)
    return record


def is_given(value: Any) -> bool:
    """Return whether a value is neither null, NaN nor empty text."""
    return value is not None and value != "" and value == value


def columns_of(
    sidecars: Sequence[Sidecars],
    table_rows: Sequence[bytes],
    declared: Mapping[str, Column],
    name_of: Callable[[int, int], object],
) -> Arrays:
    """Return the `declared` columns of some images, and any others that they have values of.

    `name_of` names a sidecar by the positions of its image and suffix. BadRows lists positions too.
    """
    records, errors = list[Record](), dict[int, PylatentError]()
    kinds: dict[str, set[str]] = {name: {column.dtype} for name, column in declared.items()}
    for position, (own, row) in enumerate(zip(sidecars, table_rows, strict=True)):
        found, record = {}, Record()
        try:
            for number, data in enumerate(own):
                if data is not None:
                    found[SUFFIXES[number][1:]] = _parse(data, SUFFIXES[number])
            record = _merged(found | {"metadata": json.loads(row)} if row else found)
            if len(kinds) + len(record) > MAX_COLUMNS and len({*kinds, *record}) > MAX_COLUMNS:
                raise ValueError(f"makes over {MAX_COLUMNS:,} columns. Use the same keys in all")
        except PylatentError as error:
            errors[position], record = error, {}
        except ValueError as error:
            problem = f"{name_of(position, number)}: {error}, or leave it out with `exclude`."
            errors[position], record = PylatentError(problem), {}
        records.append(record)
        kinds.update((name, set()) for name in record.keys() - kinds.keys())
    # A failed row is not stored, so it takes another's values rather than widen the columns.
    stand_in = next((x for at, x in enumerate(records) if at not in errors), {})
    records = [stand_in if at in errors else x for at, x in enumerate(records)]
    columns = Arrays()
    for name in [*declared, *sorted(kinds.keys() - declared.keys())]:
        values = [record.get(name) for record in records]
        dtype = common_dtype(kinds[name].union(map(kind_of, values)) or {MISSING})
        columns[name] = as_column(values, dtype)
    if errors:
        raise BadRows(errors, columns)
    return columns


def _parse(data: bytes | PylatentError, suffix: str) -> Record:
    if isinstance(data, PylatentError):
        raise data
    try:
        text = decoded(data).strip()
    except UnicodeError as error:
        raise ValueError(f"is not readable text ({cause(error)}). Save it as UTF-8") from None
    if suffix != ".json":
        return {
            YOLO if suffix == ".txt" and "." in text and _YOLO.fullmatch(text) else CAPTION: text
        }
    try:
        value = json.loads(text or "{}", strict=False)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON ({cause(error)}). Correct it") from None
    return as_record(value) if isinstance(value, dict) else {"json": value}


def _merged(found: Mapping[str, Record]) -> Record:
    """Join an image's records. A value that disagrees with an earlier one gets another name."""
    merged = Record()
    for origin in "caption", "txt", "metadata", "json":
        for name, value in found.get(origin, {}).items():
            if is_given(value):
                while merged.setdefault(name, value) != value:
                    name = f"{name}_from_{origin}"
    return merged
