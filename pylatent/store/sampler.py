"""Batches of one shape for a DataLoader, split over ranks."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch

from ..common.messages import counted, log
from ..common.ranks import training_rank
from ..common.rows import Array, Int64s, narrowed
from ..errors import PylatentError
from . import callers
from .fields import RaggedField

_SHAPES_AT_ONCE = 1 << 16


class StoreBatchSampler(torch.utils.data.Sampler[list[int]]):
    """An iterable of this rank's batches, as lists of row numbers. Each pass is a new epoch.

    It has no attribute `batch_size`: accelerate would then drop or refill the short batches.
    """

    def __init__(
        self,
        groups: Sequence[Array],  # the rows of each shape
        batch_size: int,
        shuffle: bool,
        drop_last: bool,
        seed: int,
        given_rank: tuple[int, int] | None,
    ) -> None:
        self._groups, self._batch_size, self._given_rank = groups, batch_size, given_rank
        self.shuffle, self.drop_last, self.seed = bool(shuffle), bool(drop_last), int(seed)
        self.epoch = 0  # of the next pass
        self._loaded: Mapping[str, Any] = {}  # a state that the next pass may go on from
        self._progress: Callable[[], dict[str, Any]] | None = None  # the latest pass's state
        self._rank()
        if drop_last and (unseen := sum(len(rows) for rows in groups if len(rows) < batch_size)):
            log.warning(
                "With drop_last=True, no epoch has the %s whose shape fills no batch of %d.",
                *(counted(unseen, "row"), batch_size),
            )

    @property
    def sampler(self) -> Self:
        """Itself, since accelerate and Lightning call `set_epoch` on a batch sampler's sampler."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch. If it is a loaded state's, the pass goes on from there."""
        if not callers.is_accelerate_starting():  # which counts from 0 again in a resumed run
            self.epoch, self._progress = int(epoch), None

    def __len__(self) -> int:
        """Return the number of steps in a whole epoch, which is the same on every rank."""
        if processes := callers.accelerate_processes():
            return self._steps(processes) * processes
        return self._steps(self._rank()[1])

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, so nothing changes for the iterator that a DataLoader makes and never uses.
        rank, ranks = self._rank()
        processes = callers.accelerate_processes()
        served, ranks = (range(processes), processes) if processes else ([rank], ranks)
        epoch, step = self.epoch, self._first_step(ranks)
        rows, starts, stops = self._batches(epoch, ranks)
        held_back = callers.prefetch_counter()
        self.epoch, self._loaded = epoch + 1, {}
        self._progress = lambda: self._state(epoch, step - held_back(), ranks)
        while step < len(starts) // ranks:
            step += 1
            for batch in ((step - 1) * ranks + rank for rank in served):
                yield rows[starts[batch] : stops[batch]].tolist()

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch that the loop has had. All ranks' are the same."""
        if self._progress:
            return self._progress()
        if self._loaded.get("epoch") == self.epoch:
            return dict(self._loaded)
        return self._state(self.epoch, 0, self._rank()[1])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take a state's seed, and make the next pass start where that state was saved."""
        self.seed, self._loaded, self._progress = state["seed"], dict(state), None
        self.epoch = state["epoch"] + (0 < state["step"] == state["steps"])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_progress": None}  # which belongs to a loader in this process

    def _state(self, epoch: int, step: int, ranks: int) -> dict[str, Any]:
        if step < 0:  # a loop that chains epochs has not reached this one yet
            epoch, step = divmod(epoch * self._steps(ranks) + step, self._steps(ranks))
        place = {"seed": self.seed, "epoch": epoch, "step": step, "steps": self._steps(ranks)}
        return place | self._settings(ranks)

    def _settings(self, ranks: int) -> dict[str, Any]:
        """Return all that decides an epoch's batches, besides the seed."""
        return {
            "rows": sum(map(len, self._groups)),
            "shapes": len(self._groups),
            "batch_size": self._batch_size,
            "world_size": ranks,
            "shuffle": self.shuffle,
            "drop_last": self.drop_last,
        }

    def _first_step(self, ranks: int) -> int:
        state = self._loaded
        if state.get("epoch") != self.epoch or not state["step"]:
            return 0
        for name, value in self._settings(ranks).items():
            if state[name] != value:
                raise PylatentError(
                    f"The sampler's state is from within an epoch with {name} {state[name]}, not "
                    f"{value}. Restore that, or start the next epoch: set_epoch({self.epoch + 1})."
                )
        return int(state["step"])

    def _rank(self) -> tuple[int, int]:
        rank, world_size = self._given_rank or training_rank()
        if not 0 <= rank < world_size:
            raise ValueError(f"batch_sampler: there is no rank {rank} in a world of {world_size}")
        return rank, world_size

    def _steps(self, ranks: int) -> int:
        if self.drop_last:
            return sum(len(rows) // self._batch_size for rows in self._groups) // ranks
        return -(-sum(-(-len(rows) // self._batch_size) for rows in self._groups) // ranks)

    def _batches(self, epoch: int, ranks: int) -> tuple[Array, Int64s, Int64s]:
        """Return the rows in some order, and the range of those in each batch of every rank."""
        random = np.random.default_rng([self.seed % 2**64, epoch % 2**64])
        rows, ends = np.concatenate(self._groups), np.cumsum([0, *map(len, self._groups)])
        spans = list(pairwise(ends))
        for start, stop in spans if self.shuffle else ():
            random.shuffle(rows[start:stop])
        cuts = np.concatenate([*(np.arange(*span, self._batch_size) for span in spans), ends[-1:]])
        wanted = self._steps(ranks) * ranks
        if self.drop_last:
            order = np.flatnonzero(np.diff(cuts) == self._batch_size)
        else:
            cuts = _halved(cuts, wanted)
            order = np.arange(len(cuts) - 1)
        if self.shuffle:
            random.shuffle(order)
        else:
            order = order[rows[cuts[order]].argsort()]
        order = np.resize(order, wanted)  # which repeats batches if there are too few
        return rows, cuts[order], cuts[order + 1]


def _halved(cuts: Int64s, wanted: int) -> Int64s:
    """Halve the largest batches until there are `wanted` of them, or each has one row."""
    while len(cuts) <= min(wanted, cuts[-1]):
        sizes = np.diff(cuts)
        largest = np.flatnonzero(sizes == sizes.max())[len(sizes) - wanted :]
        cuts = np.insert(cuts, largest + 1, cuts[largest] + (sizes[largest] + 1) // 2)
    return cuts


def rows_by_shape(length: int, fields: Sequence[RaggedField]) -> list[Array]:
    """Return the numbers of the rows of each shape, in at most 4 bytes each up to 2**32 rows."""
    dtype = np.min_scalar_type(length)
    if not (fields and length):
        return [np.arange(length, dtype=dtype)]
    parts: defaultdict[tuple[int, ...], list[Array]] = defaultdict(list)
    for start in range(0, length, _SHAPES_AT_ONCE):
        rows = slice(start, start + _SHAPES_AT_ONCE)
        # NumPy sorts narrow integers by radix, which is several times faster.
        sides = np.vstack([narrowed(field.varying_sides(rows).T) for field in fields])
        order = np.lexsort(sides)
        changes = np.flatnonzero(np.diff(sides.take(order, 1)).any(0)) + 1
        for places in np.split(order, changes):
            parts[tuple(sides[:, places[0]].tolist())].append((start + places).astype(dtype))
    return [np.concatenate(parts.pop(shape)) for shape in sorted(parts)]
