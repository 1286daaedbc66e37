"""A store's versions. Each is one file, which is never changed: an index with its manifest.

The top of the folder has copies of the newest one's two parts, as format version 1 had them.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..common.rows import Arrays
from ..errors import PylatentError
from ..io.concurrency import side_by_side
from ..io.locations import Location, file_entry, list_files, wrap_outages
from ..io.urls import Entry
from .files import (
    INDEX,
    LOCK,
    MANIFEST,
    PENDING,
    VERSIONS,
    checksum,
    checksum_of,
    damaged,
    list_shards,
)
from .index import Index
from .manifest import Manifest, NewerFormat, is_intact, parse_manifest, read_manifest, same_store
from .tensors import serialize

MANIFEST_ARRAY = "manifest"
_VERSION_FILE = re.compile(rf"([0-9]{{8,}})/{re.escape(INDEX)}")


class Version(NamedTuple):
    """What readers see of a store between two commits."""

    manifest: Manifest
    index: Index  # type: ignore[assignment]  # a tuple has a method of that name

    @property
    def number(self) -> int:
        """Commits count from 1. A store of format version 1 is at 0."""
        return self.manifest.get("version", 0)

    @property
    def is_copy(self) -> bool:
        """Whether it was read from the top of the folder, since there is no version's file."""
        return MANIFEST_ARRAY not in self.index.names()

    def arrays(self) -> Arrays:
        """Return the index without the manifest."""
        return {name: self.index[name] for name in self.index.names() if name != MANIFEST_ARRAY}

    def check(self, folder: Location) -> None:
        """Raise unless its manifest and its index pass their checksums."""
        if not is_intact(self.manifest):
            file = folder / MANIFEST if self.is_copy else self.index.file
            raise damaged(file, "it fails its checksum")
        found = checksum(self.index.file) if self.is_copy else checksum_of(IndexCopy(self))
        if found != self.manifest["index_checksum"]:
            raise damaged(self.index.file, "it fails its checksum")


@dataclass
class IndexCopy:
    """The parts of a version's index as a file of its own, with one at a time in memory."""

    version: Version

    def __iter__(self) -> Iterator[bytes | memoryview]:
        for part in serialize(self.version.arrays()):
            yield part
            self.version.index.release_pages()


def version_file(folder: Location, number: int) -> Location:
    """Return the location of a version."""
    return folder / VERSIONS / f"{number:08d}" / INDEX


def version_arrays(index: Arrays, manifest: bytes) -> Arrays:
    """Return the contents of a version's file."""
    return index | {MANIFEST_ARRAY: np.frombuffer(manifest, np.uint8)}


def list_versions(folder: Location) -> dict[int, Entry]:
    """Describe the versions' files, by number."""
    while True:
        # A disk is listed folder by folder, so the newest may go before its successor is seen.
        before = _numbered_folders(folder)
        files = list_files(folder / VERSIONS).items()
        if _numbered_folders(folder) <= before:
            return {int(m[1]): x for name, x in files if (m := _VERSION_FILE.fullmatch(name))}


def _numbered_folders(folder: Location) -> set[Path]:
    return set((folder / VERSIONS).glob("[0-9]*")) if isinstance(folder, Path) else set()


def newest_number(folder: Location) -> int:
    """Return the number of the newest version that has a file, or -1."""
    return max(list_versions(folder), default=-1)


def read_version(folder: Location, number: int) -> Version:
    """Open a version's file."""
    index = Index(version_file(folder, number))
    try:
        return Version(parse_manifest(index[MANIFEST_ARRAY].tobytes(), index.file), index)
    except NewerFormat:
        raise
    except PylatentError:
        raise damaged(index.file, "it has no valid manifest") from None


def newest_version(folder: Location, number: int | None = None) -> Version | Manifest:
    """Return the newest version; or the manifest, if the store has never been finished.

    `number` saves a listing, if the caller has just had it from `newest_number`.
    """
    number = newest_number(folder) if number is None else number
    while True:
        try:
            if number >= 0:
                read_copy = partial(intact_manifest, folder, MANIFEST)
                version, copy = side_by_side(
                    folder, partial(read_version, folder, number), read_copy
                )
                return _with_later_runs(folder, version, copy)
            manifest = read_manifest(folder)
            found = Version(manifest, Index(folder / INDEX)) if manifest["complete"] else manifest
            if (number := newest_number(folder)) < 0:  # or a commit may have replaced either file
                return found
        except PylatentError:
            if (newest := newest_number(folder)) == number:
                raise
            number = newest


def same_version(folder: Location, number: int, index_checksum: str) -> Version:
    """Return a version that was opened before, or a later one of the very same rows."""
    with suppress(PylatentError):
        if (version := read_version(folder, number)).manifest["index_checksum"] == index_checksum:
            return version
    newest = newest_version(folder)
    if isinstance(newest, Version) and newest.manifest["index_checksum"] == index_checksum:
        return newest
    raise removed(folder)


def removed(folder: Location) -> PylatentError:
    """Return the error for a reader whose version has gone."""
    return PylatentError(
        f"{folder}: has changed since it was opened, and the rows of that version were removed. "
        "Open it again."
    )


def _with_later_runs(folder: Location, version: Version, copy: Manifest | None) -> Version:
    """A run that changes nothing commits nothing, so only the copy of the manifest records it."""
    ids = {x.get("store_id") for x in (copy, version.manifest) if x and is_intact(x)} - {None}
    if len(ids) > 1:
        raise PylatentError(
            f"{folder}: holds the files of two stores, as if one was copied over the other. "
            "Copy it into an empty folder, or run its extraction again."
        )
    is_current = copy and is_intact(version.manifest) and same_store(copy, version.manifest)
    return version._replace(manifest=copy) if copy and is_current else version


def intact_manifest(folder: Location, name: str) -> Manifest | None:
    """Return the manifest in that file, unless it is missing or damaged."""
    try:
        manifest = read_manifest(folder, name)
    except NewerFormat:
        raise
    except PylatentError:
        return None
    return manifest if is_intact(manifest) else None


def pending_manifest(folder: Location, number: int) -> Manifest | None:
    """Return the manifest of an unfinished job that started from the version `number`."""
    return pending_among(top_manifests(folder), number)


def top_manifests(folder: Location) -> list[Manifest | None]:
    """Return what is intact of pending.json and of manifest.json."""
    return side_by_side(folder, *(partial(intact_manifest, folder, x) for x in (PENDING, MANIFEST)))


def pending_among(manifests: list[Manifest | None], number: int) -> Manifest | None:
    """Return the first that is of an unfinished job which started from the version `number`."""
    for found in manifests:
        if found and not found["complete"] and found.get("version", 1) == number + 1:
            return found
    return None


@wrap_outages()
def is_store(folder: Location) -> bool:
    """Tell whether a folder is a store, even an unfinished or a damaged one."""
    if newest_number(folder) >= 0 or list_shards(folder) or intact_manifest(folder, MANIFEST):
        return True
    # A model's folder has a lock file too.
    return bool(file_entry(folder / LOCK)) and not file_entry(folder / "model.pt")
