"""A stored episode, and the windows of frames and steps that episodes give."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ..common.episodes import ACTION_FIRST, FRAME_FIRST, LAYOUTS, action_order_of
from ..common.rows import Array, Arrays, Int64s
from ..errors import PylatentError
from ..io.locations import Location

_STEP_ARRAYS = ("actions", "rewards", "dones")


@dataclass(frozen=True, eq=False)
class Episode(Mapping[str, Array]):
    """An episode's latents and side arrays (all else that was saved with its frames) by name.

    "actions", "rewards" and "dones" work in any layout.
    """

    path: str
    layout: str
    latents: Arrays
    side_arrays: Arrays

    def __getitem__(self, name: str) -> Array:
        arrays = self.side_arrays | self.latents
        return arrays[name if name in arrays else LAYOUTS[self.layout].side_arrays.get(name, name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self.latents | self.side_arrays)

    def __len__(self) -> int:
        return len(self.latents | self.side_arrays)


def find_windows(
    folder: Location,
    episodes: Iterable[Episode],
    bounds: Int64s,
    orders: Mapping[str, str],
    length: int,
    stride: int,
) -> tuple[Int64s, Arrays]:
    """Return each window's first row, and for each row the step that is taken from its frame.

    `bounds` has each episode's first row, then the number of rows. `orders` has the action orders
    that the user stated, by layout.
    """
    starts, longest = [], 0
    steps: list[tuple[str, int, Arrays]] = []
    for episode, first, stop in zip(episodes, bounds[:-1], bounds[1:], strict=True):
        order = action_order_of(episode.layout, orders)
        usable, arrays = _steps(folder, episode, int(stop - first), order)
        longest = max(longest, usable)
        if usable >= length:
            starts.append(first + np.arange(0, usable - length + 1, stride))
            steps.append((episode.path, first, arrays))
    if not starts:
        raise PylatentError(
            f"{folder}: its longest episode has {longest} steps, so it has no window of "
            f"{length}. Ask for shorter windows."
        )
    names = [name for name in _STEP_ARRAYS if all(name in arrays for *_, arrays in steps)]
    columns = {name: _by_row(folder, name, steps, bounds[-1]) for name in names}
    return np.concatenate(starts), columns


def _steps(
    folder: Location, episode: Episode, frames: int, order: str | None
) -> tuple[int, Arrays]:
    """Return from how many frames a recorded step is taken, and those steps."""
    skipped = int(order == ACTION_FIRST)  # the step that led to the first frame
    arrays = {}
    for name in _STEP_ARRAYS:
        own = LAYOUTS[episode.layout].side_arrays.get(name)
        values = episode.side_arrays.get(own if own in episode.side_arrays else name)
        if values is None or not frames:
            continue
        if order is None:
            raise PylatentError(
                f"{folder}: {episode.path} does not show whether frame t came before or after "
                f"action t. Give `action_order={FRAME_FIRST!r}` or `action_order={ACTION_FIRST!r}` "
                "to windows; or to the same extraction again, which records it and encodes nothing."
            )
        # Only the last frame may lack a step. With fewer, which steps are missing is unknown.
        if not values.ndim or len(values) - skipped < frames - 1 or values.dtype.kind not in "biuf":
            raise PylatentError(
                f"{folder}: {episode.path} has {frames} frames, but its {name} are "
                f"{values.dtype} {values.shape}. Save numbers for each frame, and extract again."
            )
        arrays[name] = values[skipped:frames]
    usable = min(map(len, arrays.values()), default=frames)
    return usable, {name: values[:usable] for name, values in arrays.items()}


def _by_row(folder: Location, name: str, steps: list[tuple[str, int, Arrays]], rows: int) -> Array:
    """Return all steps in one array, each at the row of the frame that it is taken from."""
    shape = steps[0][2][name].shape[1:]
    dtype = np.result_type(*{arrays[name].dtype for *_, arrays in steps})
    column = np.zeros((rows, *shape), dtype)
    for path, first, arrays in steps:
        values = arrays[name]
        if values.shape[1:] != shape:
            raise PylatentError(
                f"{folder}: {name} have shape {shape} in {steps[0][0]}, but "
                f"{values.shape[1:]} in {path}. Extract the two kinds apart."
            )
        column[first : first + len(values)] = values
    return column
