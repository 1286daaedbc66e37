"""The write stage: a unit's good rows become a shard, and the others become failures."""

import json
from bisect import bisect_left
from collections.abc import Iterator

import numpy as np

from ..common.accounting import MORE_FRAMES, tally_of
from ..common.ragged import are_finite
from ..common.rows import Arrays, Int64s, Kind
from ..datasets import Input
from ..datasets.gather import row_error
from ..errors import PylatentError
from ..images.fit import Fitting
from ..io.files import Stamp
from ..store.manifest import CROP_COLUMNS
from ..store.shard import (
    Part,
    Piece,
    Pieces,
    as_columns,
    count_rows,
    join_columns,
    slice_columns,
    write_shard,
)
from .job import Failure, Job, UnitResult, unread_text
from .plan import Task
from .units import EncodedUnit, TaskData

# What the pieces of all image files have in common: each is the one row of its input.
_IMAGE_FILE = as_columns([Piece("", "", Kind.FILES, 0, 1, 1, 0, 0, 0, 0, 0, "")])


def write_unit(job: Job, unit: EncodedUnit) -> UnitResult:
    """Write a unit's shard, unless all of it has failed."""
    errors = _non_finite_errors(job, unit) | unit.row_errors
    bad_rows, animated = sorted(errors), sorted(unit.animated)
    parts: list[Part] = []
    failures: list[Failure] = []
    for position, (task, outcome) in enumerate(zip(unit.tasks, unit.outcomes, strict=True)):
        first, stop = unit.starts[position : position + 2]
        shift = task.start - first  # from the unit's row numbers to the input's
        bad = [row + shift for row in _between(bad_rows, first, stop)]
        if isinstance(outcome, PylatentError):
            each = range(task.start, task.stop) if task.input.kind == Kind.FILES else [None]
            failures += [Failure.of(task.input, outcome, row) for row in each]
        elif bad and task.input.kind == Kind.EPISODE:
            failures.append(Failure.of(task.input, errors[bad[0] - shift]))
        else:
            failures += [Failure.of(task.input, errors[row - shift], row) for row in bad]
            if not bad or len(bad) < task.rows:
                with_frames = [row + shift for row in _between(animated, first, stop)]
                parts.append(_good_part(job, unit, position, outcome, bad, with_frames))
    if not parts:
        return UnitResult({}, failures, 0)
    overflows = len(unit.overflowed - errors.keys())
    shard, pieces = write_shard(
        job.destination, _with_episodes_joined(parts) if job.streamed_inputs else parts
    )
    return UnitResult({shard: pieces}, failures, count_rows(pieces), overflows)


def _with_episodes_joined(parts: list[Part]) -> list[Part]:
    """Make one piece of the blocks of a video that follow each other."""
    runs: list[list[Part]] = []
    for part in parts:
        last, own = runs[-1][-1].pieces if runs else {}, part.pieces
        if not (last and (last["path"][0], last["stop"][0]) == (own["path"][0], own["start"][0])):
            runs.append([])
        runs[-1].append(part)
    return [
        run[0]._replace(
            pieces=run[0].pieces | {key: run[-1].pieces[key] for key in ("stop", "input_rows")},
            latents=join_columns([part.latents for part in run]),
            labels=join_columns([part.labels for part in run]),
        )
        for run in runs
    ]


def _between(rows: list[int], start: int, stop: int) -> list[int]:
    return rows[bisect_left(rows, start) : bisect_left(rows, stop)]


def _non_finite_errors(job: Job, unit: EncodedUnit) -> dict[int, PylatentError]:
    remedy = "Check the image and the model's weights."
    if job.settings.store_dtype == "float16":
        remedy = "Use a higher `store_dtype`, or check the model's weights."
    errors = {}
    for name, values in reversed(unit.latents.items()):
        for row in np.flatnonzero(~are_finite(values)).tolist():
            position = bisect_left(unit.starts, row + 1) - 1
            task = unit.tasks[position]
            errors[row] = row_error(
                task.input,
                task.start + row - unit.starts[position],
                f"gives NaN or infinity in {name}. {remedy}",
            )
    return errors


def _good_part(
    job: Job, unit: EncodedUnit, position: int, data: TaskData, bad: list[int], animated: list[int]
) -> Part:
    """Return a task without its bad rows. Those and the animated ones are rows of its input."""
    task, (piece, labels, names, side_arrays, hashes) = unit.tasks[position], data
    rows = slice(*unit.starts[position : position + 2])
    latents = job.as_stored(slice_columns(unit.latents, rows))
    good = np.delete(np.arange(task.rows), np.array(bad) - task.start) if bad else slice(None)
    if piece:
        if animated:
            piece = piece._replace(unread=_with_more_frames(piece.unread, task.input, animated))
        pieces = as_columns(list(_split_around(piece, bad)) if bad else [piece])
    else:
        pieces = slice_columns(_file_pieces(task, hashes, unit.versions[rows], animated), good)
    names = np.array(names, object)[good].tolist() if names and bad else names
    latents, labels = slice_columns(latents, good), slice_columns(labels, good)
    if job.records_crops:
        labels |= _crop_columns(job.fitting, unit.original_sizes[rows][good])
    return Part(pieces, latents, labels, names, {0: side_arrays})


def _crop_columns(fitting: Fitting, sizes: Int64s) -> Arrays:
    distinct, places = np.unique(sizes, axis=0, return_inverse=True)
    corners = np.array([fitting.crop_top_left(*size) for size in distinct.tolist()], np.int64)
    return dict(zip(CROP_COLUMNS, (sizes, corners.reshape(-1, 2)[places.ravel()]), strict=True))


def _file_pieces(task: Task, hashes: Int64s, versions: Int64s, animated: list[int]) -> Pieces:
    """Return a piece for each of a task's image files."""
    source, rows = task.input, slice(task.start, task.stop)
    pieces = {name: values.repeat(task.rows) for name, values in _IMAGE_FILE.items()}
    pieces |= zip((*Stamp._fields, "content_hash"), versions.T, strict=True)
    pieces["path"][:], pieces["labels_hash"] = source.paths[rows], hashes
    for row in animated:
        pieces["unread"][row - task.start] = _with_more_frames("", source, [row])
    return pieces


def _with_more_frames(unread: str, source: Input, rows: list[int]) -> str:
    """Add animated rows to what a piece holds unread."""
    more = tally_of(MORE_FRAMES, source.ids(np.array(rows)))
    return unread_text(json.loads(unread or "{}") | more)


def _split_around(piece: Piece, bad: list[int]) -> Iterator[Piece]:
    starts, stops = [piece.start, *(row + 1 for row in bad)], [*bad, piece.stop]
    for start, stop in zip(starts, stops, strict=True):
        if start < stop:
            yield piece._replace(start=start, stop=stop)
            piece = piece._replace(unread="")  # or it would be counted again
