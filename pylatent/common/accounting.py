"""Counts and examples of what a source holds besides its rows, by the reason for each."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict

METADATA = "used as metadata"  # the one reason in a tally for which a file is read
LINKED = "named by a table"  # such a file is in the rows, so no tally has it

ANOTHER_FORMAT = "in another format"
BROKEN_LINK = "broken link"
COPY = "copy of another file"
EXCLUDED = "excluded"
FAILED_DOWNLOAD = "row that img2dataset failed to download or resize"
HIDDEN = "hidden or system file"
LINKED_TWICE = "link to a folder that is already read"
MORE_FRAMES = "frames or pages after the first"
NO_IMAGES = "archive without images"
NOT_IMAGE = "not an image"
OTHER_ARRAY = "array beside the images"
OTHER_BYTES = "column of bytes"
OTHER_IMAGE = "image not named by the key"
OTHER_SPLIT = "outside the chosen split"
OTHER_STREAM = "another video stream"
PICKLED = "pickled array"
UNLISTED = "not listed in the metadata"
UNPACKED = "archive that is already unpacked"
# These surprise nobody, so only summaries give them, and no warning.
EXPECTED = (EXCLUDED, HIDDEN, NOT_IMAGE, OTHER_SPLIT)

_EXAMPLES = 5


class Count(TypedDict):
    """How many files, members or arrays share a reason, and the first few of them."""

    count: int
    examples: list[str]


Tally = dict[str, Count]


def add(tally: Tally, reason: str, path: str) -> None:
    """Count `path` under `reason`."""
    entry = tally.get(reason) or tally.setdefault(reason, Count(count=0, examples=[]))
    entry["count"] += 1
    if len(entry["examples"]) < _EXAMPLES:
        entry["examples"].append(path)


def add_all(tally: Tally, reason: str, folder: str, paths: Sequence[str]) -> None:
    """Count many paths in one folder under `reason`."""
    for path in paths[:_EXAMPLES]:
        add(tally, reason, f"{folder}/{path}")
    if len(paths) > _EXAMPLES:
        tally[reason]["count"] += len(paths) - _EXAMPLES


def tally_of(reason: str, paths: Iterable[str]) -> Tally:
    """Return a tally of `paths`, all under one reason."""
    tally: Tally = {}
    for path in paths:
        add(tally, reason, path)
    return tally


def merged(tallies: Iterable[Tally]) -> Tally:
    """Return the sum of the tallies, sorted by reason."""
    total: Tally = {}
    for tally in tallies:
        for reason, more in tally.items():
            entry = total.setdefault(reason, Count(count=0, examples=[]))
            entry["count"] += more["count"]
            entry["examples"] = (entry["examples"] + more["examples"])[:_EXAMPLES]
    return dict(sorted(total.items()))


def ignored_in(tally: Tally) -> Tally:
    """Return the tally without the files that were read as metadata."""
    return {reason: entry for reason, entry in tally.items() if reason != METADATA}


def with_examples(entry: Count) -> str:
    """Return the first examples and how many more there are."""
    shown = entry["examples"][:3]
    rest = entry["count"] - len(shown)
    return ", ".join(shown) + (f" and {rest:,} more" if rest else "")


def some_of(names: list[str]) -> str:
    """Return the first names and how many more there are."""
    return with_examples(Count(count=len(names), examples=names))


def describe(ignored: Mapping[str, Count], metadata: Count | None) -> list[str]:
    """Return a line for the metadata and for each reason to ignore."""
    lines = [f"Metadata: {with_examples(metadata)}"] if metadata else []
    return lines + [
        f"Ignored: {entry['count']:,} ({reason}): {with_examples(entry)}"
        for reason, entry in ignored.items()
    ]
