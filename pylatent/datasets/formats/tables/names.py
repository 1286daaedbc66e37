"""What file names say about tables, as Hugging Face's `datasets` and img2dataset choose them."""

import json
import re
from pathlib import PurePosixPath

from ....common.accounting import METADATA
from ....io import archives
from ....io.files import File
from ...listing.files import Listing, folder_of, group_paths, join_path, name_of, without
from ...listing.kinds import is_metadata_table
from ...listing.numbered import has_shard_name
from ...listing.splits import FOLDER_SPLITS, split_in_name

PARQUET_SUFFIXES, ARROW_SUFFIXES = (".parquet",), (".arrow", ".feather")

_SAVED, _SAVED_SPLITS, _INFO = "state.json", "dataset_dict.json", "dataset_info.json"
_LEFT_OVER = "table that is no part of its dataset"
_SHARD = re.compile(r"(\w+(?:\.\w+)*)-\d+-of-\d+[-.].*")
_CACHED = re.compile(r".+?-(\w+(?:\.\w+)*?)(-\d+-of-\d+)?\.arrow")


def is_parquet(path: str) -> bool:
    """Return whether a table is Parquet, rather than Arrow."""
    return path.lower().endswith(PARQUET_SUFFIXES)


def without_notes(listing: Listing, tables: list[str]) -> list[str]:
    """Return the tables that may hold images, rather than notes about other files."""
    if not tables or listing.source is not listing.root:
        return tables
    # img2dataset writes a table of captions and addresses for each shard or numbered folder.
    shards = set(map(archives.without_suffix, listing.paths))
    shards |= {folder for folder in map(folder_of, listing.paths) if name_of(folder).isdigit()}
    shards |= {path.rpartition(".")[0] for path in listing.with_suffix(".tfrecord")}
    return [x for x in tables if x.rpartition(".")[0] not in shards and not is_metadata_table(x)]


def left_over(listing: Listing, tables: list[str]) -> dict[str, str]:
    """Return the Arrow files that `datasets` would not load, and its own notes, with the reason.

    `map` and `shuffle` leave their results beside a dataset, and saving again leaves old shards.
    """
    notes = group_paths(listing.with_suffix(_SAVED, _SAVED_SPLITS, _INFO), folder_of)
    reasons = {}
    for folder, own in group_paths(tables, folder_of).items():
        names, spare = set(map(name_of, notes.get(folder, ()))), []
        if {_SAVED, _INFO} <= names:
            with (file := File(listing.root / join_path(folder, _SAVED))).wrap_errors():
                saved = json.loads(file.path.read_bytes())["_data_files"]
                wanted = [join_path(folder, entry["filename"]) for entry in saved]
            spare = without(own, wanted) if set(own).intersection(wanted) else []
            reasons[join_path(folder, _SAVED)] = METADATA
        elif _INFO in names:
            spare = [path for path in own if re.match(r"cache-[0-9a-f]{16}", name_of(path))]
        reasons |= dict.fromkeys(spare, _LEFT_OVER)
    return reasons


def tables_by_split(listing: Listing, tables: list[str]) -> dict[str, list[str]]:
    """Group tables by their split, which may have any name. Those of no split are dropped."""
    notes = set(listing.with_suffix(_SAVED, _SAVED_SPLITS, _INFO))

    def split_of(path: str) -> str | None:
        folder, name, shard = folder_of(path), name_of(path), _SHARD.fullmatch(name_of(path))
        if folder and join_path(folder_of(folder), _SAVED_SPLITS) in notes:
            return name_of(folder)
        is_cache = join_path(folder, _INFO) in notes and join_path(folder, _SAVED) not in notes
        if is_cache and (cached := _CACHED.fullmatch(name)):
            return cached[1]
        prefix = shard[1] if shard and not has_shard_name(f"{shard[1]}0") else None
        if prefix and (name_of(folder) or listing.root.name) == "data":
            return prefix
        words = [*PurePosixPath(folder).parts, name.partition(".")[0]]
        named = (word for word in reversed(words) if word.lower() in FOLDER_SPLITS)
        return split_in_name(path) or next(named, prefix)

    def standard(path: str) -> str | None:
        return (split := split_of(path)) and FOLDER_SPLITS.get(split.lower(), split.lower())

    return group_paths(tables, standard)
