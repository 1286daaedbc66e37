"""Listing a source's files."""

import os
import re
from bisect import bisect
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ...common import accounting
from ...common.accounting import Tally
from ...common.rows import natural_order
from ...errors import PylatentError, cause
from .exclusion import Exclusion

# Besides hidden names, which cover macOS's ._* companions and .ipynb_checkpoints.
_LITTER = frozenset(
    {"__MACOSX", "lost+found", "$RECYCLE.BIN", "System Volume Information", "@eaDir"}
    | {"Thumbs.db", "desktop.ini"}
)
# An ignored folder with more files counts as one, since .snapshot may hold copies of a whole disk.
_MOST_COUNTED = 10_000
_DIGITS = re.compile(r"([0-9]+)")


class Listing(NamedTuple):
    source: Path
    root: Path  # the source, or the folder of a source that is one file
    paths: list[str]  # relative to the root, in source order
    # A broken link may stand for a whole folder of inputs, so it fails by name.
    broken_links: frozenset[str]
    empty_folders: list[str]  # as `without_data` finds them
    excludes: Exclusion
    unlisted: Tally  # what is hidden or excluded, and so not among `paths`
    reasons: dict[str, str]  # why some of `paths` are no inputs, as the formats find out
    notes: list[str]  # for a summary, likewise
    unpacked_members: dict[str, frozenset[str]]  # of each archive that is unpacked in part
    packed_data: dict[str, list[str]]  # by kind: the members of archives that no format reads

    def ending_in(self, *suffixes: str) -> list[str]:
        return [path for path in self.paths if path.lower().endswith(suffixes)]

    def and_broken_links(self, paths: list[str]) -> list[str]:
        return in_source_order(paths, self.broken_links)

    def explain(self, reason: str, paths: Iterable[str]) -> None:
        """Say why these files are no inputs."""
        self.reasons.update(dict.fromkeys(paths, reason))


def is_litter(name: str) -> bool:
    return name.startswith(".") or name in _LITTER


def is_in_litter(member: str) -> bool:
    """Tell whether an archive's member is litter. Its path may start with `../`."""
    return any(is_litter(part) for part in member.split("/") if part not in (".", ".."))


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def joined(*parts: str) -> str:
    return "/".join(filter(None, parts))


def without_data(folders: Iterable[str], files: Iterable[str]) -> list[str]:
    """Return the folders that have none of `files` in or below them, but for a README."""
    used = {""}
    for folder in {folder_of(p) for p in files if not name_of(p).lower().startswith("readme")}:
        while folder not in used:
            used.add(folder)
            folder = folder_of(folder)
    return [folder for folder in folders if folder not in used]


def in_source_order(paths: list[str], more: Iterable[str]) -> list[str]:
    """Merge `more` into `paths`, which are in source order already."""
    more = set(more)
    more.difference_update(paths if more else ())
    merged, start = [], 0
    for path in sorted(more, key=natural_order):
        stop = bisect(paths, natural_order(path), start, key=natural_order)
        merged += [*paths[start:stop], path]
        start = stop
    return merged + paths[start:] if more else paths


def list_files(source: Path, excludes: Exclusion | None = None) -> Listing:
    """List a folder with its subfolders. A single file goes by its name."""
    listing = Listing(
        source=source,
        root=source,
        paths=[],
        broken_links=frozenset(),
        empty_folders=[],
        excludes=excludes or Exclusion(),
        unlisted={},
        reasons={},
        notes=[],
        unpacked_members={},
        packed_data={},
    )
    if not source.is_dir():
        return listing._replace(root=source.parent, paths=[source.name])
    try:
        names, broken_links = _scan(listing)
    except OSError as error:
        raise PylatentError(
            f"{error.filename}: cannot be listed ({cause(error)}). "
            "Fix that, or leave it out with `exclude`."
        ) from error
    pending = [""]
    while pending:
        path = pending.pop()
        if path in names:
            pending += (path + name for name in reversed(names[path]))
        elif path.endswith("/"):
            accounting.add(listing.unlisted, accounting.LINKED_TWICE, path)
        else:
            listing.paths.append(path)
    listing.empty_folders.extend(without_data((name[:-1] for name in names), listing.paths))
    return listing._replace(broken_links=frozenset(broken_links))


def _scan(listing: Listing) -> tuple[dict[str, list[str]], list[str]]:
    """Return each folder's names, in order, and the broken links. A folder's name ends in a slash.

    A folder comes once, however many links lead to it, and under its real name if it has one.
    """
    root, excludes = listing.root, listing.excludes
    names: dict[str, list[str]] = {}
    folders, links, broken_links = [""], list[str](), []
    seen = set[Path]()
    while folders or links:
        folder = folders.pop() if folders else links.pop(0)
        if (real := (root / folder).resolve()) in seen:
            continue
        seen.add(real)
        names[folder] = []
        with os.scandir(root / folder) as entries:
            for entry in sorted(entries, key=_natural_order):
                is_link = entry.is_symlink()
                is_broken = is_link and not os.path.exists(entry)  # noqa: PTH110
                name = f"{entry.name}/" if not is_broken and entry.is_dir() else entry.name
                if is_litter(entry.name):
                    _leave_out(listing, accounting.HIDDEN, folder + name)
                    continue
                if excludes(folder + name):
                    _leave_out(listing, accounting.EXCLUDED, folder + name)
                    continue
                if is_broken:
                    broken_links.append(folder + name)
                elif name.endswith("/"):
                    (links if is_link else folders).append(folder + name)
                names[folder].append(name)
    return names, broken_links


def _leave_out(listing: Listing, reason: str, path: str) -> None:
    files = [path]
    if path.endswith("/"):
        files = list(islice(_files_under(listing.root, path), _MOST_COUNTED + 1))
    for file in files if len(files) <= _MOST_COUNTED else [path]:
        accounting.add(listing.unlisted, reason, file)


def _files_under(root: Path, folder: str) -> Iterator[str]:
    for home, folders, files in os.walk(root / folder):
        folders.sort()
        inner = Path(home).relative_to(root).as_posix()
        yield from (f"{inner}/{name}" for name in sorted(files))


def _natural_order(entry: os.DirEntry[str]) -> str:
    """`rows.natural_order` for one name, as a string, which sorts several times faster."""
    runs = _DIGITS.split(entry.name)
    for place in range(1, len(runs), 2):
        digits = runs[place].lstrip("0")
        runs[place] = f"\1{chr(len(digits))}{digits}"
    return f"{''.join(runs)}\0{entry.name}"
