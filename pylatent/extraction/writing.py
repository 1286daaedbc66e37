"""The write stage: a unit's good rows become a shard, and the others failures."""

from collections.abc import Iterator

import numpy as np

from ..common.rows import Arrays
from ..store.shard import Part, cut, write_shard
from .job import Failure, Job, Outcome
from .reading import Reading


def write_unit(job: Job, readings: list[Reading], batches: list[Arrays]) -> Outcome:
    rows = sum(reading.rows for reading in readings)
    latents = {}
    for name, field in job.fields.items():
        values = np.concatenate([job.expected[name][:0], *(batch[name] for batch in batches)])
        with np.errstate(over="ignore"):
            latents[name] = values.astype(field["dtype"], copy=False).reshape(rows, *field["shape"])
    not_finite = _not_finite(latents)
    parts: list[Part] = []
    failures: list[Failure] = []
    first = 0
    for task, count, outcome, bad_rows in readings:
        one, start = task.input, task.start
        own, first = range(first, first + count), first + count
        if isinstance(outcome, Failure):
            failures.append(outcome)
            continue
        for row in (row for row in own if row in not_finite) if not_finite else ():
            frame = start + row - own.start
            where = "" if one.is_single else f" frame {frame}"
            bad_rows.setdefault(frame, f"{one.file}:{where} {_advice(job, not_finite[row])}")
        part = outcome._replace(latents=cut(latents, slice(own.start, own.stop)))
        if not bad_rows:
            parts.append(part)
        elif one.is_episode or one.is_single:
            failures.append(Failure(one.path, None, bad_rows[min(bad_rows)]))
        else:
            failures += [Failure(one.path, row, bad_rows[row]) for row in sorted(bad_rows)]
            parts += _around(part, sorted(bad_rows))
    if not parts:
        return Outcome({}, failures, 0)
    pieces = [part.piece for part in parts]
    shard = write_shard(job.folder, job.recipe_hash, parts)
    return Outcome({shard: pieces}, failures, sum(piece.rows for piece in pieces))


def _not_finite(latents: Arrays) -> dict[int, str]:
    """The field at fault, by row."""
    found: dict[int, str] = {}
    for name, values in reversed(latents.items()):
        finite = np.isfinite(values).all(axis=tuple(range(1, values.ndim)))
        found |= dict.fromkeys(np.flatnonzero(~finite).tolist(), name)
    return found


def _advice(job: Job, field: str) -> str:
    wider = (
        "`precision` or `store_dtype`" if job.settings.store_dtype == "float16" else "`precision`"
    )
    return f"gives NaN or infinity in {field}. Use a higher {wider}, or check the model's weights."


def _around(part: Part, bad_rows: list[int]) -> Iterator[Part]:
    piece, unread = part.piece, part.piece.unread
    starts, stops = [piece.start, *(row + 1 for row in bad_rows)], [*bad_rows, piece.stop]
    for start, stop in zip(starts, stops, strict=True):
        if start < stop:
            rows = slice(start - piece.start, stop - piece.start)
            yield Part(
                piece._replace(start=start, stop=stop, unread=unread),
                cut(part.latents, rows),
                cut(part.labels, rows),
                part.names[rows],
                {},
            )
            unread = ""  # or it would be counted again
