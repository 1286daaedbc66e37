"""The part of a run that encodes: a sample for the self-check, the job, and its progress."""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from ..common.progress import progress_bar, status
from ..common.ranks import Rank
from ..common.tensors import CPU
from ..datasets import Dataset
from ..errors import PylatentError, failed
from ..images.fit import Frames
from ..models import Model
from ..models.inference.reference import Reference
from ..store.shard import Destination, Pieces
from .augment import Views
from .distributed import launch
from .encoders import Checked, DeviceSpec
from .encoders.self_check import SAMPLE_FRAMES, finite_rows
from .job import Job, LabelHasher, UnitResult, failure_messages
from .plan import Plan, plan_work
from .read import sample_frames
from .resume.valid import ValidPieces
from .run_record import RunRecord
from .settings import Settings


def find_sample(
    plan: Plan, dataset: Dataset, valid: ValidPieces, model: Model, settings: Settings
) -> Frames:
    """Return frames for the self-check. Raise if the store would end up with no rows."""
    count = SAMPLE_FRAMES
    if set(settings.devices) == {"cpu"}:  # where a large model takes seconds for each
        fewest = 2 if settings.precision == "fp32" else 4
        count = min(max(model.batch_size_on(CPU), fewest), count)
    sample, failures = sample_frames(plan, dataset.fitting, count)
    if sample is not None:
        return sample
    if not valid.paths_with_rows().any():
        if settings.share.world_size > 1:  # other ranks' shares may have rows
            sample, failures = sample_frames(plan_work(dataset, valid, Rank()), dataset.fitting, 1)
        if sample is None:
            nothing = f"{dataset.source or 'the source'}: holds no frames. Name another source."
            raise failed(failure_messages(failures)) if failures else PylatentError(nothing)
    return np.zeros((1, *model.input.shape), dataset.dtype)


def make_job(
    destination: Destination,
    dataset: Dataset,
    model: Model,
    reference: Reference,
    views: Views | None,
    settings: Settings,
    sample: Frames,
) -> Job:
    """Encode the sample with the plain model, and return all that workers need."""
    expected = reference.latents(sample, dataset.max_value)
    if not finite_rows(expected).any():  # then nothing would be checked
        noise = np.random.default_rng(0).uniform(0, dataset.max_value, sample.shape)
        sample = noise.round().astype(sample.dtype)
        expected = reference.latents(sample, dataset.max_value)
    if taken := [name for name in expected if "/" in name or name in dataset.label_columns]:
        raise PylatentError(
            f"the model's output {taken[0]!r} cannot be a field of this store. "
            "Give it a name that has no slash and is not one of the labels'."
        )
    return Job(
        destination=destination,
        model=model,
        settings=settings,
        fitting=dataset.fitting,
        max_value=dataset.max_value,
        views=views,
        hash_labels=LabelHasher(dataset),
        sample=sample,
        expected=expected,
    )


class Encoding:
    """Encodes a plan, shows its progress and records it. It is the pipeline's `Listener`.

    `begin` is called once an encoder works, before any shard is written, and `add_shard` with the
    name and the pieces of each shard that is stored.
    """

    def __init__(
        self,
        record: RunRecord,
        begin: Callable[[], None],
        add_shard: Callable[[str, Pieces], None],
        quiet: bool,
    ) -> None:
        self._record, self._begin, self._add_shard, self._quiet = record, begin, add_shard, quiet
        self._display = ExitStack()  # holds a status, and then `_bar`
        self._advance: Callable[[int], None] = lambda frames: None

    def run(self, new_job: Callable[[], Job], plan: Plan, has_episodes: bool) -> None:
        """Make the job, and return when each task of the plan is stored or has failed."""
        with self._display as display:
            display.enter_context(status("Checking the encoder", self._quiet))
            job = new_job()
            frames = sum(task.rows for task in plan.tasks) * job.frames_per_row
            unit = "views" if job.views else "frames" if has_episodes else "images"
            self._bar = progress_bar("Encoding", frames, unit, self._quiet)
            launch(job, plan.tasks, self)

    def ready(self, device: DeviceSpec, checked: Checked) -> None:
        """Start changing the store, now that an encoder works."""
        if not self._record.checks:  # only now, so that the set-up is not in the bar's rate
            self._display.close()
            self._advance = self._display.enter_context(self._bar)
        self._record.add_check(device, checked)
        self._begin()

    def advanced(self, frames: int) -> None:
        """Move the progress bar."""
        self._advance(frames)

    def done(self, number: int, result: UnitResult, seconds: dict[str, float]) -> None:
        """Take in a unit's shard."""
        self._record.add(result, seconds)
        for shard, pieces in result.shards.items():
            self._add_shard(shard, pieces)
