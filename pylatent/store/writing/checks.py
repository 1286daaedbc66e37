"""What earlier runs have checked, so that a rerun need not read it again. It may all be lost."""

import json
import secrets
import time
from collections.abc import Collection, Mapping
from contextlib import suppress

from ...common.rows import Array, Arrays
from ...errors import PylatentError
from ...io.concurrency import concurrently
from ...io.files import Stamp
from ...io.locations import Location, delete_file, file_entry, list_files, read_file, write_file
from ...io.urls import Entry
from ..files import CHECKS, shard_file
from ..tensors import MappedFile, serialize

_SOURCE_STAMPS = "sources.safetensors"
_SAVE_SECONDS = 60.0


class Checks:
    """The stamps with which shards passed their checksums, and newer stamps of unchanged inputs.

    Each process adds a file of its own, and the one that finishes the store joins them.
    """

    def __init__(self, folder: Location) -> None:
        self._folder, self._own_name = folder, f"{secrets.token_hex(8)}.json"
        self._read: set[str] = set()
        self._valid: set[tuple[str, Stamp]] = set()
        self._damaged: set[tuple[str, Stamp]] = set()
        self._own: dict[str, Stamp] = {}
        self._written: list[str] = []
        self._saved, self._is_saved = time.monotonic(), True
        self._source_stamps: Arrays = {}
        self._has_new_stamps = False

    def read(self) -> None:
        """Take in what other runs have saved."""
        folder = self._folder / CHECKS
        names = {name for name in list_files(folder) if not name.startswith(".")} - self._read
        self._read |= names
        if _SOURCE_STAMPS in names:
            with suppress(PylatentError):
                file = MappedFile(folder / _SOURCE_STAMPS)
                saved = {name: file[name].copy() for name in file.names()}
                self._source_stamps = saved | self._source_stamps
        lists = [folder / name for name in names if name.endswith(".json")]
        for data in concurrently(read_file, lists):
            with suppress(ValueError, TypeError, KeyError, AttributeError):
                found = json.loads(data or "")
                self._valid |= {(name, Stamp(*x)) for name, x in found["valid"].items()}
                self._damaged |= {(name, Stamp(*x)) for name, x in found["damaged"].items()}

    def has_passed(self, name: str, stamp: Stamp) -> bool:
        """Tell whether a shard with this stamp has passed its checksum, and not failed it since."""
        is_listed = (name, stamp) in self._valid and (name, stamp) not in self._damaged
        return is_listed or self._own.get(name) == stamp

    def add_passed(self, name: str, stamp: Stamp) -> None:
        """Note a shard that has passed its checksum."""
        self._own[name], self._is_saved = stamp, False

    def add_written(self, name: str) -> None:
        """Note a shard that this run has written. Save now and then, in case it is killed."""
        self._written.append(name)
        if time.monotonic() - self._saved > _SAVE_SECONDS:
            self.save()

    def take_stamps(self, listed: Mapping[str, Entry]) -> None:
        """Take the stamps of the shards that this run has written from a later listing."""
        for name in listed.keys() & self._written:
            self.add_passed(name, listed[name].stamp)
        self._written = [name for name in self._written if name not in listed]

    def source_stamps(self, name: str) -> Array | None:
        """Return the stamps that now stand for those of a shard's pieces, as (pieces, 3)."""
        return self._source_stamps.get(name)

    def restamp(self, name: str, stamps: Array) -> None:
        """Note that a shard's inputs have other stamps, though the same content."""
        self._source_stamps[name], self._has_new_stamps = stamps, True

    def save(self) -> None:
        """Save what this run has written and checked."""
        self._stamp_written()
        if not self._is_saved:
            _write(self._folder, self._own_name, self._own, {})
        self._saved, self._is_saved = time.monotonic(), True

    def join(self, shards: Collection[str]) -> None:
        """Replace the files that were read with one, which has only these shards."""
        self._stamp_written()
        self.read()
        folder, lists = self._folder / CHECKS, self._read - {_SOURCE_STAMPS, self._own_name}
        if self._own or len(lists) > 1:
            known = dict(self._valid - self._damaged) | self._own
            self._own = {name: stamp for name, stamp in known.items() if name in shards}
            self._is_saved = False
            self.save()
            concurrently(delete_file, [folder / x for x in lists if x.endswith(".json")])
        stamps = {name: x for name, x in self._source_stamps.items() if name in shards}
        if self._has_new_stamps or len(stamps) < len(self._source_stamps):
            write_file(folder / _SOURCE_STAMPS, list(serialize(stamps)))

    def _stamp_written(self) -> None:
        names, self._written = self._written, []
        files = [shard_file(self._folder, name) for name in names]
        for name, entry in zip(names, concurrently(file_entry, files), strict=True):
            if entry:
                self.add_passed(name, entry.stamp)


def report_damage(folder: Location, name: str) -> None:
    """Make the next run check a shard whatever its stamp, if this user may write to the store."""
    with suppress(PylatentError, OSError):
        if entry := file_entry(shard_file(folder, name)):
            _write(folder, f"{name}.json", {}, {name: entry.stamp})


def _write(folder: Location, name: str, valid: dict[str, Stamp], damaged: dict[str, Stamp]) -> None:
    write_file(folder / CHECKS / name, [json.dumps({"valid": valid, "damaged": damaged}).encode()])
