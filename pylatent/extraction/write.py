"""The write stage: a unit's good rows become a shard, and the others become failures."""

import json
from bisect import bisect_left
from collections.abc import Iterator

import numpy as np

from ..common.accounting import MORE_FRAMES, tally_of
from ..common.rows import Arrays, Int64s, Kind
from ..datasets.gather import row_error
from ..errors import PylatentError
from ..store.shard import Part, Piece, slice_columns, write_shard
from .job import Failure, Job, UnitResult, unread_text
from .plan import Task
from .read import OpenUnit, TaskData


def write_unit(job: Job, unit: OpenUnit) -> UnitResult:
    """Write the shard of a unit whose rows have all been encoded or have failed."""
    errors = _non_finite_errors(job, unit) | unit.row_errors
    bad_rows, animated = sorted(errors), sorted(unit.animated)
    parts: list[Part] = []
    failures: list[Failure] = []
    for position, task in enumerate(unit.tasks):
        first, stop = unit.starts[position : position + 2]
        shift = task.start - first  # from the unit's row numbers to the input's
        bad = [row + shift for row in _between(bad_rows, first, stop)]
        if error := unit.task_errors.get(position):
            each = range(task.start, task.stop) if task.input.kind == Kind.FILES else [None]
            failures += [Failure.of(task.input, error, row) for row in each]
        elif bad and task.input.kind == Kind.EPISODE:
            failures.append(Failure.of(task.input, errors[bad[0] - shift]))
        else:
            failures += [Failure.of(task.input, errors[row - shift], row) for row in bad]
            data = unit.data[position]
            own = _pieces_by_row(job, task, data, unit.versions[first:stop])
            _note_animations(task, own, [row + shift for row in _between(animated, first, stop)])
            latents = slice_columns(unit.latents, slice(first, stop))
            parts += _good_part(task, data, own, latents, bad)
    if not parts:
        return UnitResult({}, failures, 0)
    pieces = [piece for part in parts for piece in part.pieces]
    shard = write_shard(job.folder, job.recipe_hash, parts)
    return UnitResult({shard: pieces}, failures, sum(piece.rows for piece in pieces))


def _between(rows: list[int], start: int, stop: int) -> list[int]:
    return rows[bisect_left(rows, start) : bisect_left(rows, stop)]


def _non_finite_errors(job: Job, unit: OpenUnit) -> dict[int, PylatentError]:
    wider = "`precision`" + " or `store_dtype`" * (job.settings.store_dtype == "float16")
    errors = {}
    for name, values in reversed(unit.latents.items()):
        is_finite = np.isfinite(values).all(axis=tuple(range(1, values.ndim)))
        for row in np.flatnonzero(~is_finite).tolist():
            position = bisect_left(unit.starts, row + 1) - 1
            task = unit.tasks[position]
            errors[row] = row_error(
                task.input,
                task.start + row - unit.starts[position],
                f"gives NaN or infinity in {name}. "
                f"Use a higher {wider}, or check the model's weights.",
            )
    return errors


def _pieces_by_row(job: Job, task: Task, data: TaskData, versions: Int64s) -> dict[int, Piece]:
    """Return a task's pieces by their first rows: one, or one for each image file."""
    if data.piece:
        return {task.start: data.piece}
    source = task.input
    return {
        row: Piece(
            path=source.paths[row],
            layout="",
            kind=Kind.FILES.value,
            start=0,
            stop=1,
            input_rows=1,
            size=size,
            mtime_ns=mtime_ns,
            ctime_inode=ctime_inode,
            content_hash=content_hash,
            labels_hash=job.hash_labels(source, row),
            unread="",
        )
        for row, (size, mtime_ns, ctime_inode, content_hash) in enumerate(
            versions.tolist(), task.start
        )
    }


def _note_animations(task: Task, pieces: dict[int, Piece], rows: list[int]) -> None:
    """Add those rows to what their pieces hold unread."""
    by_piece = {row: [row] for row in rows} if task.input.kind == Kind.FILES else {task.start: rows}
    for first, own in by_piece.items() if rows else ():
        piece = pieces[first]
        unread = json.loads(piece.unread or "{}") | tally_of(
            MORE_FRAMES, task.input.ids(np.array(own))
        )
        pieces[first] = piece._replace(unread=unread_text(unread))


def _good_part(
    task: Task, data: TaskData, by_row: dict[int, Piece], latents: Arrays, bad: list[int]
) -> list[Part]:
    pieces, labels, names = list(by_row.values()), data.labels, data.names
    if bad:
        if task.input.kind == Kind.FILES:
            pieces = [piece for row, piece in by_row.items() if row not in bad]
        else:
            pieces = list(_split_around(pieces[0], bad))
        good = np.delete(np.arange(task.rows), np.array(bad) - task.start)
        latents, labels = slice_columns(latents, good), slice_columns(labels, good)
        names = [names[row] for row in good] if names else []
    return [Part(pieces, latents, labels, names, data.side_arrays)] if pieces else []


def _split_around(piece: Piece, bad: list[int]) -> Iterator[Piece]:
    starts, stops = [piece.start, *(row + 1 for row in bad)], [*bad, piece.stop]
    for start, stop in zip(starts, stops, strict=True):
        if start < stop:
            yield piece._replace(start=start, stop=stop)
            piece = piece._replace(unread="")  # or it would be counted again
