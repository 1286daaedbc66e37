"""What a run starts from: the newest version, and any unfinished job that started from it."""

import re
from pathlib import Path
from typing import NamedTuple

from ...errors import PylatentError
from ...io.atomic import PARTIAL_FILES
from ...io.locations import Location, file_entry, list_files
from ..files import (
    CHECKS,
    INDEX,
    LITTER,
    LOCK,
    MANIFEST,
    PENDING,
    REPORTS,
    RETIRED,
    SHARDS,
    VERSIONS,
    list_shards,
)
from ..manifest import Manifest, NewerFormat, read_manifest
from ..versions import Version, intact_manifest, newest_number, newest_version, pending_manifest

_TURN = ".turn"  # release 0.1.0 made it


class Base(NamedTuple):
    """The state of a store. Any part of it may be missing or damaged."""

    number: int  # of the newest version, or 0
    version: Version | None  # that version, if it is intact
    manifest: Manifest | None  # its manifest, if that is intact
    pending: Manifest | None


def read_base(folder: Location) -> Base:
    """Find a store's state."""
    while True:
        number = newest_number(folder)
        base = _read_base(folder, max(number, 0))
        # A commit in mid-read looks like a lost index, which would let the job use any shard.
        if base.version or newest_number(folder) == number:
            return base


def _read_base(folder: Location, number: int) -> Base:
    try:
        if isinstance(version := newest_version(folder), Version):
            version.check(folder)
            pending = pending_manifest(folder, version.number)
            return Base(version.number, version, version.manifest, pending)
    except NewerFormat:
        raise
    except PylatentError:
        pass  # the shards tell what they are
    copy = intact_manifest(folder, MANIFEST)
    manifest = copy if copy and copy["complete"] else None
    number = max(number, manifest.get("version", 0) if manifest else 0)
    return Base(number, None, manifest, pending_manifest(folder, number))


def check_folder(folder: Location) -> None:
    """Raise unless a folder is new, empty or a store."""
    if isinstance(folder, Path) and re.search("[\ud800-\udfff]", str(folder.absolute())):
        raise PylatentError(f"{folder}: its path is not UTF-8. Give `out` another.")
    # An empty object may be a folder's marker.
    if folder.is_file() if isinstance(folder, Path) else (x := file_entry(folder)) and x.stamp.size:
        raise PylatentError(f"{folder}: is a file. Give `out` a new or empty folder.")
    if newest_number(folder) >= 0:
        return
    # Listed first, because another rank may start the store at any moment.
    if isinstance(folder, Path):
        names = {entry.name for entry in folder.glob("*") if not entry.match(PARTIAL_FILES)}
    else:
        names = {path.partition("/")[0] for path in list_files(folder)}
    if file_entry(folder / MANIFEST):
        read_manifest(folder)
        return
    # A run that is killed at its start leaves the lock, and a store may have lost its manifest.
    own = {LOCK, _TURN}
    if list_shards(folder):
        own |= {INDEX, PENDING, VERSIONS, SHARDS, RETIRED, CHECKS, REPORTS}
    if others := names - own - LITTER:
        raise PylatentError(
            f"{folder}: is not a store and holds other files, such as {min(others)}. "
            "Give `out` a new or empty folder."
        )
