"""All that a worker needs besides its units, and what it gives back for each."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product, repeat
from typing import NamedTuple

import numpy as np
import xxhash

from ..common.accounting import Tally
from ..common.episodes import camera_field
from ..common.rows import Arrays, Int64s, Kind, row_id
from ..datasets import Dataset, Input
from ..errors import PylatentError, is_from_system
from ..images.fit import Fitting, Frames
from ..io.urls import is_outage
from ..models import Model
from ..models.inference.precision import PRECISIONS, Precision
from ..store.manifest import Columns
from ..store.shard import Destination, Pieces
from .options.augment import Views
from .options.settings import Settings


class LabelHasher:
    """Tells when stored labels are out of date, as they are once a new class renumbers the rest."""

    def __init__(self, dataset: Dataset) -> None:
        scheme = json.dumps([dict(dataset.label_columns), list(dataset.classes)], sort_keys=True)
        self._seed = xxhash.xxh3_64_intdigest(scheme.encode())

    def __call__(self, source: Input) -> Int64s:
        """Hash the listed labels of each of its paths. A content hash covers those in a file."""
        hashes = map(xxhash.xxh3_64_intdigest, source.listed_labels(), repeat(self._seed))
        return (np.fromiter(hashes, np.uint64) >> 1).astype(np.int64)


def unread_text(tally: Tally) -> str:
    """Return a tally as a piece holds it."""
    return json.dumps(tally, sort_keys=True) if tally else ""


@dataclass(frozen=True, kw_only=True)
class Job:
    """What is the same for every unit of a run."""

    destination: Destination
    model: Model  # on the CPU, in eval mode
    settings: Settings
    fitting: Fitting
    max_value: float
    views: Views | None
    cameras: Sequence[str]  # if there are several
    hash_labels: LabelHasher
    is_remote: bool  # whether opening an input waits for a download
    streamed_inputs: int  # how many inputs are decoded before they are counted
    sample: Frames  # for the self-check
    expected: Arrays  # the reference latents of `sample`
    varying_axes: Mapping[str, Sequence[int]]  # of each output's rows: those that buckets change
    records_crops: bool  # whether each row gets the columns of `CROP_COLUMNS`

    @property
    def precision(self) -> Precision:
        """What the model runs in."""
        name = self.settings.precision
        return PRECISIONS["fp32" if name == "fp16" and self.model.force_upcast else name]

    @property
    def frames_per_row(self) -> int:
        """How many frames are encoded for each row: one for each view or camera."""
        return len(self.views.names) if self.views else len(self.cameras) or 1

    @cached_property
    def fields(self) -> Columns:
        """The dtype and shape of a stored row of each of the model's outputs."""
        views, fields = [self.frames_per_row] if self.views else [], Columns()
        for name, values in self.expected.items():
            full, varying = values.shape[1:], self.varying_axes.get(name, ())
            shape = [None if axis in varying else side for axis, side in enumerate(full)]
            fields[name] = {"dtype": self.settings.store_dtype, "shape": [*views, *shape]}
            fields[name] |= {"usual_shape": [*views, *full]} if varying else {}
        return {
            camera_field(x, name): fields[name] for x in self.cameras for name in fields
        } or fields

    def as_stored(self, latents: Arrays) -> Arrays:
        """Give each camera fields of its own, in place of its index on the second axis."""
        pairs = product(enumerate(self.cameras), latents.items())
        return {
            camera_field(x, name): values[:, at] for (at, x), (name, values) in pairs
        } or latents

    def empty_latents(self, rows: int) -> Arrays:
        """Return a column for each output, with room for the frames of that many rows."""
        frames = rows * self.frames_per_row
        return {
            name: np.empty(frames, object)
            if self.varying_axes.get(name)
            else np.zeros((frames, *values.shape[1:]), self.settings.store_dtype)
            for name, values in self.expected.items()
        }


class Failure(NamedTuple):
    """A file, or one row of it, that could not be stored."""

    path: str
    row: int | None  # None if it costs the whole file
    message: str
    is_transient: bool = False  # the file is out of reach or changing, rather than damaged

    @classmethod
    def of(cls, source: Input, error: PylatentError, row: int | None = None) -> "Failure":
        """Return the failure of an input, or of one row. An episode fails with any of its rows.

        An outage is no input's failure, and is raised.
        """
        if is_outage(error):
            raise error
        path = source.paths[row or 0] if source.kind == Kind.FILES else source.path
        row = None if source.kind in (Kind.FILES, Kind.EPISODE) else row
        return cls(path, row, str(error), is_from_system(error.__cause__))


def failure_messages(failures: Iterable[Failure]) -> dict[str, str]:
    """Return the messages by id, as the manifest has them: one for a file that failed whole."""
    failures = sorted(failures, key=lambda failure: (failure.path, failure.row or 0))
    whole = {failure.path for failure in failures if failure.row is None}
    messages: dict[str, str] = {}
    for path, row, message, _ in failures:
        if row is None or path not in whole:
            messages.setdefault(row_id(path, row), message)
    return messages


class UnitResult(NamedTuple):
    """What became of a unit."""

    shards: dict[str, Pieces]  # one, unless all of it failed
    failures: list[Failure]
    rows: int
    overflows: int = 0  # rows that were encoded again in float32
