"""The text files beside CelebA's and DTD's images."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..errors import PylatentError, cause
from .files import Listing, name_of
from .splits import by_split

_PARTITIONS = {"0": "train", "1": "val", "2": "test"}
_CELEBA_LISTS = ("list_eval_partition", "list_attr_celeba", "identity_celeba")
_DTD_LIST = re.compile(r"(.*/|)labels/(train|val|test)(\d+)\.txt")
_SEPARATORS = str.maketrans(',;"', "   ")
_SIGNS = {"1": 1, "-1": 0}
_MISSING = b"\xff"  # -1 as int8


def _lines(file: Path) -> Iterator[tuple[int, str]]:
    try:
        data = file.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise PylatentError(f"{file}: cannot be read ({cause(error)}). Restore it.") from error
    return ((n, line.strip()) for n, line in enumerate(text.splitlines(), 1) if line.strip())


def _stem(path: str) -> str:
    """CelebA's lists say .jpg for its PNG edition too."""
    return name_of(path).rpartition(".")[0]


class CelebA:
    """Empty for any other folder."""

    def __init__(self) -> None:
        self.splits: dict[str, list[str]] = {}
        self.attribute_names: list[str] = []
        self.attributes: dict[str, bytes] = {}
        self.identities: dict[str, int] = {}

    def identity_of(self, path: str) -> int:
        return self.identities.get(_stem(path), -1)

    def attributes_of(self, path: str) -> bytes:
        names = self.attribute_names
        return self.attributes.get(_stem(path), _MISSING * len(names)) if names else b""

    def _read(self, file: Path, paths: list[str]) -> None:
        kind, partitions, started = file.stem.lower(), {}, False
        for number, line in _lines(file):
            name, *values = line.translate(_SEPARATORS).split() or [""]
            try:
                if not name or (name.isdigit() and not values):  # an empty row, or the count
                    continue
                if "." not in name:  # the header; a .csv's names its first column too
                    if started:
                        raise ValueError
                    if kind == "list_attr_celeba":
                        self.attribute_names = values if name == "image_id" else [name, *values]
                elif kind == "list_eval_partition":
                    partitions[_stem(name)] = _PARTITIONS[" ".join(values)]
                elif kind == "identity_celeba":
                    self.identities[_stem(name)] = int(np.uint32(int(" ".join(values)))) - 1
                elif len(values) == len(self.attribute_names):
                    self.attributes[_stem(name)] = bytes(map(_SIGNS.__getitem__, values))
                else:
                    raise ValueError
            except (KeyError, OverflowError, ValueError):
                raise PylatentError(
                    f"{file}: line {number} is not as CelebA writes it. Restore the file."
                ) from None
            started = True
        if partitions:
            self.splits = by_split(paths, lambda path: partitions.get(_stem(path)))


def read_celeba(listing: Listing, paths: list[str]) -> CelebA:
    names = (name + suffix for name in _CELEBA_LISTS for suffix in (".txt", ".csv"))
    files = [listing.root / path for path in listing.ending_in(*names)]
    if listing.source.is_dir() and (folder := listing.source.absolute()).name.startswith("img_"):
        files += [*folder.parent.glob("*.txt"), *folder.parent.glob("*.csv")]
    celeba = CelebA()
    for name in _CELEBA_LISTS:
        if file := next((f for f in files if f.stem.lower() == name), None):
            celeba._read(file, paths)
    return celeba


def read_dtd_splits(listing: Listing, paths: list[str]) -> dict[str, list[str]]:
    """`train`, `val` and `test` are the first of ten partitions; `train2` and so on the rest."""
    splits = {}
    for match in filter(None, map(_DTD_LIST.fullmatch, listing.ending_in(".txt"))):
        home, split, partition = match.groups()
        lines = _lines(listing.root / match[0])
        listed = dict.fromkeys(f"{home}images/{line}".replace("\\", "/") for _, line in lines)
        found = dict.fromkeys(path for path in paths if path in listed)
        if not found:  # another kind of file, such as a detector's boxes for train1.jpg
            continue
        # An image that is listed but absent fails by name.
        splits[split + partition] = list(found | listed)
        if partition == "1":
            splits[split] = splits[split + partition]
    return splits
