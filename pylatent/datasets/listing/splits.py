"""Splits: their names, and choosing among them."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from ...errors import PylatentError

T = TypeVar("T")

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
    "t10k": "test",
    "extra": "extra",
}
# These are too common in file names to mean a split there.
FOLDER_SPLITS = SPLIT_NAMES | {"dev": "dev", "eval": "eval", "evaluation": "eval"}
_STAND_INS = {"val": ("dev", "eval"), "test": ("eval",)}
_SPLIT_WORD = re.compile(f"(?<![a-z])({'|'.join(SPLIT_NAMES)})(?![a-z])")


def split_in_name(path: str) -> str | None:
    """The last split that a path names: `train-0001.tar`, `val/0.npy`, `x_test.npy`."""
    words = _SPLIT_WORD.findall(path.lower())
    return SPLIT_NAMES[words[-1]] if words else None


def split_of_folder(name: str) -> str | None:
    return FOLDER_SPLITS.get(name.lower()) or split_in_name(name)


def by_split(
    paths: Iterable[str], split_of: Callable[[str], str | None] = split_in_name
) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for path in paths:
        if split := split_of(path):
            splits.setdefault(split, []).append(path)
    return splits


def split_parts(split: str) -> list[str]:
    parts = (part.strip().lower() for part in split.split("+"))
    return [FOLDER_SPLITS.get(part, part) for part in parts]


def chosen_splits(source: Path, splits: Collection[str], split: str) -> list[str]:
    """Return the splits asked for, under the names that the source has for them."""
    chosen = []
    for name in split_parts(split):
        found = [other for other in (name, *_STAND_INS.get(name, ())) if other in splits]
        if not found:
            remedy = f"Use {', '.join(splits)}" if splits else "It has none: leave out `split`"
            raise PylatentError(f"{source}: has no split {name!r}. {remedy}.")
        chosen.append(found[0])
    _refuse_overlap(source, split, chosen)
    return chosen


def choose(
    source: Path, whole: list[T], splits: Mapping[str, list[T]], split: str | None
) -> list[T]:
    """The splits asked for, in that order; or everything."""
    if split is None:
        return whole
    chosen = [item for name in chosen_splits(source, splits, split) for item in splits[name]]
    _refuse_overlap(source, split, chosen)
    return chosen


def _refuse_overlap(source: Path, split: str, chosen: list[T]) -> None:
    if len(set(chosen)) < len(chosen):
        raise PylatentError(f"{source}: the splits in {split} overlap. Name ones that do not.")
