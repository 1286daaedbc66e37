"""The steps after a commit. Any of them may be cut short, repeated, or done by two at once."""

import re
import shutil
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...errors import PylatentError
from ...io.atomic import PARTIAL_FILES
from ...io.concurrency import concurrently
from ...io.locations import Location, delete_file, list_files, move_file, write_file
from ..files import (
    CHECKS,
    INDEX,
    REPORTS,
    RETIRED,
    SHARDS,
    VERSIONS,
    checksum,
    list_shards,
    shard_file,
)
from ..manifest import Manifest, with_runs, write_manifest
from ..versions import (
    IndexCopy,
    Version,
    list_versions,
    newest_number,
    newest_version,
    read_version,
    version_file,
)

# How long a version stays readable after the next was committed.
KEPT_SECONDS = 7 * 24 * 3600.0


def refresh_copies(
    folder: Location,
    runs: Sequence[dict[str, Any]] = (),
    index: bool = True,
    number: int | None = None,
) -> None:
    """Make the top of the folder show the newest version, and add `runs` to its manifest there.

    `number` saves a listing, if the caller has just seen that it is the newest.
    """
    while isinstance(version := newest_version(folder, number), Version):
        wanted = version.manifest["index_checksum"]
        if index and not version.is_copy and checksum(folder / INDEX) != wanted:
            write_file(folder / INDEX, IndexCopy(version))
        write_manifest(folder, with_runs(version.manifest, runs))
        number = newest_number(folder)
        if number <= version.number:  # or we may have replaced a newer one's copies
            return
        index = True


def clear_away(folder: Location, manifest: Manifest, unused: Collection[str]) -> None:
    """Delete what the version of `manifest` and later ones cannot use, or retire it for readers.

    `unused` are shards that it does not hold, and that no job which started from it has written.
    """
    number, oldest = manifest["version"], manifest["oldest_version"]
    previous: set[str] = set()
    with suppress(PylatentError):
        if unused and oldest < number:
            previous = set(read_version(folder, number - 1).index.shard_name)

    def remove(name: str) -> None:
        if name in previous:
            move_file(shard_file(folder, name), shard_file(folder, name, RETIRED))
        else:
            delete_file(shard_file(folder, name))

    concurrently(remove, unused)
    # In this order, or what a later commit has retired could pass for ours to delete.
    retired, versions = list_shards(folder, RETIRED), list_versions(folder)
    # A version that drops rows on purpose keeps no earlier one, so nothing retired is needed.
    expiry = time.time() - KEPT_SECONDS
    keeps_none = oldest == max(versions, default=number)
    stale = [name for name, entry in retired.items() if keeps_none or entry.modified < expiry]
    files = [shard_file(folder, name, RETIRED) for name in stale]
    for earlier in (x for x in versions if x < number):
        if earlier < oldest or versions.get(earlier + 1, versions[earlier]).modified < expiry:
            files.append(version_file(folder, earlier))
    concurrently(delete_file, files)
    if isinstance(folder, Path):
        _clear_local(folder, number)


def clear_reports(folder: Location, number: int) -> None:
    """Delete the reports of ranks that started from the version `number` or an earlier one."""
    matches = (re.fullmatch(r"([0-9]+)\..*\.json", name) for name in list_files(folder / REPORTS))
    names = [match[0] for match in matches if match and int(match[1]) <= number]
    concurrently(delete_file, [folder / REPORTS / name for name in names])


def _clear_local(folder: Path, number: int) -> None:
    """Delete what killed writers left. One that is alive writes its file again."""
    for subfolder in "", SHARDS, CHECKS, REPORTS:
        for file in (folder / subfolder).glob(PARTIAL_FILES):
            delete_file(file)
    for entry in (folder / VERSIONS).glob("*"):
        with suppress(OSError):
            if entry.name.isdecimal() and int(entry.name) < number:
                entry.rmdir()  # if it is empty
            elif entry.match(PARTIAL_FILES) and time.time() - entry.stat().st_mtime > 3600:
                shutil.rmtree(entry)  # not sooner, since a commit that is under way uses one
