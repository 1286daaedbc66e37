"""Splitting the work that is left into units. A unit's result is one shard."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..datasets import Dataset, Input
from ..errors import PylatentError, failed
from ..fingerprint import Stamp, stamp
from ..models import InputSpec
from ..store.shard import Piece

# A kill loses at most two units, and a unit's latents are held in memory until it is written.
UNIT_ROWS = 8192
UNIT_INPUTS = 1024
UNIT_SIDE_BYTES = 64 << 20


class Task(NamedTuple):
    """Frames [start, stop) of an input."""

    input: Input
    stamp: Stamp
    start: int
    stop: int


Unit = list[Task]


class Plan(NamedTuple):
    units: list[Unit]
    failures: dict[str, str]  # by relative path

    @property
    def frames(self) -> int:
        return sum(task.stop - task.start for unit in self.units for task in unit)


def plan_work(dataset: Dataset, spec: InputSpec, stored: Iterable[Piece]) -> Plan:
    """Reads headers only, and none of an input that is stored whole."""
    pieces: dict[str, list[Piece]] = {}
    for piece in stored:
        pieces.setdefault(piece.path, []).append(piece)
    tasks: list[Task] = []
    failures = {}
    for one in dataset.inputs:
        try:
            tasks += _tasks(one, spec, pieces.get(one.path, []))
        except PylatentError as error:
            failures[one.path] = str(error)
    plan = Plan(list(_pack(tasks)), failures)
    if not plan.frames and not any(piece.rows for some in pieces.values() for piece in some):
        nothing = PylatentError(
            f"{dataset.source}: its episodes hold no frames. Name another source."
        )
        raise failed(failures) if failures else nothing
    return plan


def _tasks(one: Input, spec: InputSpec, stored: list[Piece]) -> list[Task]:
    if stored and sum(piece.rows for piece in stored) == stored[0].input_rows:
        return []
    with one.naming_the_file():
        taken = Stamp(stored[0].size, stored[0].mtime_ns) if stored else stamp(one.file)
    rows = one.rows
    if rows == 0:
        return [Task(one, taken, 0, 0)]
    one.check(spec.fitting)
    edges = [0, *sorted(edge for piece in stored for edge in (piece.start, piece.stop)), rows]
    return [
        Task(one, taken, start, min(start + UNIT_ROWS, gap_stop))
        for gap_start, gap_stop in zip(edges[::2], edges[1::2], strict=True)
        for start in range(gap_start, gap_stop, UNIT_ROWS)
    ]


def _pack(tasks: Iterable[Task]) -> Iterator[Unit]:
    unit: Unit = []
    rows = side_bytes = 0
    for task in tasks:
        full = len(unit) == UNIT_INPUTS or side_bytes > UNIT_SIDE_BYTES
        if unit and (full or rows + task.stop - task.start > UNIT_ROWS):
            yield unit
            unit, rows, side_bytes = [], 0, 0
        unit.append(task)
        rows += task.stop - task.start
        side_bytes += task.input.side_bytes if task.start == 0 else 0
    if unit:
        yield unit
