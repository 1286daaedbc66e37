"""The splits and classes that the folders of images stand for."""

from typing import NamedTuple

from .files import folder_of
from .splits import SPLIT_NAMES, by_split, split_in_name


class Folders(NamedTuple):
    classes: list[str]  # sorted as torchvision's ImageFolder sorts them
    labels: dict[str, int]  # by folder
    splits: dict[str, list[str]]

    def label_of(self, path: str) -> int:
        return self.labels.get(folder_of(path), -1)


def read_folders(paths: list[str]) -> Folders:
    """Below any folders that only wrap the rest: a level of splits perhaps, then one of classes."""
    below = _unwrapped({folder: folder.split("/") for folder in set(map(folder_of, paths)) - {""}})
    named = _as_splits({parts[0] for parts in below.values()})
    split_of = {folder: named[parts[0]] for folder, parts in below.items() if named}
    if named:
        below = _unwrapped({folder: parts[1:] for folder, parts in below.items() if parts[1:]})
        below = _without_wrappers(below, split_of)
    classes = sorted({parts[0] for parts in below.values()})
    numbers = {name: number for number, name in enumerate(classes)}
    labels = {folder: numbers[parts[0]] for folder, parts in below.items()}
    splits = by_split(paths, lambda path: split_of.get(folder_of(path))) if split_of else {}
    return Folders(classes, labels, splits)


def _unwrapped(below: dict[str, list[str]]) -> dict[str, list[str]]:
    while len(tops := {parts[0] for parts in below.values()}) == 1:
        if tops.pop().lower() in SPLIT_NAMES or min(map(len, below.values())) == 1:
            break
        below = {folder: parts[1:] for folder, parts in below.items()}
    return below


def _as_splits(names: set[str]) -> dict[str, str]:
    """Empty unless each name is a split's. `train2017` is one only beside others like it."""
    splits = {name: split for name in names if (split := split_in_name(name))}
    are_plain = all(name.lower() in SPLIT_NAMES for name in names)
    return splits if are_plain or len(set(splits.values())) == len(names) > 1 else {}


def _without_wrappers(
    below: dict[str, list[str]], split_of: dict[str, str]
) -> dict[str, list[str]]:
    """Where other splits have several classes, `test/images` is none of its own."""
    classes: dict[str, set[str]] = {}
    for folder, parts in below.items():
        classes.setdefault(split_of[folder], set()).add(parts[0])
    true = {name for names in classes.values() if len(names) > 1 for name in names}
    return {folder: parts for folder, parts in below.items() if not true or parts[0] in true}
