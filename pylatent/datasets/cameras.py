"""Episodes that have several cameras.

A dataset has an input for each episode and camera, so that each of its rows is one image. A store
has a row for each step, so extraction joins an episode's inputs again.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from ..common.accounting import Tally
from ..common.episodes import cameras_in
from ..common.rows import Arrays, Int64s, Kind
from ..errors import PylatentError
from ..io.files import Stamp
from .cache import Cache
from .dataset import Dataset
from .gather import InputTable
from .input import Input, Read


def choose_cameras(source: object, found: Sequence[str], key: str | None) -> list[str]:
    """Return those that `key` lists, by their names or the last parts of those. None means all."""
    if not found:
        raise PylatentError(f"{source}: its episodes have no camera. Name a source of images.")
    chosen = set(found if key is None else ())
    for name in () if key is None else map(str.strip, key.split(",")):
        matches = [name] if name in found else [x for x in found if x.endswith(f".{name}")]
        if len(matches) != 1:
            raise PylatentError(
                f"{source}: has no one camera {name!r}. Set `key` to some of {', '.join(found)}."
            )
        chosen.update(matches)
    return [name for name in found if name in chosen]


def camera_inputs(
    episode: str, cameras: Sequence[str], new: Callable[[str, str], Input]
) -> list[Input]:
    """Return an episode's inputs. `new` makes one from its path and its camera."""
    return [new(f"{episode}/{name}" if cameras[1:] else episode, name) for name in cameras]


def by_step(dataset: Dataset) -> Dataset:
    """Return a dataset with one input for each episode, unless it is a subset of the images."""
    cameras, inputs = cameras_in(dataset.recipe), dataset.table.inputs
    if not cameras or dataset.cameras:
        return dataset
    joined = [
        _Cameras(inputs[at : at + len(cameras)]) for at in range(0, len(inputs), len(cameras))
    ]
    return replace(dataset, table=InputTable(joined), memory=None, cameras=tuple(cameras))


class _Cameras(Input):
    """An episode. Reading it gives the first camera, whose file covers those of the others."""

    kind = Kind.EPISODE

    def __init__(self, cameras: Sequence[Input]) -> None:
        self._cameras, self._first = cameras, cameras[0]
        super().__init__(self._first.file, self._first.path.rpartition("/")[0])

    @property
    def cameras(self) -> Sequence[Input]:
        return self._cameras

    @property
    def rows(self) -> int:
        if len(counts := {camera.rows for camera in self._cameras}) > 1:
            raise self.file.error(
                f"its cameras have from {min(counts):,} to {max(counts):,} frames. Extract each by "
                "itself, with `key`."
            )
        return counts.pop()

    @property
    def layout(self) -> str:
        return self._first.layout

    @property
    def side_bytes(self) -> int:
        return self._first.side_bytes

    def open(self, cache: Cache | None = None) -> AbstractContextManager[Read]:
        return self._first.open(cache)

    def columns(self, rows: Int64s) -> Arrays:
        return self._first.columns(rows)

    def side_arrays(self) -> Arrays:
        return self._first.side_arrays()

    def unread(self) -> Tally:
        return self._first.unread()

    def stamp(self) -> Stamp:
        return self._first.stamp()

    def content_hash(self) -> int:
        return self._first.content_hash()

    def listed_labels(self) -> list[bytes]:
        return self._first.listed_labels()
