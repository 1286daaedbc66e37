"""The read stage: a unit's frames as full batches that run across episode ends."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from ..datasets.base import Frames, Input, ReadFrames
from ..errors import PylatentError
from ..fingerprint import content_hash, stamp
from ..models import InputSpec
from ..store.shard import Piece
from ..store.tensors import Arrays
from .plan import Task, Unit


@dataclass
class Reading:
    """How a task went. Its `rows` frames are in the batches even if it then failed."""

    task: Task
    rows: int = 0
    piece: Piece | None = None
    side_arrays: Arrays = field(default_factory=dict)
    failure: str = ""


def read_units(
    units: Iterable[Unit], spec: InputSpec, batch_size: int
) -> Generator[Frames | list[Reading], None, None]:
    """For each unit its batches, then its readings."""
    with ExitStack() as open_file:
        reader = _Reader(spec, open_file)
        for unit in units:
            readings = [Reading(task) for task in unit]
            yield from _rebatch((run for one in readings for run in reader.frames(one)), batch_size)
            yield readings


class _Reader:
    """Keeps its input open between tasks, so that a long compressed episode is inflated once."""

    _read: ReadFrames
    _content_hash: int

    def __init__(self, spec: InputSpec, open_file: ExitStack) -> None:
        self._spec = spec
        self._open_file = open_file
        self._input: Input | None = None
        self._failure = ""

    def frames(self, reading: Reading) -> Iterator[Frames]:
        one, _, start, stop = reading.task
        try:
            if one is not self._input:
                self._switch_to(one)
            if not self._failure:
                for first in range(start, stop, one.frames_per_read):
                    frames = self._read(first, min(first + one.frames_per_read, stop))
                    reading.rows += len(frames)
                    yield self._spec.fit(frames)
                self._conclude(reading)
        except PylatentError as error:
            self._failure = str(error)
        reading.failure = self._failure

    def _switch_to(self, one: Input) -> None:
        self._open_file.close()
        self._input, self._failure = one, ""
        with one.naming_the_file():
            self._content_hash = content_hash(one.file)
        self._read = self._open_file.enter_context(one.open())

    def _conclude(self, reading: Reading) -> None:
        one, taken, start, stop = reading.task
        if start == 0:
            reading.side_arrays = one.side_arrays()
        with one.naming_the_file():
            if stamp(one.file) != taken:
                raise one.refusal("changed during the run. Run the command again.")
        reading.piece = Piece(
            one.path, one.layout, start, stop, one.shape[0], *taken, self._content_hash
        )


def _rebatch(runs: Iterable[Frames], size: int) -> Iterator[Frames]:
    """Only a batch that spans two runs is copied."""
    pending: list[Frames] = []
    room = size
    for run in runs:
        while len(run):
            pending.append(run[:room])
            run, room = run[room:], room - len(pending[-1])
            if room == 0:
                yield pending[0] if len(pending) == 1 else np.concatenate(pending)
                pending, room = [], size
    if pending:
        yield np.concatenate(pending)
