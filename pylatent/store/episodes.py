"""A stored episode, and its side arrays lined up with its frames."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..common.accounting import some_of
from ..common.episodes import ACTION_FIRST, FRAME_FIRST, LAYOUTS, action_order_of
from ..common.messages import log
from ..common.rows import Array, Arrays, Int64s
from ..errors import PylatentError
from ..io.locations import Location

STEP_ARRAYS = ("actions", "rewards", "dones")
# All episodes' arrays are held in memory together, so those of images stay out.
MOST_VALUES = 1024
_ABSENT = np.empty(0)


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


class Steps(NamedTuple):
    """An episode's arrays that have a value for each frame, or for each step between two."""

    path: str
    first: int  # its first row in the store
    usable: int  # its frames from which a recorded step is taken; all, if it has no steps
    arrays: Arrays


def is_of_steps(name: str) -> bool:
    """Tell whether an array describes steps and not frames. Actions may come in parts."""
    return name in (*STEP_ARRAYS, "truncations") or name.startswith(("actions/", "action."))


def read_steps(
    folder: Location, episode: Episode, first: int, stop: int, orders: Mapping[str, str]
) -> Steps:
    """Line an episode's arrays up with its rows. `orders` has the stated action orders by layout.

    Actions, rewards and dones get those names, and each is at the frame that its step starts from.
    """
    frames, layout = stop - first, LAYOUTS[episode.layout]
    own_names, order = layout.side_arrays, action_order_of(episode.layout, orders)
    count, arrays = _steps(folder, episode, frames, order)
    taken = {own_names[x] if own_names.get(x) in episode.side_arrays else x for x in arrays}
    for name, values in episode.side_arrays.items():
        is_shifted = order == ACTION_FIRST and (is_of_steps(name) or name in layout.before_action)
        values = values[1:] if is_shifted and values.ndim else values
        is_per_frame = values.ndim and len(values) in (frames, frames - 1) and len(values) >= count
        is_plain = values.dtype.kind == "U" or (
            values.dtype.kind in "biuf" and values.itemsize <= 8
        )
        if name not in taken and is_per_frame and is_plain:
            values = values.astype(object) if values.dtype.kind == "U" else values
            arrays[f"side_{name}" if name in STEP_ARRAYS else name] = values
    large = [x for x in arrays if x not in STEP_ARRAYS and arrays[x][:1].size > MOST_VALUES]
    return Steps(episode.path, first, count, arrays | dict.fromkeys(large, _ABSENT))


def by_row(folder: Location, steps: Sequence[Steps], rows: int, taken: Container[str]) -> Arrays:
    """Return a column for each array that all these episodes have. Other rows hold zeros.

    One whose name is `taken` gets "side_" before it.
    """
    columns, left_out = Arrays(), []
    for name in dict.fromkeys(name for own in steps for name in own.arrays):
        arrays = [own.arrays.get(name, _ABSENT) for own in steps]
        forms = {(values.shape[1:], values.dtype.hasobject) for values in arrays}
        if any(x is _ABSENT for x in arrays) or (len(forms) > 1 and name not in STEP_ARRAYS):
            left_out.append(name)
        else:
            columns[f"side_{name}" if name in taken else name] = _column(folder, name, steps, rows)
    if left_out:
        log.warning(
            "%s: %s left out, being unlike in its episodes or over %s values a frame. Read such "
            "arrays with store.episode(n).",
            *(folder, f"{some_of(left_out)} {'are' if left_out[1:] else 'is'}", f"{MOST_VALUES:,}"),
        )
    return columns


def window_starts(
    folder: Location, steps: Sequence[Steps], length: int, stride: int, frame_skip: int
) -> tuple[Int64s, list[Steps]]:
    """Return each window's first row, and the episodes that are long enough to have one."""

    def span(own: Steps) -> int:
        """The last frame's steps are kept too, if there are any."""
        has_steps = any(map(is_of_steps, own.arrays))
        return length * frame_skip if has_steps else (length - 1) * frame_skip + 1

    if not (used := [own for own in steps if own.usable >= span(own)]):
        longest = max(steps, key=lambda own: own.usable)
        raise PylatentError(
            f"{folder}: its longest episode has {longest.usable} steps, so it has no window of "
            f"{span(longest)}. Ask for shorter windows."
        )
    starts = [own.first + np.arange(0, own.usable - span(own) + 1, stride) for own in used]
    return np.concatenate(starts), used


def _steps(
    folder: Location, episode: Episode, frames: int, order: str | None
) -> tuple[int, Arrays]:
    """Return from how many frames a recorded step is taken, and those steps."""
    skipped = int(order == ACTION_FIRST)  # the step that led to the first frame
    arrays = {}
    for name in STEP_ARRAYS:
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


def _column(folder: Location, name: str, steps: Sequence[Steps], rows: int) -> Array:
    shape = steps[0].arrays[name].shape[1:]
    dtype = np.result_type(*{own.arrays[name].dtype for own in steps})
    column = (
        np.full((rows, *shape), "", object) if dtype.hasobject else np.zeros((rows, *shape), dtype)
    )
    for path, first, _, arrays in steps:
        values = arrays[name]
        if values.shape[1:] != shape:
            raise PylatentError(
                f"{folder}: {name} have shape {shape} in {steps[0].path}, but "
                f"{values.shape[1:]} in {path}. Extract the two kinds apart."
            )
        column[first : first + len(values)] = values
    return column
