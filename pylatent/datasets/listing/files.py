"""Listing a source's files."""

import os
import re
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import filterfalse, groupby, islice, repeat
from operator import countOf, itemgetter
from pathlib import Path
from typing import NamedTuple, TypeVar

from ...common import accounting
from ...common.accounting import Tally
from ...common.rows import natural_order
from ...errors import PylatentError, cause
from ...io.folders import list_folder, naturally_sorted
from ...io.remote import AnyPath, RemotePath
from .exclusion import Exclusion
from .patterns import Pattern
from .stores import are_a_stores

# Besides names with a leading dot, which cover macOS's ._* companions and .ipynb_checkpoints.
_SYSTEM_NAMES = frozenset(
    {"__MACOSX", "lost+found", "$RECYCLE.BIN", "System Volume Information", "@eaDir"}
    | {"Thumbs.db", "desktop.ini"}
)
_HIDDEN_PART = re.compile(rf"/(\.(?!\.?/)|({'|'.join(map(re.escape, _SYSTEM_NAMES))})/)")
# An ignored folder with more files counts as one, since .snapshot may hold copies of a whole disk.
_MAX_COUNTED = 10_000
_FOLDER, _FOLDER_LINK, _BROKEN_LINK = "folder", "link to a folder", "broken link"

K = TypeVar("K")
# What each folder holds, in order: runs of files' paths, and folders' paths, which end in a slash.
_Tree = dict[str, list[list[str] | str]]


class Listing(NamedTuple):
    """A source's files, and what the formats find out about those that they do not read."""

    source: AnyPath  # for a pattern, the folder before it
    root: AnyPath  # the source, or the folder of a source that is one file
    paths: list[str]  # relative to the root, in source order
    endings: frozenset[str]  # their last three characters, in lower case
    # A broken link may stand for a whole folder of inputs, so it fails by name.
    broken_links: frozenset[str]
    empty_folders: list[str]
    excludes: Exclusion
    pattern: Pattern | None
    # The files that the pattern passes over in the folders that it looks in, which may be metadata.
    unmatched: list[str]
    unlisted: Tally  # what is hidden or excluded, and so not among `paths`
    reasons: dict[str, str]  # by path: why it is not an input
    notes: list[str]  # for the summary
    unpacked_members: dict[str, frozenset[str]]  # by partly unpacked archive
    packed_data: dict[str, list[str]]  # by kind: the members of archives that no format reads

    def with_suffix(self, *suffixes: str) -> list[str]:
        """Return the paths with one of these lower-case suffixes, in any case."""
        if all(len(suffix) > 2 and suffix[-3:] not in self.endings for suffix in suffixes):
            return []
        return [path for path in self.paths if path.lower().endswith(suffixes)]

    def metadata_files(self, *suffixes: str) -> list[str]:
        """Do as `with_suffix` does, but look beside a pattern's files too."""
        beside = [path for path in self.unmatched if path.lower().endswith(suffixes)]
        return self.with_suffix(*suffixes) + beside

    def would_hold(self, path: str) -> bool:
        """Return whether a file at this path would be in the source, so that it may be missed."""
        is_named = self.pattern.matches(path) if self.pattern else self.source is self.root
        return is_named and not self.excludes(path)

    def with_broken_links(self, paths: list[str]) -> list[str]:
        """Return `paths` with the broken links merged in."""
        return merge_sorted(paths, self.broken_links)

    def mark_ignored(self, reason: str, paths: Iterable[str]) -> None:
        """Record why these files are not inputs."""
        self.reasons.update(dict.fromkeys(paths, reason))


def is_hidden(name: str) -> bool:
    """Return whether a name is that of a hidden or system file."""
    return name.startswith(".") or name in _SYSTEM_NAMES


def is_hidden_member(member: str) -> bool:
    """Return whether a member is hidden, or in a hidden folder. It may start with `../`."""
    return _HIDDEN_PART.search(f"/{member}/") is not None


def name_of(path: str) -> str:
    """Return the last part of a relative path."""
    return path.rpartition("/")[2]


def folder_of(path: str) -> str:
    """Return the folder of a relative path: "" at the top."""
    return path.rpartition("/")[0]


def join_path(*parts: str) -> str:
    """Join the non-empty parts into a relative path."""
    return "/".join(filter(None, parts))


def group_paths(paths: Iterable[str], key: Callable[[str], K | None]) -> dict[K, list[str]]:
    """Group paths by `key`, in order. Those whose key is None are dropped."""
    groups: dict[K, list[str]] = {}
    for path in paths:
        if (value := key(path)) is not None:
            groups.setdefault(value, []).append(path)
    return groups


def folder_runs(paths: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each run of neighbouring paths that are in one folder, after that folder."""
    start = 0
    for folder, run in groupby(map(itemgetter(0), map(str.rpartition, paths, repeat("/")))):
        yield folder, paths[start : (start := start + countOf(run, folder))]


def without(paths: list[str], others: list[str]) -> list[str]:
    """Return the paths that are not among `others`."""
    if not others or others == paths:
        return [] if others else paths
    return list(filterfalse(set(others).__contains__, paths))


def find_empty_folders(folders: Iterable[str], files: Iterable[str]) -> list[str]:
    """Return the folders that have none of `files` in or below them, READMEs aside."""
    used = {""}
    for folder in set(map(folder_of, filterfalse(_is_readme, files))):
        while folder not in used:
            used.add(folder)
            folder = folder_of(folder)
    return [folder for folder in folders if folder not in used]


def _is_readme(path: str) -> bool:
    return name_of(path).lower().startswith("readme")


def merge_sorted(paths: list[str], more: Iterable[str]) -> list[str]:
    """Merge `more` into `paths`, which are in source order already."""
    more = set(more)
    more.difference_update(paths if more else ())
    merged, start = [], 0
    for path in sorted(more, key=natural_order):
        stop = bisect(paths, natural_order(path), start, key=natural_order)
        merged += [*paths[start:stop], path]
        start = stop
    return merged + paths[start:] if more else paths


def list_files(
    source: AnyPath, excludes: Exclusion | None = None, pattern: Pattern | None = None
) -> Listing:
    """List a folder recursively, in natural order. A single file is listed by its name.

    What a `pattern` does not match is no part of the source.
    """
    excludes, unlisted, unmatched = excludes or Exclusion(), Tally(), list[str]()
    is_folder = source.is_dir()
    try:
        tree, broken, matched, stores = (
            _scan(source, excludes, pattern, unlisted, unmatched)
            if is_folder
            else ({"": [[source.name]]}, [], [], [])
        )
    except OSError as error:
        raise PylatentError(
            f"{error.filename}: cannot be listed ({cause(error)}). "
            "Fix that, or leave it out with `exclude`."
        ) from error
    paths, examples = list[str](), stores  # an example shows that its folder is not empty
    pending: list[list[str] | str] = [""]
    while pending:
        if isinstance(item := pending.pop(), list):
            paths += item
            examples += islice(filterfalse(_is_readme, item), 1)
        elif item in tree:
            pending += reversed(tree[item])
        else:
            accounting.add(unlisted, accounting.LINKED_TWICE, item)
    folders = [folder[:-1] for folder in tree]
    if pattern:
        folders = list(filter(pattern.matches, folders))
        # Like a broken link, an absent member of a brace may be a file or a folder.
        absent = list(filterfalse(excludes, _absent_members(source, pattern, matched)))
        paths, broken = merge_sorted(paths, absent), broken + absent
    return Listing(
        source=source,
        root=source if is_folder else source.parent,
        paths=paths,
        endings=frozenset(map(str.lower, {path[-3:] for path in paths})),
        broken_links=frozenset(broken),
        empty_folders=find_empty_folders(folders, examples),
        excludes=excludes,
        pattern=pattern,
        unmatched=unmatched,
        unlisted=unlisted,
        reasons={},
        notes=[],
        unpacked_members={},
        packed_data={},
    )


def _absent_members(root: AnyPath, pattern: Pattern, matched: list[str]) -> list[str]:
    """Return the names that a pattern spells out and the folder lacks. A glob must match."""
    names, globs = pattern.unmatched(matched)
    if globs or not matched:
        idle = globs[0] if globs else pattern.text
        raise PylatentError(f"{root}/{idle}: matches no file or folder. Check the source's path.")
    return names


def _scan(
    root: AnyPath,
    excludes: Exclusion,
    pattern: Pattern | None,
    unlisted: Tally,
    unmatched: list[str],
) -> tuple[_Tree, list[str], list[str], list[str]]:
    """Return the tree, broken links, what matches, and stores. Fill the last two arguments.

    A folder is listed once, however many links lead to it, and under its real name if it has one.
    """
    tree: _Tree = {}
    matched, stores = list[str](), list[str]()
    folders, links, broken_links, seen = [""], list[str](), list[str](), set[AnyPath]()
    found = {_FOLDER: folders, _FOLDER_LINK: links, _BROKEN_LINK: broken_links}
    while folders or links:
        folder = folders.pop() if folders else links.pop(0)
        if (real := (root / folder).resolve()) in seen:
            continue
        seen.add(real)
        # A pattern for the top level alone may be there to pass over a huge folder.
        is_shallow = bool(pattern and not folder and not re.search(r"/|\*\*", pattern.text))
        names, kinds = _read_folder(root / folder, is_shallow)
        if pattern:
            taken = {name for name in names if pattern.matches(folder + name)}
            matched += (folder + name for name in taken)
            taken.update(
                name
                for name, kind in kinds.items()
                if kind != _BROKEN_LINK and pattern.may_match_in(folder + name)
            )
            files = (x for x in names if x not in taken and kinds.get(x) in (None, _BROKEN_LINK))
            unmatched += filterfalse(excludes, (folder + x for x in files if not is_hidden(x)))
            names = list(filter(taken.__contains__, names))
        items = tree[folder] = []
        # Most names are of plain files, which need no step of their own.
        unusual = {*kinds, *_SYSTEM_NAMES, *[name for name in names if name[0] == "."]}
        if excludes.globs:
            unusual.update(name for name in names if excludes(folder + name))
        for is_unusual, run in groupby(names, unusual.__contains__):
            if not is_unusual:
                items.append([folder + name for name in run])
                continue
            for name in run:
                kind = kinds.get(name)
                path = folder + name + "/" * (kind in (_FOLDER, _FOLDER_LINK))
                if path.endswith("/") and _is_store(root, path):
                    stores.append(path)
                elif is_hidden(name):
                    _count(unlisted, accounting.HIDDEN, root, path)
                elif excludes(path):
                    _count(unlisted, accounting.EXCLUDED, root, path)
                else:
                    items.append([path] if kind == _BROKEN_LINK else path)
                    found[kinds[name]].append(path)
    return tree, broken_links, matched, stores


def _is_store(root: AnyPath, folder: str) -> bool:
    if isinstance(root, RemotePath):
        (root / folder).names(below=True)  # the one listing that is needed anyway
    with suppress(OSError):
        if (root / folder / "manifest.json").is_file():
            paths = (path.removeprefix(folder) for path in _files_under(root, folder))
            return are_a_stores(filterfalse(is_hidden_member, paths))
    return False


def _read_folder(folder: AnyPath, is_shallow: bool) -> tuple[list[str], dict[str, str]]:
    """Return a folder's names in order, and the kind of each that is a folder or a broken link."""
    if isinstance(folder, RemotePath):
        found = folder.names(below=not is_shallow)
        return naturally_sorted(list(found)), {name: _FOLDER for name in found if found[name]}
    names, unusual = list_folder(folder)
    kinds = {}
    try:
        for name in unusual:
            if (path := folder / name).is_symlink() and not os.path.exists(path):  # noqa: PTH110
                kinds[name] = _BROKEN_LINK
            elif path.is_dir():
                kinds[name] = _FOLDER_LINK if path.is_symlink() else _FOLDER
    except PermissionError as error:  # the folder may be read, but not entered
        error.filename = str(folder)
        raise
    return names, kinds


def _count(tally: Tally, reason: str, root: AnyPath, path: str) -> None:
    """Count an ignored file, or the files of an ignored folder."""
    is_folder = path.endswith("/")
    files = list(islice(_files_under(root, path), _MAX_COUNTED + 1)) if is_folder else [path]
    for file in files if len(files) <= _MAX_COUNTED else [path]:
        accounting.add(tally, reason, file)


def _files_under(root: AnyPath, folder: str) -> Iterator[str]:
    if isinstance(root, RemotePath):
        found = (root / folder).names(below=True)
        for is_folder, name in sorted((is_folder, name) for name, is_folder in found.items()):
            yield from _files_under(root, f"{folder}{name}/") if is_folder else [folder + name]
        return
    for parent, folders, files in os.walk(root / folder):
        folders.sort()
        inner = Path(parent).relative_to(root).as_posix()
        yield from (f"{inner}/{name}" for name in sorted(files))
