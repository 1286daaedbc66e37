"""Listing a source's files."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from ..errors import PylatentError, cause

# Besides hidden names, which cover macOS's ._* companions and .ipynb_checkpoints.
_LITTER = frozenset(
    {"__MACOSX", "lost+found", "$RECYCLE.BIN", "System Volume Information", "@eaDir"}
)
_DIGITS = re.compile(r"([0-9]+)")


class Listing(NamedTuple):
    source: Path
    root: Path  # the source, or the folder of a source that is one file
    paths: list[str]  # relative to the root, in source order
    # A broken link may stand for a whole folder of inputs, so it fails by name.
    broken_links: frozenset[str]

    def ending_in(self, *suffixes: str) -> list[str]:
        return [path for path in self.paths if path.lower().endswith(suffixes)]

    def and_broken_links(self, paths: list[str]) -> list[str]:
        wanted = self.broken_links and self.broken_links.union(paths)
        return [path for path in self.paths if path in wanted] if wanted else paths


def is_litter(name: str) -> bool:
    return name.startswith(".") or name in _LITTER


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def list_files(source: Path) -> Listing:
    """A single file goes by its name."""
    if not source.is_dir():
        return Listing(source, source.parent, [source.name], frozenset())
    try:
        names, broken_links = _scan(source)
    except OSError as error:
        raise PylatentError(
            f"{error.filename}: cannot be listed ({cause(error)}). "
            "Mend that, or move it out of the source."
        ) from error
    paths, pending = [], [""]
    while pending:
        path = pending.pop()
        if path in names:
            pending += (path + name for name in reversed(names[path]))
        elif not path.endswith("/"):
            paths.append(path)
    return Listing(source, source, paths, frozenset(broken_links))


def _scan(root: Path) -> tuple[dict[str, list[str]], list[str]]:
    """Each folder's names, in order, and the broken links. A folder's name ends in a slash.

    A folder comes once, however many links lead to it, and under its real name if it has one.
    """
    names: dict[str, list[str]] = {}
    folders, links, broken_links = [""], list[str](), []
    seen = set[Path]()
    while folders or links:
        folder = folders.pop() if folders else links.pop(0)
        if (real := (root / folder).resolve()) in seen:
            continue
        seen.add(real)
        names[folder] = found = []
        with os.scandir(root / folder) as entries:
            for entry in sorted(entries, key=_natural_order):
                name, is_link = entry.name, entry.is_symlink()
                if is_litter(name):
                    continue
                if is_link and not os.path.exists(entry):  # noqa: PTH110
                    broken_links.append(folder + name)
                elif entry.is_dir():
                    name += "/"
                    (links if is_link else folders).append(folder + name)
                found.append(name)
    return names, broken_links


def _natural_order(entry: os.DirEntry[str]) -> str:
    """`rows.natural_order` for one name, as a string, which sorts several times faster."""
    runs = _DIGITS.split(entry.name)
    for place in range(1, len(runs), 2):
        digits = runs[place].lstrip("0")
        runs[place] = f"\1{chr(len(digits))}{digits}"
    return f"{''.join(runs)}\0{entry.name}"
