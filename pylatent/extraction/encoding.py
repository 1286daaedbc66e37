"""The part of a run that encodes: a sample for the self-check, the job, and its progress."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import numpy as np

from ..common.interrupts import STORING_SECONDS, raising_on_sigterm
from ..common.messages import counted, log
from ..common.progress import progress_bar, status
from ..common.ranks import Rank
from ..common.rows import Arrays
from ..common.tensors import CPU
from ..common.threads import call_on_one_core
from ..datasets import Dataset
from ..errors import PylatentError, failed
from ..images.fit import Frames
from ..models import Model
from ..models.inference.native import is_small_vae
from ..models.inference.reference import Reference
from ..store.shard import Destination, Pieces
from .distributed import launch
from .encoders import Checked, DeviceSpec
from .encoders.self_check import SAMPLE_FRAMES, finite_rows
from .job import Job, LabelHasher, UnitResult, failure_messages
from .options.augment import Views
from .options.settings import Settings
from .pipeline import POLL_SECONDS
from .plan import Plan, Rest, Task, plan_work
from .read import sample_frames
from .resume.valid import ValidPieces
from .run_record import RunRecord

# How long a run that has stopped waits for its device to be set free. A long batch ends unwatched.
_CLOSING_SECONDS = 2.0


def find_sample(
    plan: Plan, dataset: Dataset, valid: ValidPieces, model: Model, settings: Settings
) -> Frames:
    """Return frames for the self-check. Raise if the store would end up with no rows."""
    count = SAMPLE_FRAMES
    # A model of small batches is a large one, which may take a CPU seconds for each frame.
    if set(settings.devices) == {"cpu"} and model.batch_size_on(CPU) < count:
        count = 2 if settings.precision == "fp32" else 4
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
    records_crops: bool,
) -> Job:
    """Encode the sample with the plain model, and return all that workers need."""
    encode = partial(reference.latents, sample, dataset.max_value)
    expected = call_on_one_core(encode) if is_small_vae(model) else encode()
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
        cameras=dataset.cameras,
        hash_labels=LabelHasher(dataset),
        is_remote=any(source.file.is_remote for source in dataset.inputs),
        streamed_inputs=sum(source.can_stream for source in dataset.inputs),
        sample=sample,
        expected=expected,
        varying_axes=_varying_axes(model, reference, expected),
        records_crops=records_crops,
    )


def _varying_axes(model: Model, reference: Reference, expected: Arrays) -> dict[str, list[int]]:
    """Find the axes of each output whose length depends on an image's bucket."""
    if not (small := model.input.small_bucket()):
        return {}
    others = reference.latents(np.zeros((1, *small.shape), np.uint8), 255.0)
    return {
        name: np.flatnonzero(np.not_equal(values.shape[1:], others[name].shape[1:])).tolist()
        for name, values in expected.items()
    }


class Encoding:
    """Encodes a plan, shows its progress and records it. It is the pipeline's `Listener`.

    `begin` is called once an encoder works, before any shard is written, and `add_shard` with the
    name and the pieces of each shard that is stored. Both run on the work's thread, one call at a
    time, and never after `run` has ended.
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
        self._stop, self._is_stored = threading.Event(), threading.Event()
        self._reporting = threading.Lock()
        self._has_ended = False

    def run(self, new_job: Callable[[], Job], plan: Plan, has_episodes: bool) -> None:
        """Make the job, and return when each task of the plan is stored or has failed.

        On Ctrl-C or SIGTERM, store what is encoded and then raise KeyboardInterrupt.
        """
        try:
            with raising_on_sigterm(), self._display as display:
                display.enter_context(status("Checking the encoder", self._quiet))
                job = new_job()
                self._total = _Total(job.frames_per_row)
                unit = "views" if job.views else "frames" if has_episodes else "images"
                self._bar = progress_bar("Encoding", self._total.frames, unit, self._quiet)
                self._launch(job, plan.tasks)
        except (KeyboardInterrupt, SystemExit):
            log.warning("Stopped after storing %s.", counted(self._record.frames, "row"))
            raise

    def _launch(self, job: Job, tasks: list[Task]) -> None:
        """Do the work on another thread, so that a signal's exception never breaks into it."""
        errors, has_returned = list[BaseException](), threading.Event()

        def work() -> None:
            try:
                launch(job, tasks, self, self._stop)
            except BaseException as error:
                errors.append(error)
            self._is_stored.set()
            has_returned.set()

        try:
            threading.Thread(target=work, name="pylatent-encoding").start()
            while not has_returned.wait(POLL_SECONDS):  # a signal need not wake this thread
                pass
        except BaseException:
            self._stop.set()
            if self._record.checks:  # or else nothing is encoded, and the set-up may take minutes
                self._is_stored.wait(STORING_SECONDS + 1)
            has_returned.wait(_CLOSING_SECONDS)
            for error in errors:
                log.warning("%s", error)
            raise
        finally:
            self._has_ended = True
            with self._reporting:  # a call that has begun must end first
                pass
        if errors:
            raise errors.pop()

    def planned(self, tasks: list[Task]) -> None:
        """Give the progress bar its total."""
        self._total.expect(tasks)

    def ready(self, device: DeviceSpec, checked: Checked) -> None:
        """Start changing the store, now that an encoder works."""
        with self._reporting:
            if self._has_ended:
                return
            if not self._record.checks:  # only now, so that the set-up is not in the bar's rate
                self._display.close()
                self._advance = self._display.enter_context(self._bar)
            self._record.add_check(device, checked)
            self._begin()

    def counted(self, unit: int, later: int, rows: int) -> None:
        """Improve the progress bar's total."""
        self._total.counts.append(rows)

    def advanced(self, frames: int) -> None:
        """Move the progress bar."""
        if not self._has_ended:
            self._advance(frames)

    def done(self, rest: Rest, result: UnitResult, seconds: dict[str, float]) -> None:
        """Take in a shard."""
        with self._reporting:
            if self._has_ended:
                return
            self._record.add(result, seconds)
            for shard, pieces in result.shards.items():
                self._add_shard(shard, pieces)

    def stopped(self) -> None:
        """Let the interrupted run end."""
        self._is_stored.set()


class _Total:
    """The frames to encode. Tasks that are not counted yet are taken to be like those that are."""

    def __init__(self, frames_per_row: int) -> None:
        self._frames_per_row = frames_per_row
        self._known = self._uncounted = 0
        self.counts: list[int] = []

    def expect(self, tasks: list[Task]) -> None:
        self._known = sum(task.rows for task in tasks)
        self._uncounted = sum(not task.is_counted for task in tasks)

    def frames(self) -> int | None:
        if self._uncounted and not self.counts:
            return None
        estimate = sum(self.counts) * self._uncounted // max(len(self.counts), 1)
        return (self._known + estimate) * self._frames_per_row
