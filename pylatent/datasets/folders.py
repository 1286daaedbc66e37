"""The splits and classes that the folders of images stand for."""

from typing import NamedTuple

from .files import folder_of
from .splits import SPLIT_NAMES, by_split


class Folders(NamedTuple):
    classes: list[str]  # sorted as torchvision's ImageFolder sorts them
    labels: dict[str, int]  # by folder
    splits: dict[str, list[str]]

    def label_of(self, path: str) -> int:
        return self.labels.get(folder_of(path), -1)


def read_folders(paths: list[str]) -> Folders:
    """Below any folders that only wrap the rest: a level of splits perhaps, then one of classes."""
    below = _unwrapped({folder: folder.split("/") for folder in set(map(folder_of, paths)) - {""}})
    split_of: dict[str, str] = {}
    if all(parts[0].lower() in SPLIT_NAMES for parts in below.values()):
        split_of = {folder: SPLIT_NAMES[parts[0].lower()] for folder, parts in below.items()}
        below = _unwrapped({folder: parts[1:] for folder, parts in below.items() if parts[1:]})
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
