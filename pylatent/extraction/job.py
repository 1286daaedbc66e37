"""All that a worker needs besides its units, and what it gives back for each."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import xxhash

from ..common.accounting import Tally
from ..common.rows import Arrays
from ..datasets import Dataset, Input
from ..errors import PylatentError, is_from_system
from ..images.fit import Fitting, Frames
from ..models import Model
from ..store.manifest import Columns
from ..store.shard import Kind, Piece
from .settings import Settings
from .views import Views


class Labelling:
    """Tells when stored labels are out of date, as they are once a new class renumbers the rest."""

    def __init__(self, dataset: Dataset) -> None:
        scheme = json.dumps([dict(dataset.label_columns), list(dataset.classes)], sort_keys=True)
        self._seed = xxhash.xxh3_64_intdigest(scheme.encode())

    def hash_of(self, one: Input) -> int:
        """Labels that are in the input's own files are covered by its fingerprint."""
        return xxhash.xxh3_64_intdigest(one.listed_labels(), self._seed) >> 1


def kind_of(one: Input, names: list[str] | None) -> Kind:
    """Return the kind of an input whose `row_names` gave `names`."""
    if one.is_single:
        return Kind.SINGLE
    return Kind.EPISODE if one.is_episode else Kind.NUMBERED if names is None else Kind.NAMED


def unread_text(tally: Tally) -> str:
    """Return a tally as a piece holds it."""
    return json.dumps(tally, sort_keys=True) if tally else ""


@dataclass(frozen=True)
class Job:
    folder: Path
    recipe_hash: str
    model: Model  # on the CPU, in eval mode
    settings: Settings
    fitting: Fitting
    max_value: float
    views: Views | None
    labelling: Labelling
    sample: Frames  # for the self-check
    expected: Arrays  # the plain module's latents of `sample`

    @property
    def frames_per_row(self) -> int:
        return len(self.views.names) if self.views else 1

    @cached_property
    def fields(self) -> Columns:
        views = [self.frames_per_row] if self.views else []
        return {
            name: {"dtype": self.settings.store_dtype, "shape": [*views, *values.shape[1:]]}
            for name, values in self.expected.items()
        }


class Changed(PylatentError):
    pass


class Failure(NamedTuple):
    path: str
    row: int | None  # None if it costs the whole input
    message: str
    is_passing: bool = False  # the file is out of reach or changing, rather than damaged

    @classmethod
    def of(cls, one: Input, error: PylatentError) -> "Failure":
        is_passing = is_from_system(error.__cause__) or isinstance(error, Changed)
        return cls(one.path, None, str(error), is_passing)

    @property
    def key(self) -> str:
        return self.path if self.row is None else f"{self.path}:{self.row}"


class Outcome(NamedTuple):
    """What became of a unit."""

    shards: dict[str, list[Piece]]  # one, unless all of it failed
    failures: list[Failure]
    frames: int
