"""Whether a model suits an image's bucket. Before the run it was tried on only two shapes."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator

from ..common.rows import Arrays
from ..datasets.gather import row_error
from ..errors import PylatentError
from .batching import Batch
from .job import Job


def checking_sizes(job: Job, batches: Iterable[Batch]) -> Iterator[Batch]:
    """Pass the batches on, and try the plain model on each bucket that is narrower than those two.

    That comes before encoding, since a failure on a GPU also stops the batches around it.
    """
    model, spec, seen = job.model, job.model.input, set[tuple[int, ...]]()
    tried = spec.small_bucket()
    for batch in batches:
        if tried and batch.frames and (size := batch.frames[0].shape[1:3]) not in seen:
            seen.add(size)
            if min(size) < min(tried.height, spec.height, spec.width):
                rule = spec.fitting.at_full_size().overridden(size=size)
                reason = model.size_problem(spec.with_fitting(rule))
                if reason and not model.size_problem(tried):  # or else it runs only on a GPU
                    remedy = "Raise `bucket_step` or `min_side`, or `exclude` such images."
                    raise _error(job, batch, f"does not suit the model ({reason}). {remedy}")
        yield batch


def check_shapes(job: Job, batch: Batch, latents: Arrays) -> None:
    """Raise unless the latents vary only in the axes that the store's fields leave open."""
    for name, values in latents.items():
        found, full = values.shape[1:], job.expected[name].shape[1:]
        fixed = set(range(len(full))) - set(job.varying_axes[name])
        if len(found) != len(full) or any(found[axis] != full[axis] for axis in fixed):
            problem = f"gives {name} the shape {found}, which does not follow from {full} at the "
            remedy = "Set `bucket_step` to a multiple of the model's stride, or use another `fit`."
            raise _error(job, batch, f"{problem}full size. {remedy}")


def _error(job: Job, batch: Batch, problem: str) -> PylatentError:
    row, tasks = int(batch.numbers[0]) // job.frames_per_row, batch.unit.tasks
    entry = tasks[bisect_right(tasks, row, key=lambda entry: entry.first) - 1]
    height, width = batch.frames[0].shape[1:3]
    in_input = entry.task.start + row - entry.first
    return row_error(entry.task.input, in_input, f"its bucket of {height}x{width} {problem}")
