"""The classes in a column of a metadata table."""

import json
from typing import NamedTuple

import numpy as np

from .....common.rows import Int64s
from .....io.spill import Spilled

MOST_NAMES = 100_000  # a column with more holds free text, such as transcriptions
_ROWS_AT_ONCE = 4096


class TableClasses(NamedTuple):
    """Each image's label, or -1, and the names of the classes if the column holds text."""

    labels: Int64s
    names: list[str]


def read_classes(rows: Spilled, count: int, column: str) -> TableClasses | None:
    """Return that many rows' classes, unless the column holds anything but integers or names."""
    labels, numbers, has_integers = np.full(count, -1), dict[str, int](), False
    for start in range(0, count, _ROWS_AT_ONCE):
        for image, row in enumerate(rows[start : start + _ROWS_AT_ONCE].read(), start):
            value = json.loads(row or b"{}").get(column)
            if isinstance(value, str) and len(numbers) <= MOST_NAMES:
                labels[image] = numbers.setdefault(value, len(numbers))
            # pandas writes 1.0 for 1 if some are missing.
            elif isinstance(value, int | float) and -1 <= value < 2**63 and value == int(value):
                labels[image], has_integers = value, True
            elif value is not None:
                return None
    if has_integers == bool(numbers) or len(numbers) > MOST_NAMES:
        return None
    names = sorted(numbers)
    if names:
        labels = np.append(np.argsort([numbers[name] for name in names]), -1)[labels]
    return TableClasses(labels, names)
