"""Finding each image's sidecars: the caption and JSON files that are named after it."""

import unicodedata
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat

import numpy as np

from .....common.rows import Int64s
from ..webdataset import stem_of_path
from .records import SUFFIXES


def folded(path: str) -> str:
    """Return a path as it compares on Windows and macOS: whatever its case and Unicode form."""
    return unicodedata.normalize("NFC", path).casefold()


def find_sidecars(
    images: Sequence[str], files: Sequence[str], keys: Iterable[Callable[[str], str]] = ()
) -> Int64s:
    """Return, for each image and each of `SUFFIXES`, its position in `files` or -1.

    That of `a.jpg` is `a.txt`, or else `a.jpg.txt`, or else is named by one of `keys`.
    """
    found = np.full((len(images), len(SUFFIXES)), -1)
    for column, suffix in zip(found.T, SUFFIXES, strict=True):
        cut = -len(suffix)
        by_stem = {x[:cut]: number for number, x in enumerate(files) if x[cut:].lower() == suffix}
        for key in (stem_of_path, str, *keys) if by_stem else ():
            _fill(column, images, key, by_stem)
        taken = np.zeros(len(files) + 1, bool)
        taken[column] = True
        if left := {folded(stem): number for stem, number in by_stem.items() if not taken[number]}:
            _fill(column, images, lambda path: folded(stem_of_path(path)), left)
    return found


def _fill(
    column: Int64s, images: Sequence[str], key: Callable[[str], str], numbers: dict[str, int]
) -> None:
    rows = np.flatnonzero(column < 0)
    names = map(key, map(images.__getitem__, rows.tolist()))
    column[rows] = np.fromiter(map(numbers.get, names, repeat(-1)), np.int64, len(rows))
