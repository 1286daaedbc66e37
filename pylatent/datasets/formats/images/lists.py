"""Finding the text files that list CelebA's and DTD's images."""

import re
from pathlib import Path

from ....common.accounting import METADATA
from ...listing.files import Listing
from .celeba import LIST_NAMES, CelebA, read_celeba, read_lines

_DTD_LIST = re.compile(r"(.*/|)labels/(train|val|test)(\d+)\.txt")


def find_celeba(listing: Listing) -> CelebA:
    """Read CelebA's lists, in the source or beside its folder of images. There may be none."""
    names = (name + suffix for name in LIST_NAMES for suffix in (".txt", ".csv"))
    files = {listing.root / path: [path] for path in listing.with_suffix(*names)}
    if listing.source.is_dir() and (folder := listing.source.absolute()).name.startswith("img_"):
        beside = sorted([*folder.parent.glob("*.txt"), *folder.parent.glob("*.csv")])
        files |= {file: [] for file in beside if not listing.excludes(file.name)}
    chosen: list[Path] = []
    for name in LIST_NAMES:
        chosen += [file for file in files if file.stem.lower() == name][:1]
    listing.mark_ignored(METADATA, (path for file in chosen for path in files[file]))
    return read_celeba(chosen)


def read_dtd_splits(listing: Listing, paths: list[str]) -> dict[str, list[str]]:
    """Read DTD's splits. Of its ten partitions `train` is the first, `train2` the second, etc."""
    splits = {}
    for match in filter(None, map(_DTD_LIST.fullmatch, listing.with_suffix(".txt"))):
        folder, split, partition = match.groups()
        lines = read_lines(listing.root / match[0])
        named = (f"{folder}images/{line}".replace("\\", "/") for _, line in lines)
        listed = dict.fromkeys(path for path in named if not listing.excludes(path))
        found = dict.fromkeys(path for path in paths if path in listed)
        if not found:  # another kind of file, such as a detector's boxes for train1.jpg
            continue
        listing.mark_ignored(METADATA, [match[0]])
        # An image that is listed but absent fails by name.
        splits[split + partition] = list(found | listed)
        if partition == "1":
            splits[split] = splits[split + partition]
    return splits
