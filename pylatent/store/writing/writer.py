"""One job's changes to a store, which readers see only once it commits them.

A version may hold only the shards of the one before it, and shards that name that one as their
start. So after a commit, no later version can use any other shard, whoever else is at work.
"""

import secrets
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...common.paths import PathTable
from ...common.rows import Kind, natural_order
from ...common.widening import MISSING, TEXT
from ...errors import PylatentError
from ...io.atomic import wrap_write_errors
from ...io.concurrency import concurrently, most_in_flight, side_by_side
from ...io.files import Stamp
from ...io.locations import Location, absolute, create_file, delete_file
from ..files import MANIFEST, PENDING, SHARDS, checksum_of, list_shards
from ..index import build_index
from ..manifest import Columns, Manifest, as_bytes, same_store, with_runs, write_manifest
from ..shard import Destination, Part, Shard, write_shard
from ..tensors import serialize
from ..versions import newest_number, pending_manifest, version_arrays, version_file
from .base import Base
from .checks import Checks
from .cleanup import clear_away, clear_reports, refresh_copies
from .revising import (
    Relabel,
    Revision,
    Size,
    common_columns,
    groups_to_merge,
    may_be_narrower,
    relabelled,
    revised,
    with_columns,
)

_FIRST_JOB = "0.0"  # its shards do not name it, and nor did those of format version 1


class Overtaken(Exception):
    """Another process has committed the version that this one was to."""


class StoreWriter:
    """Changes a store: `read_shards`, `begin`, `add`, `revise`, `widen`, `merge`, and `commit`.

    An `attempt` above 0 is an overwrite, which takes no shard of the base or of other attempts.
    """

    def __init__(
        self, folder: Location, base: Base, checks: Checks, recipe_hash: str, attempt: int
    ) -> None:
        self.folder, self.base, self.attempt, self._checks = folder, base, attempt, checks
        self.job = f"{base.number}.{attempt}"
        metadata = {"recipe": recipe_hash} | ({} if self.job == _FIRST_JOB else {"job": self.job})
        self.destination = Destination(absolute(folder), metadata)
        self.shards: dict[str, None] = {}  # those that the next version will hold, in order
        self.has_other_recipes = False
        self.committed = set(base.version.index.shard_name) if base.version else set()
        self._unused: list[str] = []  # what the base's commit has yet to clear away
        self._has_own = self._has_revised = False

    @property
    def is_overtaken(self) -> bool:
        """Whether a later version than the base has been committed."""
        return newest_number(self.folder) > self.base.number

    def open(self, name: str) -> Shard:
        """Open a shard, with the newest stamps that are known of its inputs."""
        shard = Shard(self.folder, name)
        shard.source_stamps = self._checks.source_stamps(name)
        return shard

    def read_shards(self) -> None:
        """Find the valid shards that this job may use. A damaged one's rows are simply redone."""
        listed, _ = side_by_side(self.folder, partial(list_shards, self.folder), self._checks.read)
        self._unused = []

        def is_usable(name: str) -> bool:
            if self.attempt and name in self.committed:
                return False
            try:
                shard = self.open(name)
                if name not in self.committed and not self._may_use(name, shard):
                    return False
                if not self._checks.has_passed(name, listed[name].stamp):
                    shard.check()
                    self._checks.add_passed(name, listed[name].stamp)
                if shard.metadata.get("recipe") == self.destination.metadata["recipe"]:
                    return len(shard.pieces()["path"]) > 0
                self.has_other_recipes = True
            except PylatentError:
                pass
            return False

        # The base's first, so that where a row is there twice, its shard stays as it is.
        names = sorted(listed, key=lambda name: name not in self.committed)
        usable = zip(
            names, concurrently(is_usable, names, most_in_flight(self.folder)), strict=True
        )
        self.shards = {name: None for name, is_so in usable if is_so}
        self._has_own = not self.committed.issuperset(self.shards)

    def _may_use(self, name: str, shard: Shard) -> bool:
        job = shard.metadata.get("job", _FIRST_JOB)
        start = job.partition(".")[0]
        if self.base.version and start.isdecimal() and int(start) < self.base.number:
            self._unused.append(name)
        # Where the index is lost, nothing says which shards were in it.
        return job == self.job or not (self.attempt or self.base.version)

    def add(self, name: str) -> None:
        """Take in a shard that was written to `destination`."""
        self.shards[name], self._has_own = None, True
        self._checks.add_written(name)

    def begin(self, manifest: Manifest) -> None:
        """Record that this job is under way, with what other ranks have recorded of it."""
        own: Manifest = manifest | {"complete": False, "version": self.base.number + 1}
        own["attempt"] = self.attempt
        read_pending = partial(pending_manifest, self.folder, self.base.number)
        other, is_overtaken = side_by_side(self.folder, read_pending, lambda: self.is_overtaken)
        if other and (other["recipe"], other.get("attempt", 0)) == (own["recipe"], self.attempt):
            own = with_runs(own | {"runs": other["runs"]}, own["runs"])
        if is_overtaken:
            raise Overtaken
        has_version = self.base.manifest or self.base.number
        write_manifest(self.folder, own, PENDING if has_version else MANIFEST)
        if isinstance(self.folder, Path):
            with wrap_write_errors(self.folder):
                (self.folder / SHARDS).mkdir(exist_ok=True)
        if self.is_overtaken:
            refresh_copies(self.folder)  # which we may just have replaced
            raise Overtaken

    def revise(self, revisions: Iterable[Revision], relabel: Relabel) -> None:
        """Replace shards with what is kept of them."""
        kept: dict[str, None] = {}
        for revision in revisions:
            name, is_kept, changes = revision
            if is_kept.all() and changes.keys() <= set(Stamp._fields):
                kept[name] = None
                if changes:
                    pieces = self.open(name).pieces() | changes
                    self._checks.restamp(name, np.stack([pieces[x] for x in Stamp._fields], 1))
            elif is_kept.any():
                kept[self._write([revised(self.open(name), revision, relabel)])] = None
        self.shards, self._has_revised = kept, not self.shards.keys() <= kept.keys()

    def widen(self, declared: Columns) -> Columns:
        """Give all shards the same labels, and return those. Metadata may add to the declared."""
        most = most_in_flight(self.folder)
        each = concurrently(lambda name: self.open(name).label_kinds(), self.shards, most)
        kinds = dict(zip(self.shards, each, strict=True))
        columns = common_columns(declared, kinds, self.open)
        dtypes = {name: column["dtype"] for name, column in columns.items()}
        for name, own in kinds.items():
            if {key: TEXT if kind == MISSING else kind for key, kind in own.items()} != dtypes:
                del self.shards[name]
                self.shards[self._write([with_columns(self.open(name), columns)])] = None
        return columns

    def narrow(self, declared: Columns, columns: Columns, relabel: Relabel) -> Columns:
        """Undo a `widen` whose cause has been edited or dropped, and return the labels then."""
        if not self._has_revised or not any(
            may_be_narrower(name, declared, column["dtype"], map(self.open, self.shards))
            for name, column in columns.items()
        ):
            return columns
        for name in list(self.shards):
            if part := relabelled(self.open(name), relabel):
                del self.shards[name]
                self.shards[self._write([part])] = None
        return self.widen(declared)

    def merge(self, full: Size) -> None:
        """Replace small shards with fewer, of up to that size."""

        def describe(name: str) -> tuple[str, str, Size]:
            shard = self.open(name)
            return natural_order(shard.texts("pieces/path")[0]), name, Size.of(shard)

        most = most_in_flight(self.folder)
        described = sorted(concurrently(describe, self.shards, most))
        for group in groups_to_merge({name: size for _, name, size in described}, full):
            parts = concurrently(lambda name: self.open(name).whole(), group, most)
            for name in group:
                del self.shards[name]
            self.shards[self._write(parts)] = None

    def _write(self, parts: Sequence[Part]) -> str:
        name, _ = write_shard(self.destination, parts)
        self._checks.add_written(name)
        return name

    def commit(self, manifest: Manifest, inputs: PathTable, keep_earlier: bool) -> None:
        """Prove that the shards hold `inputs`, except the failures, and show them to readers.

        Without `keep_earlier`, the rows of earlier versions are deleted at once.
        """
        folder, base = self.folder, self.base
        index = build_index(folder, self.shards, inputs, manifest["failures"])
        manifest = manifest | {
            "complete": True,
            "rows": int(index["piece_starts"][-1]),
            "inputs": len(index["input_kind"]),
            "episodes": int(np.sum(index["input_kind"] == Kind.EPISODE)),
            "index_checksum": checksum_of(serialize(index, widen=True)),
            "store_id": (base.manifest and base.manifest.get("store_id")) or secrets.token_hex(8),
            "version": base.number,
            "oldest_version": base.manifest.get("oldest_version", 0) if base.manifest else 0,
        }
        if base.version and not base.version.is_copy:
            if same_store(manifest, base.version.manifest) and not self._has_own:
                return self._end(manifest, self._unused)
            # After this commit, nothing would show that the base's pruned rows are still to go.
            if self._unused or 0 < manifest["oldest_version"] == base.number:
                clear_away(folder, base.version.manifest, self._unused)
        manifest["version"] = base.number + 1
        if self.attempt or not keep_earlier:
            manifest["oldest_version"] = base.number + 1
        elif base.version and base.version.is_copy:  # its readers can no longer use the copies
            self._create(base.version.arrays(), base.version.manifest)
        # Listed now, while no job can have started from the new version.
        listed = list_shards(folder)
        if missing := self.shards.keys() - listed.keys():
            raise PylatentError(
                f"{folder}: the shard {min(missing)} has gone. Run the same command again."
            )
        self._checks.take_stamps(listed)
        is_created, newest = self._create(index, manifest), newest_number(folder)
        if not is_created and newest <= base.number:
            raise PylatentError(
                f"{version_file(folder, base.number + 1).parent}: holds no version, but other "
                "files. Delete that folder, and run the same command again."
            )
        # A number that has been cleared away can be created again, but is not the newest.
        if not is_created or newest > manifest["version"]:
            raise Overtaken
        del index
        return self._end(manifest, listed.keys() - self.shards.keys())

    def _create(self, index: dict[str, Any], manifest: Manifest) -> bool:
        parts = serialize(version_arrays(index, as_bytes(manifest)), widen=True)
        return create_file(version_file(self.folder, manifest.get("version", 0)), parts)

    def _end(self, manifest: Manifest, unused: Iterable[str]) -> None:
        folder, pending = self.folder, self.base.pending
        is_new = manifest["version"] > self.base.number
        if not is_new and self.is_overtaken:
            raise Overtaken
        refresh_copies(folder, manifest["runs"], number=manifest["version"])
        # Only now, so that the copies never name a shard that has gone.
        steps: list[Callable[[], None]] = [
            partial(clear_away, folder, manifest, list(unused)),
            partial(clear_reports, folder, self.base.number),
        ]
        # An unfinished overwrite outlasts a run that changes nothing.
        if is_new or not (pending and pending.get("attempt")):
            steps += partial(delete_file, folder / PENDING), partial(self._checks.join, self.shards)
        side_by_side(folder, *steps)
