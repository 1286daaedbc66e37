"""A store as a torch Dataset: its rows, or runs of frames within an episode."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from ..common.episodes import (
    ACTION_FIRST,
    FRAME_FIRST,
    LAYOUTS,
    action_order_of,
    check_action_order,
)
from ..common.rows import Array, Arrays, Int64s, row_numbers
from ..errors import PylatentError

if TYPE_CHECKING:
    from .reader import Episode, Store

Item = dict[str, torch.Tensor]

_STEP_ARRAYS = ("actions", "rewards", "dones")


class StoreRows(torch.utils.data.Dataset[Item]):
    """Each item holds a row's latents in float32, its labels, and with `sample` a fresh `z`."""

    def __init__(self, store: "Store", sample: bool = False) -> None:
        if sample and not {"mu", "logvar"} <= set(store.fields):
            raise PylatentError(
                f"{store.path}: holds {', '.join(store.fields)}, but z is sampled from mu and "
                "logvar. Leave out sample=True."
            )
        self.store, self.sample = store, sample

    def __len__(self) -> int:
        return len(self.store)

    def __getitem__(self, number: int) -> Item:
        """A slice or list gives a whole batch."""
        return self._read(row_numbers(number, len(self)))

    def __getitems__(self, numbers: Sequence[int]) -> list[Item]:
        """For DataLoader, which then reads a batch in one go."""
        batch = self._read(row_numbers(numbers, len(self)))
        columns = (values.unbind() for values in batch.values())
        return [dict(zip(batch, item, strict=True)) for item in zip(*columns, strict=True)]

    def _read(self, rows: Int64s, /) -> Item:
        store = self.store
        item = {name: torch.as_tensor(store[name][rows]).float() for name in store.fields}
        if self.sample:  # torch's generator, unlike NumPy's, differs by worker and by epoch
            item["z"] = item["mu"] + torch.randn_like(item["mu"]) * (item["logvar"] / 2).exp()
        return item | {name: torch.as_tensor(store[name][rows]) for name in store.label_fields}


class StoreWindows(StoreRows):
    """Each item holds `length` frames of one episode, and the step that is taken from each.

    In every layout, `actions[t]` leads from frame t to t + 1, earns `rewards[t]`, and ends the
    episode if `dones[t]`. `starts` has each window's first row in the store.
    """

    def __init__(
        self, store: "Store", length: int, stride: int, sample: bool, action_order: str | None
    ) -> None:
        super().__init__(store, sample)
        check_action_order(action_order)
        if not all(isinstance(size, int | np.integer) and size > 0 for size in (length, stride)):
            raise ValueError(
                f"windows: length and stride must be whole numbers from 1, got {length!r} and "
                f"{stride!r}"
            )
        if not store.has_episodes:
            raise PylatentError(
                f"{store.path}: holds images, not episodes, so it has no windows. Use its rows."
            )
        self.length = length
        bounds = store.episode_starts.tolist()
        starts, steps, longest = [], {}, 0
        for number, frames in enumerate(np.diff(bounds).tolist()):
            usable, arrays = _steps(
                store, store.episode(number, latents=False), frames, action_order
            )
            longest = max(longest, usable)
            if usable >= length:
                starts.append(bounds[number] + np.arange(0, usable - length + 1, stride))
                steps[number] = arrays
        if not starts:
            raise PylatentError(
                f"{store.path}: its longest episode has {longest} steps, so it has no window of "
                f"{length}. Ask for shorter windows."
            )
        self.starts = np.concatenate(starts)
        names = [name for name in _STEP_ARRAYS if all(name in one for one in steps.values())]
        self._steps = {name: _by_row(store, name, steps) for name in names}

    def __len__(self) -> int:
        return len(self.starts)

    def _read(self, windows: Int64s, /) -> Item:
        rows = np.add.outer(self.starts[windows], np.arange(self.length))
        steps = {name: torch.from_numpy(values[rows]) for name, values in self._steps.items()}
        return super()._read(rows) | steps


def _steps(
    store: "Store", episode: "Episode", frames: int, order: str | None
) -> tuple[int, Arrays]:
    """From how many frames a recorded step is taken, and those steps."""
    layout = LAYOUTS[episode.layout]
    order = order or action_order_of(episode.layout, store.manifest.get("action_orders", {}))
    skipped = int(order == ACTION_FIRST)  # the step that led to the first frame
    arrays = {}
    for name in _STEP_ARRAYS:
        own = layout.side_arrays.get(name)
        values = episode.side_arrays.get(own if own in episode.side_arrays else name)
        if values is None or not frames:
            continue
        if order is None:
            raise PylatentError(
                f"{store.path}: {episode.path} does not show whether frame t came before or after "
                f"action t. Extract again with `action_order={FRAME_FIRST!r}` or "
                f"`action_order={ACTION_FIRST!r}`, "
                "which encodes nothing; or give windows that action_order."
            )
        # Only the last frame may lack a step. With fewer, which steps are missing is unknown.
        if not values.ndim or len(values) - skipped < frames - 1 or values.dtype.kind not in "biuf":
            raise PylatentError(
                f"{store.path}: {episode.path} has {frames} frames, but its {name} are "
                f"{values.dtype} {values.shape}. Save numbers for each frame, and extract again."
            )
        arrays[name] = values[skipped:frames]
    usable = min(map(len, arrays.values()), default=frames)
    return usable, {name: values[:usable] for name, values in arrays.items()}


def _by_row(store: "Store", name: str, steps: dict[int, Arrays]) -> Array:
    """All episodes' steps in one array, each at the row of the frame that it is taken from."""
    first, bounds = next(iter(steps)), store.episode_starts
    shape = steps[first][name].shape[1:]
    dtype = np.result_type(*{arrays[name].dtype for arrays in steps.values()})
    column = np.zeros((len(store), *shape), dtype)
    for number, arrays in steps.items():
        values = arrays[name]
        if values.shape[1:] != shape:
            raise PylatentError(
                f"{store.path}: {name} have shape {shape} in {store.episodes[first]}, but "
                f"{values.shape[1:]} in {store.episodes[number]}. Extract the two kinds apart."
            )
        column[bounds[number] : bounds[number] + len(values)] = values
    return column
