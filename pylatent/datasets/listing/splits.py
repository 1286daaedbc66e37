"""Recognising splits such as train and val in names, and selecting them."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

from ...errors import PylatentError
from ...io.remote import AnyPath
from .files import group_paths

T = TypeVar("T")

_SPELLINGS = "train training", "val valid validation", "test testing t10k", "extra"
# From each spelling to the first, which is the split's name.
SPLIT_NAMES = {word: words.split()[0] for words in _SPELLINGS for word in words.split()}
# These are too common in file names to mean a split there.
FOLDER_SPLITS = SPLIT_NAMES | {"dev": "dev", "eval": "eval", "evaluation": "eval"}
_FALLBACKS = {"val": ("dev", "eval"), "test": ("eval",)}
_SPLIT_WORD = re.compile(f"(?<![a-z])({'|'.join(SPLIT_NAMES)})(?![a-z])")


def split_in_name(path: str) -> str | None:
    """Return the last split that a path names: `train-0001.tar`, `val/0.npy`, `x_test.npy`."""
    words = _SPLIT_WORD.findall(path.lower())
    return SPLIT_NAMES[words[-1]] if words else None


def split_of_folder(name: str) -> str | None:
    """Return the split that a folder's name stands for, if any."""
    return FOLDER_SPLITS.get(name.lower()) or split_in_name(name)


def by_split(paths: Iterable[str]) -> dict[str, list[str]]:
    """Group paths by the split that they name. Those that name none are dropped."""
    return group_paths(paths, split_in_name)


def split_parts(split: str) -> list[str]:
    """Return the standard names of the splits in an option such as `train+validation`."""
    parts = (part.strip().lower() for part in split.split("+"))
    return [FOLDER_SPLITS.get(part, part) for part in parts]


def resolve_splits(source: AnyPath, splits: Collection[str], split: str) -> list[str]:
    """Return the splits asked for, under the names that the source has for them."""
    chosen = []
    for name in split_parts(split):
        found = [other for other in (name, *_FALLBACKS.get(name, ())) if other in splits]
        if not found:
            remedy = f"Use {', '.join(splits)}" if splits else "It has none: leave out `split`"
            raise PylatentError(f"{source}: has no split {name!r}. {remedy}.")
        chosen.append(found[0])
    _check_disjoint(source, split, chosen)
    return chosen


def select_splits(
    source: AnyPath, everything: list[T], splits: Mapping[str, list[T]], split: str | None
) -> list[T]:
    """Return the items of the splits asked for, in that order, or `everything` for None."""
    if split is None:
        return everything
    chosen = [item for name in resolve_splits(source, splits, split) for item in splits[name]]
    _check_disjoint(source, split, chosen)
    return chosen


def _check_disjoint(source: AnyPath, split: str, chosen: list[T]) -> None:
    if len(set(chosen)) < len(chosen):
        raise PylatentError(f"{source}: the splits in {split} overlap. Name ones that do not.")
