"""What a run starts from: the newest version, and any unfinished job that started from it."""

import re
from pathlib import Path
from typing import NamedTuple

from ...errors import PylatentError
from ...io.atomic import PARTIAL_FILES
from ...io.concurrency import side_by_side
from ...io.locations import Location, file_entry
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
from ..versions import Version, newest_number, newest_version, pending_among, top_manifests

_TURN = ".turn"  # release 0.1.0 made it


class Base(NamedTuple):
    """The state of a store. Any part of it may be missing or damaged."""

    number: int  # of the newest version, or 0
    version: Version | None  # that version, if it is intact
    manifest: Manifest | None  # its manifest, if that is intact
    pending: Manifest | None


def read_base(folder: Location, number: int) -> Base:
    """Find a store's state. `number` is what `newest_number` has just returned."""
    while True:
        base = _read_base(folder, number)
        # A commit in mid-read looks like a lost index, which would let the job use any shard.
        if base.version or (newest := newest_number(folder)) == number:
            return base
        number = newest


def _read_base(folder: Location, number: int) -> Base:
    _, copy = manifests = top_manifests(folder)
    manifest = copy if copy and copy["complete"] else None
    try:
        if (number >= 0 or manifest) and isinstance(
            version := newest_version(folder, number), Version
        ):
            version.check(folder)
            pending = pending_among(manifests, version.number)
            return Base(version.number, version, version.manifest, pending)
    except NewerFormat:
        raise
    except PylatentError:
        pass  # the shards tell what they are
    number = max(number, manifest.get("version", 0) if manifest else 0)
    return Base(number, None, manifest, pending_among(manifests, number))


def check_folder(folder: Location) -> None:
    """Raise unless a folder is new, empty or a store."""
    if isinstance(folder, Path) and re.search("[\ud800-\udfff]", str(folder.absolute())):
        raise PylatentError(f"{folder}: its path is not UTF-8. Give `out` another.")
    if newest_number(folder) >= 0:
        return
    # Listed first, because another rank may start the store at any moment.
    if isinstance(folder, Path):
        is_file = folder.is_file()
        names = {entry.name for entry in folder.glob("*") if not entry.match(PARTIAL_FILES)}
    else:
        own_entry, files = side_by_side(folder, lambda: file_entry(folder), folder.files)
        is_file = own_entry and own_entry.stamp.size  # an empty object may be a folder's marker
        names = {path.partition("/")[0] for path in files}
    if is_file:
        raise PylatentError(f"{folder}: is a file. Give `out` a new or empty folder.")
    if not names:
        return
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
