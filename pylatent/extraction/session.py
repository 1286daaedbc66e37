"""One run: check the store, plan, encode what is missing, and commit."""

import dataclasses
import secrets
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from ..common.messages import notes_log
from ..common.progress import status
from ..common.ranks import is_under_torchrun_on_nodes
from ..common.rows import Int64s
from ..datasets import Dataset
from ..datasets.opening import source_exists
from ..errors import PylatentError
from ..images.fit import Frames
from ..io.locations import Location, absolute
from ..models import Model
from ..models.inference.reference import Reference
from ..store.manifest import Manifest, with_last_run, with_runs
from ..store.shard import Pieces
from ..store.versions import newest_number, pending_manifest
from ..store.writing.checks import Checks
from ..store.writing.cleanup import refresh_copies
from ..store.writing.lock import StoreLock
from ..store.writing.revising import Revision
from ..store.writing.writer import Overtaken
from .distributed import gpu_caller, ranks
from .encoding import Encoding, find_sample, make_job
from .job import Failure, Job, failure_messages
from .options.augment import Views
from .options.settings import Settings
from .plan import Plan, full_shard, plan_work
from .record import record_unread
from .resume.relabel import present_labels
from .resume.start import find_start
from .run_record import RunRecord


class Unskippable(NamedTuple):
    """The failures that even `allow_skips` does not skip, and what skipping them would do."""

    failures: list[Failure]
    effect: str


class Session:
    """Brings a store up to date with its source. Readers see no change until it commits."""

    def __init__(
        self,
        folder: Location,
        dataset: Dataset,
        model: Model,
        views: Views | None,
        settings: Settings,
        manifest: Manifest,
    ) -> None:
        self._folder, self._model, self._views, self._settings = folder, model, views, settings
        self._wanted = manifest, dataset
        self._is_rank = settings.share.world_size > 1
        self._record, self._id = RunRecord(settings, model), secrets.token_hex(8)
        self._reference = Reference(model, gpu_caller(settings, absolute(folder)))
        self._checks = Checks(folder)
        self._has_begun = False
        self.entry: dict[str, Any] = {}  # this run, as the manifest has it
        self.unskippable: Unskippable | None = None  # unknown to a rank that does not end last

    def run(self, quiet: bool) -> list[Failure]:
        """Do the whole run, and return the failures that this process must report as an error."""
        lock = StoreLock(self._folder, shared=self._is_rank)
        with lock, ranks.at_work(self._is_rank) as wait_for_other_ranks:
            blocking = self._run_until_not_overtaken(quiet)
            if not self._settings.allow_skips:
                blocking = self._record.failures  # a rank answers for its own share alone
            # A launcher ends all ranks when one fails, and torchrun soon after its host is done.
            if self._is_rank and (blocking or is_under_torchrun_on_nodes()):
                wait_for_other_ranks()
                lock.wait_for_other_ranks()
        for note in () if quiet else self._record.notes():
            notes_log.warning("%s", note)
        return blocking

    def _run_until_not_overtaken(self, quiet: bool) -> list[Failure]:
        """If another process commits first, start again from its version."""
        settings = self._settings
        while True:
            number = newest_number(self._folder)
            try:
                return self._run_once(number, settings, quiet)
            except (Overtaken, PylatentError) as error:  # its commit may have removed our shards
                if isinstance(error, PylatentError) and newest_number(self._folder) == number:
                    raise
            finally:
                if self._has_begun:
                    with suppress(PylatentError, OSError):
                        self._checks.save()
            # Two overwrites must not undo each other for ever. Another recipe is now an error.
            prune = settings.prune or settings.overwrite
            settings = dataclasses.replace(settings, overwrite=False, prune=prune)

    def _run_once(self, number: int, settings: Settings, quiet: bool) -> list[Failure]:
        with status("Checking the store", quiet):
            start = find_start(
                self._folder, number, self._checks, *self._wanted, self._reference, settings
            )
            self._manifest, self._dataset, self._writer, self._valid, self._drops_rows = start
            plan = plan_work(self._dataset, self._valid, settings.share)
            self._has_begun, self._record.failures = False, list(plan.failures)
            base = self._writer.base.manifest
            self._skips = base["failures"] if base and not self._writer.attempt else {}
            self._skipped = {*self._skips, *(name.rpartition(":")[0] for name in self._skips)}
            self._recovered = set[str]()  # those of them that this run stores rows of
            sample = find_sample(plan, self._dataset, self._valid, self._model, settings)
        if plan.tasks or not self._manifest["fields"]:
            self._encode(plan, sample, quiet)
        return self._end_share() if self._is_rank else self._end(self._record.failures)

    def _encode(self, plan: Plan, sample: Frames, quiet: bool) -> None:
        def new_job() -> Job:
            parts = self._dataset, self._model, self._reference, self._views, self._settings
            records_crops = "records_crops" in self._manifest["recipe"]["preprocessing"]
            job = make_job(self._writer.destination, *parts, sample, records_crops)
            self._manifest["fields"] = job.fields
            return job

        def begin() -> None:
            # An update is recorded only with its first shard, since retried skips may give none.
            if self._writer.attempt or not self._writer.base.version:
                self._begin()

        def add_shard(shard: str, pieces: Pieces) -> None:
            self._writer.add(shard)
            self._valid.add_new(shard, pieces)
            self._recovered |= self._skipped.intersection(pieces["path"])
            self._begin()

        Encoding(self._record, begin, add_shard, quiet).run(
            new_job, plan, self._dataset.has_episodes
        )

    def _begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._writer.begin(self._manifest)

    def _end_share(self) -> list[Failure]:
        """Report this share. A rank that finds every report and every row finishes the store."""
        writer, share, failures = self._writer, self._settings.share, self._record.failures
        pending = pending_manifest(self._folder, writer.base.number)
        if pending and pending.get("attempt", 0) != writer.attempt:
            pending = None  # another job's
        skips = self._skips if self._settings.allow_skips else {}
        new_failures = failure_messages(failures).keys() - skips.keys()
        is_unfinished = bool(self._has_begun or new_failures or writer.attempt or pending)
        is_unfinished |= writer.base.version is None
        self._add_entry(finished=not is_unfinished)
        if is_unfinished:
            others = pending["failures"] if pending and pending != writer.base.pending else {}
            writer.begin(self._manifest | {"failures": others | failure_messages(failures)})
        else:
            refresh_copies(self._folder, [self.entry], index=False)
        self._checks.save()
        ranks.report(writer, share, self._dataset, failures, self.entry)
        work = ranks.work_of_all(writer, self._settings, self._dataset)
        if not work and self._recovered and self._settings.allow_skips:
            work = ranks.recovered_work(writer, self._dataset, failures, self._recovered)
        if work:
            known = pending["runs"] if pending else []
            self._valid, self._manifest = work.valid, with_runs(self._manifest, known + work.runs)
            return self._end(work.failures)
        if writer.is_overtaken:
            raise Overtaken
        return []

    def _end(self, failures: list[Failure]) -> list[Failure]:
        """Commit a version, or return the failures that prevent it."""
        manifest, dataset = self._manifest, self._dataset
        manifest["failures"] = failure_messages(failures)
        record_unread(manifest, dataset, self._valid.described())
        if order := self._settings.action_order:
            manifest["action_orders"] = {piece.layout: order for piece in self._valid.described()}
        self.unskippable = self._find_unskippable(failures)
        if blocking := self.unskippable.failures if self._settings.allow_skips else failures:
            self._add_entry(finished=False)
            self._writer.begin(self._manifest)
            self._has_begun = True
            return blocking
        self._drop_stale_rows(failures)
        declared, relabel = manifest["label_fields"], partial(present_labels, dataset)
        columns = self._writer.widen(declared)
        manifest["label_fields"] = self._writer.narrow(declared, columns, relabel)
        self._writer.merge(full_shard(manifest["fields"]))
        self._add_entry(finished=True)
        self._writer.commit(self._manifest, dataset.by_path.table, not self._drops_rows)
        return []

    def _add_entry(self, finished: bool) -> None:
        """Put this run last among the manifest's."""
        self.entry = {"id": self._id, "finished": finished} | self._record.to_json()
        self._manifest = with_last_run(self._manifest, self.entry)

    def _find_unskippable(self, failures: list[Failure]) -> Unskippable:
        if not failures:
            return Unskippable([], "")
        source, inputs = self._dataset.source, self._dataset.by_path
        if source is not None and not source_exists(str(source)):
            return Unskippable(failures, "leave out a source that has gone")
        if not np.delete(self._valid.paths_with_rows(), self._failed_whole(failures)).any():
            return Unskippable(failures, "leave no rows")
        # A transient failure must not cost stored rows, unless they are to be pruned.
        transient = [failure for failure in failures if failure.is_transient]
        stored, failing = set(), {failure.path for failure in transient}
        for shard in self._writer.shards if transient else ():
            paths = self._writer.open(shard).pieces()["path"]
            # A broken link to a folder is listed in the place of that folder's files.
            folders = (str(folder) for path in paths for folder in PurePosixPath(path).parents)
            stored |= failing.intersection(chain(paths, folders))
        costly = [
            failure
            for failure in transient
            if failure.path in stored
            and not (self._settings.prune and inputs[failure.path].file.is_missing)
        ]
        return Unskippable(costly, "lose stored rows")

    def _drop_stale_rows(self, failures: list[Failure]) -> None:
        valid, inputs = self._valid, self._dataset.by_path
        gone = valid.read(lambda state: state.owners < 0)
        self._record.inputs_dropped = len({piece.path for *_, piece in gone})
        has_failed = np.zeros(len(inputs), bool)
        has_failed[self._failed_whole(failures)] = True
        revisions = (
            Revision(shard, state.is_valid & ~has_failed[state.owners], state.changes)
            for shard, state in valid.shards.items()
        )

        self._writer.revise(revisions, partial(present_labels, self._dataset))
        valid.shards.clear()  # now out of date, and the index needs the memory

    def _failed_whole(self, failures: list[Failure]) -> Int64s:
        """Return the numbers of the paths that failed with all their rows."""
        paths = {failure.path for failure in failures if failure.row is None}
        numbers = self._dataset.by_path.table.numbers(paths)
        return numbers[numbers >= 0]
