"""Finding the missing files of a numbered set of shards."""

import re
from collections.abc import Iterable

from ...io import archives
from .files import name_of
from .splits import SPLIT_NAMES

# Older releases of Hugging Face's `datasets` put a hash after the total.
_OF_TOTAL = re.compile(r"(.*[-_.])(\d+)([-_]of[-_](\d+))(?:-[0-9a-f]{16})?((?:\.[^/]*)?)")
_NUMBERED = re.compile(r"(.*?)(\d+)([^\d/]*\.[^/]*)")
_SHARD_WORDS = "|".join(["shard", "part", "chunk", "batch", "data", "images?", *SPLIT_NAMES])
_SHARD = re.compile(
    rf"((.*[-_.])?({_SHARD_WORDS})[-_.]?)?\d+|.*[-_.](\d{{4,}}(_[a-z]+)?|\d+[-_]of[-_]\d+)", re.I
)
_MAX_PARTS = 1_000_000
# With more archives than this, all are treated as shards, whatever their names.
_MOST_NAMED = 16
# Numbers spread more thinly than this are dates or ids, not a count.
_MAX_SPREAD = 10


def has_shard_name(path: str) -> bool:
    """Return whether an archive's name only numbers it, as `shard-07.tar`, and names no class."""
    return _SHARD.fullmatch(archives.without_suffix(name_of(path))) is not None


def is_shard(path: str, archives: int) -> bool:
    """Return whether one of that many archives need not be read when its source is opened."""
    return archives > _MOST_NAMED or has_shard_name(path)


def find_gaps(paths: Iterable[str]) -> tuple[list[str], list[str]]:
    """Return the missing and the possibly missing paths of sets named `-3-of-8` or `-003`."""
    sets: dict[tuple[str, str], dict[int, re.Match[str]]] = {}
    for path in paths:
        if match := _OF_TOTAL.fullmatch(path):
            sets.setdefault((match[1], match[3]), {})[int(match[2])] = match
        elif _is_part(path) and (match := _NUMBERED.fullmatch(path)):
            sets.setdefault((match[1], ""), {})[int(match[2])] = match
    missing, doubtful = list[str](), list[str]()
    for (prefix, of_total), parts in sets.items():
        first, is_sure = parts[min(parts)], True
        if of_total:
            total = int(first[4])
            start = int(total in parts and 0 not in parts)
            numbers = range(start, start + total if total <= _MAX_PARTS else 0)
        elif re.fullmatch(r"0\d+", first[2]) and max(parts) - min(parts) < _MAX_SPREAD * len(parts):
            numbers = range(min(parts), max(parts))
            name = prefix + first[2] + first[3].partition(".")[0]
            is_sure = has_shard_name(name) or bool(re.search(r"[-_.]\d{3}$", name))
        else:
            continue
        suffix, width = of_total + first.groups()[-1], len(first[2])
        names = [f"{prefix}{n:0{width}}{suffix}" for n in numbers if n not in parts]
        (missing if is_sure else doubtful).extend(names)
        if not of_total and is_sure and min(parts) > 1:
            doubtful.append(f"{prefix}{min(parts) - 1:0{width}}{suffix}")
    return missing, doubtful


def _is_part(path: str) -> bool:
    """Return whether a gap matters. People delete numbered images and episodes on purpose."""
    name = name_of(path).lower()
    is_table = ".tfrec" in name or name.endswith((".parquet", ".arrow"))
    return archives.is_archive(name) or is_table or name.startswith(("shard", "part"))
