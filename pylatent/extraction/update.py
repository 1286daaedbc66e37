"""One run: bring a store up to date with its source."""

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from ..common.messages import notes_log
from ..common.progress import progress_bar
from ..common.tensors import CPU
from ..datasets import Dataset
from ..errors import PylatentError, failed
from ..images.fit import Frames
from ..models import Model
from ..store.lock import StoreLock, in_use
from ..store.manifest import Manifest, is_intact, json_hash, read_manifest, write_manifest
from ..store.writer import StoreWriter, existing_manifest
from . import finish, migration, resume
from .distributed.launch import launch
from .distributed.shares import Share
from .job import Failure, Job, Labelling, Outcome
from .plan import Plan, missing_work
from .pruning import refuse_to_drop_rows
from .record import Run, renumbering_notes
from .self_check import SAMPLE_FRAMES, Checked, plain_latents, sample_frames
from .settings import Settings
from .views import Views

_RUNS_KEPT = 256


class Update:
    """Every refusal comes before the store is changed, and no row is dropped before the end."""

    def __init__(
        self, folder: Path, dataset: Dataset, settings: Settings, wanted: Manifest
    ) -> None:
        self._folder, self._dataset, self._settings = folder, dataset, settings
        self._manifest = wanted
        self._writer = StoreWriter(folder, json_hash(wanted["recipe"]))
        self._lock = StoreLock(folder, shared=settings.share.ranks > 1)
        self._advance: Callable[[int], None]
        self._begun = False
        self._was_complete = False
        self.run = Run(settings)
        self.refused: list[Failure] = []  # what this process fails with

    def perform(self, model: Model, views: Views | None, quiet: bool) -> None:
        with self._lock, ExitStack() as bar:
            self._standing = self._survey(model)
            self._fitting = self._dataset.fitting
            plan = self._plan(self._settings.share)
            self.run.failures += plan.failures
            count = min(SAMPLE_FRAMES, model.batch_size_on(CPU))
            sample = sample_frames((task.input for task in plan.tasks), self._fitting, count)
            if sample is None:
                self._check_something_is_readable()
                sample = np.zeros((1, *model.input.shape), self._dataset.dtype)
            if plan.tasks or not self._manifest["fields"]:
                job = self._job(model, views, sample)
                frames = plan.frames * job.frames_per_row
                self._advance = bar.enter_context(progress_bar("Encoding", frames, "frames", quiet))
                launch(job, plan.tasks, self)
            if not self._is_up_to_date(plan):
                self._begin()
            bar.close()
            self._end()
            if self.refused:
                self._lock.outlast_other_ranks()  # torchrun ends them all when one fails

    def ready(self, checked: Checked) -> None:
        self.run.checks.append(checked)
        self._begin()

    def advanced(self, frames: int) -> None:
        self._advance(frames)

    def done(self, number: int, outcome: Outcome, seconds: dict[str, float]) -> None:
        self.run.add(outcome, seconds)
        self._writer.shards |= outcome.shards
        for shard, pieces in outcome.shards.items():
            self._standing |= {(shard, piece): piece for piece in pieces}

    def _survey(self, model: Model) -> resume.Standing:
        settings, alone = self._settings, self._lock.alone
        # A rank cannot tell an old store from the others' work, so it keeps all that fits.
        if settings.overwrite and settings.share.ranks == 1:
            return {}
        previous = existing_manifest(self._folder)
        if previous and not is_intact(previous):
            previous = None  # as if it were lost: the shards tell what they are
        manifest, dataset = self._as_stored(previous)
        writer = StoreWriter(self._folder, json_hash(manifest["recipe"]))
        writer.read_shards(checksums=alone)
        try:
            standing = resume.survey(writer, previous, manifest, dataset, model)
            if not alone and previous and previous["source"] != manifest["source"]:
                raise resume.OtherStore
        except resume.OtherStore:
            if not alone:
                raise in_use(self._folder) from None
            if not settings.overwrite:
                raise
            return {}
        if not (settings.prune or settings.overwrite):
            refuse_to_drop_rows(self._folder, dataset, writer.shards, standing)
        notes = []
        if dataset.is_encoded and migration.drops_alpha(manifest["recipe"]):
            notes.append(migration.ALPHA_NOTE)
        if previous:
            self._was_complete = previous["complete"]
            manifest["fields"], manifest["runs"] = previous["fields"], previous["runs"]
            manifest["shares"] = previous["shares"] if settings.share.ranks > 1 else {}
            manifest["action_orders"] = previous.get("action_orders", {})
            notes += renumbering_notes(previous, manifest)
        for note in notes:
            notes_log.warning("%s: %s", self._folder, note)
        manifest["notes"] = manifest["notes"] + notes
        self._manifest, self._dataset, self._writer = manifest, dataset, writer
        return standing

    def _as_stored(self, previous: Manifest | None) -> tuple[Manifest, Dataset]:
        """Return the manifest and dataset that carry on a store begun in format version 1."""
        manifest, dataset = self._manifest.copy(), self._dataset
        stored = previous["recipe"] if previous else migration.lost_recipe(self._folder, manifest)
        if stored is None:
            return manifest, dataset
        is_free = "background" not in dataset.asked_fitting and not self._settings.overwrite
        if dataset.is_encoded and migration.drops_alpha(stored) and is_free:
            dataset = dataset.fitted_to(dataclasses.replace(dataset.fitting, background="none"))
            manifest["recipe"] = migration.with_background(manifest["recipe"], "none")
        old, new = (
            migration.comparable(r, dataset.is_encoded) for r in (stored, manifest["recipe"])
        )
        if old == new:
            manifest["recipe"] = stored
        return manifest, dataset

    def _plan(self, share: Share) -> Plan:
        return missing_work(self._dataset, self._fitting, self._standing.values(), share)

    def _job(self, model: Model, views: Views | None, sample: Frames) -> Job:
        dataset = self._dataset
        expected = plain_latents(model, sample, dataset.max_value)
        if taken := [name for name in expected if "/" in name or name in dataset.label_columns]:
            raise PylatentError(
                f"the model's output {taken[0]!r} cannot be a field of this store. "
                "Give it a name that has no slash and is not one of the labels'."
            )
        job = Job(
            self._folder.absolute(), self._writer.recipe_hash, model, self._settings, self._fitting,
            dataset.max_value, views, Labelling(dataset), sample, expected,
        )  # fmt: skip
        self._manifest["fields"] = job.fields
        return job

    def _check_something_is_readable(self) -> None:
        if any(piece.rows for piece in self._standing.values()):
            return
        tasks, failures = self._plan(Share())
        for one in (task.input for task in tasks if task.stop):
            try:
                with one.open(self._fitting) as read:
                    read(0, 1)
                return
            except PylatentError as error:
                failures.append(Failure.of(one, error))
                if sample_frames([one], self._fitting, SAMPLE_FRAMES) is not None:
                    return
        nothing = f"{self._dataset.source or 'the source'}: holds no frames. Name another source."
        raise failed(finish.listed(failures)) if failures else PylatentError(nothing)

    def _is_up_to_date(self, plan: Plan) -> bool:
        """Then the store is never marked unfinished, whatever befalls this run."""
        pieces = ((shard, piece) for shard, some in self._writer.shards.items() for piece in some)
        return (
            self._was_complete
            and self._settings.share.ranks == 1
            and not (plan.tasks or plan.failures)
            and all(self._standing.get(key) == key[1] for key in pieces)
        )

    def _begin(self) -> None:
        if self._begun:
            return
        if self._lock.alone:
            self._writer.begin(self._manifest)
            self._lock.admit_ranks()
        self._begun = True
        self.run.seconds["prepare"] = self.run.elapsed

    def _refused(self, standing: resume.Standing, failures: list[Failure]) -> list[Failure]:
        """The failures that keep the store unfinished."""
        source = self._dataset.source
        vanished = source is not None and not source.exists()
        if self._settings.allow_skips and not vanished and finish.has_rows(standing, failures):
            inputs = {one.path: one for one in self._dataset.inputs} if failures else {}
            pruned = {
                f.path for f in failures if self._settings.prune and inputs[f.path].is_missing
            }
            return finish.unskippable(self._writer, pruned, failures)
        return failures

    def _end(self) -> None:
        manifest, dataset, share = self._manifest, self._dataset, self._settings.share
        work: tuple[resume.Standing, list[Failure]] | None = self._standing, self.run.failures
        if share.ranks > 1:
            self._lock.take_turn()
            manifest, work = read_manifest(self._folder), None
            if manifest["recipe"] != self._manifest["recipe"]:
                raise in_use(self._folder)
            finish.note_share(manifest, share, dataset, self.run.failures)
            if self._lock.alone:
                work = finish.work_of_all_ranks(self._writer, manifest, dataset, self._fitting)
        if work:
            manifest["failures"] = finish.listed(work[1])
            finish.account(manifest, dataset, work[0].values())
            if order := self._settings.action_order:
                manifest["action_orders"] = {piece.layout: order for piece in work[0].values()}
        else:
            manifest["failures"] |= finish.listed(self.run.failures)
        self.refused = self._refused(*work) if work else []
        whole = work is not None and not self.refused
        if not self._settings.allow_skips:
            self.refused = self.run.failures  # a rank answers for its own share alone
        if work and whole:
            self.run.inputs_dropped = finish.drop_what_is_stale(self._writer, dataset, *work)
        manifest["runs"] = [*manifest["runs"], self.run.record()][-_RUNS_KEPT:]
        if whole:
            self._writer.finish(manifest, (one.path for one in dataset.inputs))
        else:
            write_manifest(self._folder, manifest)
