"""Numbered sets of shards, and the parts that they lack."""

import re
from collections.abc import Iterable, Iterator

from . import archives
from .files import name_of
from .splits import SPLIT_NAMES

_OF_TOTAL = re.compile(r"(.*[-_.])(\d+)([-_]of[-_](\d+))((?:\.[^/]*)?)")
_NUMBERED = re.compile(r"(.*?)(\d+)(\.(?:tar|t[gbx]z2?|tzst|zip|tfrec\w*)(?:\.\w+)?)", re.I)
_SHARD_WORDS = "|".join(["shard", "part", "chunk", "batch", "data", "images?", *SPLIT_NAMES])
_SHARD = re.compile(rf"(({_SHARD_WORDS})[-_.]?)?\d+|.*[-_.](\d{{4,}}|\d+[-_]of[-_]\d+)", re.I)
_MAX_PARTS = 1_000_000


def is_shard(path: str) -> bool:
    """Tell whether an archive's name only counts it, as in `shard-07.tar`, and names no class."""
    return _SHARD.fullmatch(archives.without_suffix(name_of(path))) is not None


def missing_parts(paths: Iterable[str]) -> Iterator[str]:
    """Yield the paths that complete each set, which is named `-3-of-8` or padded with zeros."""
    sets: dict[tuple[str, str], dict[int, re.Match[str]]] = {}
    for path in paths:
        if match := _OF_TOTAL.fullmatch(path):
            sets.setdefault((match[1], match[3]), {})[int(match[2])] = match
        elif match := _NUMBERED.fullmatch(path):
            name = name_of(match[1]) + match[2]
            if is_shard(name) or not match[1][-1:].isalpha():
                sets.setdefault((match[1], ""), {})[int(match[2])] = match
    for (prefix, of_total), parts in sets.items():
        first = parts[min(parts)]
        if of_total:
            total = int(first[4])
            start = int(total in parts and 0 not in parts)
            numbers = range(start, start + total) if total <= _MAX_PARTS else range(0)
        else:
            # Dates and ids have gaps too, but have no padding or are mostly gaps.
            numbers = range(min(parts), max(parts))
            if not re.fullmatch(r"0\d\d+", first[2]) or max(parts) - min(parts) >= 2 * len(parts):
                continue
        suffix, width = first.groups()[-1], len(first[2])
        yield from (f"{prefix}{n:0{width}}{of_total}{suffix}" for n in numbers if n not in parts)
