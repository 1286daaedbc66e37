"""HDF5 files of many episodes, as robomimic, LIBERO and Minari write them."""

import json
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ....common import accounting
from ....common.accounting import Tally, tally_of
from ....common.rows import Arrays, Int64s, Kind
from ....errors import PylatentError, import_extra
from ....images.pixels import BYTES
from ....io.files import File, SharedFile
from ....io.remote import AnyPath, peek
from ...arrays.input import ArrayInput
from ...arrays.storage import StoredArray
from ...cache import Cache, cached_property
from ...cameras import camera_inputs, choose_cameras
from ...dataset import Dataset
from ...encoded import in_chunks
from ...format import Format, Options
from ...gather import InputTable
from ...input import Chunk, Column, Input, Read
from ...listing.files import Listing
from ...listing.splits import resolve_splits, split_in_name, split_parts
from ..hdf5 import SUFFIXES, Hdf5Array, open_hdf5
from ..rollouts import MAX_SIDE_BYTES
from . import hdf5_groups as groups

_FILES_SAMPLED = 4
_UPSIDE_DOWN = (
    "LIBERO saved these frames upside down, as its simulator gives them. They are encoded that way."
)


class _Contents(NamedTuple):
    """What a file's episodes have in common, going by its first."""

    layout: str
    episodes: list[str]
    splits: dict[str, list[str]]
    cameras: dict[str, str]  # the arrays' paths, by name
    jpegs: set[str]  # the cameras whose rows are JPEG files
    task: str | None
    is_upside_down: bool


class _Place(NamedTuple):
    """Where an episode is in its file."""

    name: str  # its path in the source
    group: str
    layout: str
    cameras: dict[str, str]  # those chosen
    task: str | None  # None if no file of the source has one


class _Episode(ArrayInput):
    """One camera's frames of an episode, as an array of pixels."""

    kind, pixel_range = Kind.EPISODE, BYTES

    def __init__(self, file: AnyPath, place: _Place, path: str, camera: str) -> None:
        super().__init__(SharedFile(f"{file}/{place.group}", file), path, Options())
        self._place, self._camera = place, place.cameras[camera]

    @property
    def layout(self) -> str:
        return self._place.layout

    @property
    def is_slow_to_count(self) -> bool:
        return False  # listing the episodes has downloaded the file

    def find_frames(self) -> StoredArray:
        with self._opened() as episode:
            array = self._frames_in(episode)
            if array.ndim == 3 or array.shape[-1] in (1, 3):
                self.axes = "NHWC"[: array.ndim]
            return Hdf5Array(self.file.path, array)

    def columns(self, rows: Int64s) -> Arrays:
        task = self._place.task
        return {} if task is None else {"task": np.array([task] * len(rows), object)}

    def side_arrays(self) -> Arrays:
        with self._opened() as episode:
            arrays = self._sort_arrays(episode)
            if sum(array.nbytes for array in arrays.values()) > MAX_SIDE_BYTES:
                raise self.file.error("its side arrays are over the limit of 1 GiB. Split it.")
            return {name: groups.values_of(array) for name, array in arrays.items()}

    def unread(self) -> Tally:
        return tally_of(accounting.OTHER_ARRAY, (f"{self._place.name}/{x}" for x in self._others))

    @cached_property
    def _others(self) -> list[str]:
        with self._opened() as episode:
            self._sort_arrays(episode)
        return self._others

    def _sort_arrays(self, episode: Any) -> dict[str, Any]:
        """Return the side arrays, and note those that are neither that nor a chosen camera."""
        arrays, cameras = groups.arrays_of(episode), self._place.cameras.values()
        side = {name: array for name, array in arrays.items() if groups.is_side_array(array)}
        self._others = [name for name in arrays if name not in side and name not in cameras]
        return side

    def _frames_in(self, episode: Any) -> Any:
        if (array := groups.member(episode, self._camera)) is None:
            raise self.file.error(
                f"lacks {self._camera}. Leave it out with `exclude`, or set `key`."
            )
        groups.check_is_here(array)
        return array

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        with self.file.pinned(), open_hdf5(self.file.path) as file:
            yield groups.member(file, self._place.group)


class _JpegEpisode(_Episode):
    """The same, as a JPEG file for each frame."""

    @cached_property
    def rows(self) -> int:
        with self._opened() as episode:
            return len(self._frames_in(episode))

    @contextmanager
    def open(self, cache: Cache | None = None) -> Iterator[Read]:
        def read(rows: Int64s, to_end: bool) -> Iterator[Chunk]:
            with self.file.wrap_errors():
                yield from in_chunks(rows, (array[row].tobytes() for row in rows.tolist()), None)

        with self._opened() as episode:
            array = self._frames_in(episode)
            yield read


class _Unreadable(Input):
    """Stands for the episodes of a file that cannot be opened, so that it fails by name."""

    kind = Kind.EPISODE

    def __init__(self, file: AnyPath, error: PylatentError, path: str, camera: str) -> None:
        super().__init__(File(file), path)
        self._error = error

    @property
    def rows(self) -> NoReturn:
        raise self._error

    def open(self, cache: Cache | None = None) -> AbstractContextManager[Read]:
        raise self._error


def _find(listing: Listing, options: Options) -> list[str]:
    """Take all HDF5 files if one of a few has episodes of images, unless `key` names an array."""
    paths = listing.with_suffix(*SUFFIXES)
    for path in paths[:: len(paths) // _FILES_SAMPLED + 1]:
        with suppress(Exception):  # a damaged one fails when it is read
            if not (file := listing.root / path).is_file():
                continue
            with peek(file) as stream, import_extra("h5py", "hdf5").File(stream) as opened:
                if options.key and groups.member(opened, options.key) is not None:
                    return []
                episodes = groups.find_episodes(opened)[1]
                if episodes and groups.cameras_of(groups.member(opened, episodes[0])):
                    return paths
    return []


def _contents(file: AnyPath) -> _Contents:
    with File(file).pinned(), open_hdf5(file) as opened:
        layout, episodes = groups.find_episodes(opened)
        if not episodes:
            raise File(file).error("holds no episodes, as others do. Leave it out with `exclude`.")
        first = groups.member(opened, episodes[0])
        cameras = groups.cameras_of(first)
        jpegs = {name for name, path in cameras.items() if groups.is_jpeg(first[path])}
        about = opened["data"].attrs if layout == "libero" else {}
        task = json.loads(about["problem_info"]).get("language_instruction", "") if about else None
        splits = {split_parts(name)[0]: x for name, x in groups.find_splits(opened).items()}
        is_upside_down = about.get("macros_image_convention") == "opengl"
    task = None if task is None else "".join(task).strip('"')  # some files have it in pieces
    return _Contents(layout, episodes, splits, cameras, jpegs, task, is_upside_down)


def _open(listing: Listing, paths: list[str], options: Options) -> Dataset:
    found, errors = dict[str, _Contents](), dict[str, PylatentError]()
    for path in (paths := listing.with_broken_links(paths)):
        try:
            found[path] = contents = _contents(listing.root / path)
        except PylatentError as error:
            errors[path] = error
        else:
            if not contents.splits and (split := split_in_name(path)):
                contents.splits[split] = contents.episodes
    if not found:
        raise errors[paths[0]]
    all_cameras = dict.fromkeys(name for contents in found.values() for name in contents.cameras)
    cameras = choose_cameras(listing.source, list(all_cameras), options.key)
    splits = list(dict.fromkeys(name for contents in found.values() for name in contents.splits))
    chosen = resolve_splits(listing.source, splits, options.split) if options.split else None
    has_tasks = any(contents.task is not None for contents in found.values())
    if any(contents.is_upside_down for contents in found.values()):
        listing.notes.append(_UPSIDE_DOWN)
    inputs = list[Input]()
    for path in paths:
        file = listing.root / path
        if path in found and (lacking := set(cameras) - found[path].cameras.keys()):
            problem = f"has no camera {min(lacking)}. Leave it out with `exclude`, or set `key`."
            errors[path] = File(file).error(problem)
        if path in errors:
            inputs += camera_inputs(path, cameras, partial(_Unreadable, file, errors[path]))
        else:
            task = found[path].task or ("" if has_tasks else None)
            inputs += _episodes(listing, path, found[path]._replace(task=task), cameras, chosen)
    listing.mark_ignored(accounting.LINKED, paths)
    return Dataset(
        listing.source,
        InputTable(inputs),
        label_columns={"task": Column("str")} if has_tasks else {},
        splits=splits,
        recipe={"cameras": cameras},
    )


def _episodes(
    listing: Listing,
    path: str,
    contents: _Contents,
    cameras: Sequence[str],
    splits: list[str] | None,
) -> Iterator[Input]:
    wanted = {group for split in splits or () for group in contents.splits.get(split, ())}
    arrays = {camera: contents.cameras[camera] for camera in cameras}

    def new(place: _Place, own_path: str, camera: str) -> Input:
        kind = _JpegEpisode if camera in contents.jpegs else _Episode
        return kind(listing.root / path, place, own_path, camera)

    for group in contents.episodes:
        name = f"{path}/{group.rpartition('/')[2]}"
        if splits is not None and group not in wanted:
            accounting.add(listing.unlisted, accounting.OTHER_SPLIT, name)
        elif listing.excludes(name):
            accounting.add(listing.unlisted, accounting.EXCLUDED, name)
        else:
            place = _Place(name, group, contents.layout, arrays, contents.task)
            yield from camera_inputs(name, cameras, partial(new, place))


HDF5_EPISODES = Format("hdf5-episodes", "HDF5 episodes", _find, _open, ("key",), is_distinct=True)
