"""Sources that are named by a pattern, such as `shard-{000..099}.tar` or `*/*.jpg`."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import accumulate, islice

from ...errors import PylatentError
from ...io.locations import locate
from ...io.remote import AnyPath, find_path
from ...io.urls import Url

_GLOB = re.compile(r"[*?]|\[.+]")
_MAX_MEMBERS = 1_000_000


def split_pattern(name: str | os.PathLike[str] | Url) -> tuple[AnyPath, str | None] | None:
    """Return the file or folder that a name stands for and the pattern in it, or None if absent.

    A part that exists under its literal name is no pattern.
    """
    location, parts = locate(name), list[str]()
    while (found := find_path(location)) is None:
        # A bucket cannot be a pattern.
        is_top = isinstance(location, Url) and location.text.count("/") <= 2
        if is_top or not _has_pattern(str(location)):
            return None
        parts.insert(0, location.name)
        location = location.parent
    if parts and not (_has_pattern(parts[0]) and found.is_dir()):
        return None
    return found, "/".join(parts) or None


def _has_pattern(name: str) -> bool:
    return "{" in name or _GLOB.search(name) is not None


class Pattern:
    """Braces and globs on relative paths. One that matches a folder takes all that is in it."""

    def __init__(self, text: str) -> None:
        self.text = text
        members = _expand(text)
        self.names = dict.fromkeys(name for name in members if not _GLOB.search(name))
        self._globs = [glob for glob in members if glob not in self.names]
        self._glob = _any_of(self._globs)
        self._above_names = {folder for name in self.names for folder in _lineage(name)[:-1]}
        self._above_globs = _any_of({x for glob in self._globs for x in _lineage(glob)[:-1]})

    def matches(self, path: str) -> bool:
        """Return whether it takes this path, or a folder that the path is in."""
        return any(x in self.names or self._glob.match(x) for x in _lineage(path))

    def may_match_in(self, folder: str) -> bool:
        """Return whether it may take something in a folder that it does not take whole."""
        return folder in self._above_names or self._above_globs.match(folder) is not None

    def unmatched(self, paths: Iterable[str]) -> tuple[list[str], list[str]]:
        """Return its names, and then its globs, that take none of `paths`."""
        present = sorted({x for path in paths for x in _lineage(path)})
        globs = [glob for glob in self._globs if not any(map(_any_of([glob]).match, present))]
        return sorted(self.names.keys() - present), globs


def _expand(text: str) -> list[str]:
    from braceexpand import braceexpand

    try:
        members: Iterator[str] = braceexpand(text, escape=False)
        found = [name.rstrip("/") for name in islice(members, _MAX_MEMBERS + 1)]
    except ValueError:  # the braces are not balanced
        return [text]
    if len(found) > _MAX_MEMBERS:
        raise PylatentError(f"{text}: stands for over {_MAX_MEMBERS:,} names. Use a glob.")
    return list(dict.fromkeys(found))


def _lineage(path: str) -> list[str]:
    """Return the folders that a path is in, outermost first, and then the path."""
    return list(accumulate(path.split("/"), "{}/{}".format))


def _any_of(globs: Iterable[str]) -> re.Pattern[str]:
    from fsspec.utils import glob_translate

    # As in a shell, `**` within a name is `*`.
    plain = (re.sub(r"(?<=[^/])\*\*+|\*\*+(?=[^/])", "*", glob) for glob in globs)
    return re.compile("|".join(["(?!)", *map(glob_translate, plain)]))
