"""One run: check the store, plan, encode what is missing, and finish."""

from itertools import chain
from pathlib import Path, PurePosixPath

import numpy as np

from ..common.messages import notes_log
from ..common.progress import status
from ..common.ranks import is_under_torchrun_on_nodes
from ..common.rows import Arrays, Int64s
from ..datasets import Dataset
from ..datasets.opening import source_exists
from ..images.fit import Frames
from ..models import Model
from ..models.inference.reference import Reference
from ..store.files import shard_names
from ..store.lock import StoreLock, in_use
from ..store.manifest import Manifest, is_intact, json_hash, read_manifest, write_manifest
from ..store.shard import Piece, Pieces, Shard
from ..store.writer import StoreWriter, existing_manifest
from .augment import Views
from .distributed import gpu_caller, ranks
from .encoding import Encoding, find_sample, make_job
from .job import Failure, Job, failure_messages
from .plan import Plan, plan_work
from .record import record_unread, renumbering_notes
from .resume import migration
from .resume.scan import OtherStore, refuse_to_drop_rows, scan_store
from .resume.valid import ValidPieces
from .run_record import RunRecord
from .settings import Settings

_RUNS_KEPT = 256


class Session:
    """Brings a store up to date with its source.

    Every check comes before the store is changed, and no row is dropped before the end.
    """

    def __init__(
        self,
        folder: Path,
        dataset: Dataset,
        model: Model,
        views: Views | None,
        settings: Settings,
        manifest: Manifest,
    ) -> None:
        self._folder, self._dataset, self._model, self._views = folder, dataset, model, views
        self._settings, self._manifest = settings, manifest
        self._is_rank = settings.share.world_size > 1
        self._writer = StoreWriter(folder, json_hash(manifest["recipe"]))
        self._lock = StoreLock(folder, shared=self._is_rank)
        self._record = RunRecord(settings, model)
        self._reference = Reference(model, gpu_caller(settings, folder.absolute()))
        self._valid = ValidPieces(folder, dataset)
        self._has_begun = self._was_complete = self._replaces_store = False

    def run(self, quiet: bool) -> list[Failure]:
        """Do the whole run, and return the failures that this process must report as an error."""
        with self._lock:
            with status("Checking the store", quiet):
                self._resume()
                plan = plan_work(self._dataset, self._valid, self._settings.share)
                self._record.failures += plan.failures
                sample = find_sample(plan, self._dataset, self._valid, self._model, self._settings)
            # The other ranks wait for this, so only a store with something to lose waits for the
            # self-check.
            if self._is_rank and not (self._was_complete or self._replaces_store):
                self._begin()
            if plan.tasks or not self._manifest["fields"]:
                self._encode(plan, sample, quiet)
            if not self._is_up_to_date(plan):
                self._begin()
            blocking = self._end_share() if self._is_rank else self._end(self._record.failures)
            if not self._settings.allow_skips:
                blocking = self._record.failures  # a rank answers for its own share alone
            # torchrun ends all ranks when one fails, or five minutes after its host node is done.
            if blocking or (self._is_rank and is_under_torchrun_on_nodes()):
                self._lock.wait_for_other_ranks()
        for note in () if quiet else self._record.notes():
            notes_log.warning("%s", note)
        return blocking

    def _encode(self, plan: Plan, sample: Frames, quiet: bool) -> None:
        def new_job() -> Job:
            parts = self._dataset, self._model, self._reference, self._views, self._settings
            job = make_job(self._writer.destination, *parts, sample)
            self._manifest["fields"] = job.fields
            return job

        def add_shard(shard: str, pieces: Pieces) -> None:
            self._writer.shards.add(shard)
            self._valid.add_new(shard, pieces)

        encoding = Encoding(self._record, self._begin, add_shard, quiet)
        encoding.run(new_job, plan, self._dataset.has_episodes)

    def _resume(self) -> None:
        """Take over the existing store's valid rows and records, unless it is to be replaced."""
        settings, alone = self._settings, self._lock.alone
        # A rank cannot tell an old store from the others' work, so it keeps all that fits.
        if settings.overwrite and not self._is_rank:
            return
        previous = existing_manifest(self._folder)
        if previous and not is_intact(previous):
            previous = None  # as if it were lost: the shards tell what they are
        if previous and alone and not (previous["runs"] or shard_names(self._folder)):
            previous = None  # a rank began it, and ended during its set-up
        manifest, dataset = migration.as_stored(
            self._folder, previous, self._manifest, self._dataset, settings.overwrite
        )
        writer = StoreWriter(self._folder, json_hash(manifest["recipe"]))
        writer.read_shards(checksums=alone)
        try:
            valid = scan_store(writer, previous, manifest, dataset, self._reference)
            if not alone and previous and previous["source"] != manifest["source"]:
                raise OtherStore
        except OtherStore:
            if not alone:
                raise in_use(self._folder) from None
            if not settings.overwrite:
                raise
            self._replaces_store = True
            return
        if not (settings.prune or settings.overwrite):
            refuse_to_drop_rows(valid)
        notes = []
        if dataset.is_encoded and migration.drops_alpha(manifest["recipe"]):
            notes.append(migration.ALPHA_NOTE)
        if previous:
            self._was_complete = previous["complete"]
            manifest["fields"], manifest["runs"] = previous["fields"], previous["runs"]
            manifest["shares"] = previous["shares"] if self._is_rank else {}
            manifest["action_orders"] = previous.get("action_orders", {})
            notes += renumbering_notes(previous, manifest)
        for note in notes:
            notes_log.warning("%s: %s", self._folder, note)
        manifest["notes"] = manifest["notes"] + notes
        self._manifest, self._dataset, self._writer, self._valid = manifest, dataset, writer, valid

    def _is_up_to_date(self, plan: Plan) -> bool:
        """Return whether there is nothing to encode or drop, so the store can stay finished."""
        return (
            self._was_complete
            and not (self._is_rank or plan.tasks or plan.failures)
            and all(x.is_valid.all() and not x.changes for x in self._valid.shards.values())
        )

    def _begin(self) -> None:
        if self._has_begun:
            return
        if self._lock.alone:
            self._writer.begin(self._manifest)
            self._lock.admit_ranks()
        self._has_begun = True

    def _end_share(self) -> list[Failure]:
        """Record this rank's part. The last rank to end finishes the store, if it is whole."""
        self._lock.take_turn()
        own, self._manifest = self._manifest, read_manifest(self._folder)
        if self._manifest["recipe"] != own["recipe"]:
            raise in_use(self._folder)
        manifest, failures = self._manifest, self._record.failures
        manifest["fields"] = own["fields"]
        ranks.note_failures(manifest, self._settings.share, self._dataset, failures)
        if self._lock.alone and (work := ranks.work_of_all(self._writer, manifest, self._dataset)):
            self._valid, all_failures = work
            return self._end(all_failures)
        manifest["failures"] |= failure_messages(failures)
        self._add_record()
        write_manifest(self._folder, manifest)
        return []

    def _end(self, failures: list[Failure]) -> list[Failure]:
        """Finish the store, or return the failures that keep it unfinished."""
        manifest, dataset = self._manifest, self._dataset
        manifest["failures"] = failure_messages(failures)
        record_unread(manifest, dataset, self._valid.described())
        if order := self._settings.action_order:
            manifest["action_orders"] = {piece.layout: order for piece in self._valid.described()}
        if blocking := self._blocking(failures):
            self._add_record()
            write_manifest(self._folder, manifest)
        else:
            self._drop_stale_rows(failures)
            self._add_record()
            self._writer.finish(manifest, dataset.by_path.table)
        return blocking

    def _add_record(self) -> None:
        self._manifest["runs"] = [*self._manifest["runs"], self._record.to_json()][-_RUNS_KEPT:]

    def _blocking(self, failures: list[Failure]) -> list[Failure]:
        """Return the failures that may not be skipped."""
        source, inputs = self._dataset.source, self._dataset.by_path
        if (
            not (failures and self._settings.allow_skips)
            or (source is not None and not source_exists(str(source)))
            or not np.delete(self._valid.paths_with_rows(), self._failed_whole(failures)).any()
        ):
            return failures
        # A transient failure must not cost stored rows, unless they are to be pruned.
        transient = [failure for failure in failures if failure.is_transient]
        stored, failing = set(), {failure.path for failure in transient}
        for shard in self._writer.shards if transient else ():
            paths = Shard(self._folder, shard).pieces()["path"]
            # A broken link to a folder is listed in the place of that folder's files.
            folders = (str(folder) for path in paths for folder in PurePosixPath(path).parents)
            stored |= failing.intersection(chain(paths, folders))
        return [
            failure
            for failure in transient
            if failure.path in stored
            and not (self._settings.prune and inputs[failure.path].file.is_missing)
        ]

    def _drop_stale_rows(self, failures: list[Failure]) -> None:
        valid, inputs = self._valid, self._dataset.by_path
        gone = valid.read(lambda state: state.owners < 0)
        self._record.inputs_dropped = len({piece.path for *_, piece in gone})
        has_failed = np.zeros(len(inputs), bool)
        has_failed[self._failed_whole(failures)] = True
        revisions = (
            (shard, state.is_valid & ~has_failed[state.owners], state.changes)
            for shard, state in valid.shards.items()
        )

        def relabel(piece: Piece) -> Arrays:
            with (source := inputs[piece.path]).file.wrap_errors():
                return source.columns(np.arange(piece.start, piece.stop))

        self._writer.retain(revisions, relabel)
        valid.shards.clear()  # now out of date, and the index needs the memory

    def _failed_whole(self, failures: list[Failure]) -> Int64s:
        """Return the numbers of the paths that failed with all their rows."""
        paths = {failure.path for failure in failures if failure.row is None}
        numbers = self._dataset.by_path.table.numbers(paths)
        return numbers[numbers >= 0]
