"""Rollouts: an .npz file an episode, in any of the layouts of `episodes.LAYOUTS`."""

import zipfile
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ...common.accounting import PICKLED, Tally, tally_of
from ...common.episodes import FRAME_NAMES, LAYOUTS, layout_of_usual_names
from ...common.messages import log
from ...common.rows import Arrays, Kind
from ...images.pixels import BYTES
from ...io.files import File
from ...io.remote import AnyPath
from ..arrays.input import ArrayInput
from ..arrays.storage import HeldArray, StoredArray
from ..cache import cached_property
from ..dataset import Dataset
from ..format import Format, Options, choose_files
from ..gather import InputTable
from ..listing.files import Listing
from . import npz

MAX_SIDE_BYTES = 1 << 30
_SAMPLE = 16
_DREAMER = LAYOUTS["dreamer"]


def _find(listing: Listing, options: Options) -> list[str]:
    """Take all .npz files, unless a sample of them holds other arrays and no episode."""
    paths = [] if options.key else listing.with_suffix(".npz")
    others = False
    for path in dict.fromkeys([*paths[:: len(paths) // _SAMPLE + 1], *paths[-1:]]):
        names = npz.names_in(listing.root / path)
        found = _frame_names(names)
        if found and (found != [_DREAMER.frames] or _is_dreamers(listing.root / path, options)):
            return paths
        others = others or bool(names)
    return [] if others else paths


def _frame_names(names: list[str]) -> list[str]:
    """Return the names of frames. `image` is so common that it counts only alone, with actions."""
    found = [name for name in FRAME_NAMES if name in names and name != _DREAMER.frames]
    return found or [_DREAMER.frames] * (_DREAMER.frames in names and "action" in names)


def _is_dreamers(file: AnyPath, options: Options) -> bool:
    """Return whether `image` is uint8 (T, H, W, C). Any other form is read as a plain array."""
    if options.layout or options.pixel_range or options.label_key:
        return False
    with suppress(Exception), zipfile.ZipFile(file) as archive:  # a damaged one fails when read
        frames = npz.describe(archive, _DREAMER.frames)
        return frames.dtype == "uint8" and len(frames.shape) == 4 and frames.shape[3] <= 4
    return True


def _open(listing: Listing, paths: list[str], options: Options) -> Dataset:
    chosen, splits = choose_files(listing, paths, options)
    inputs = [Rollout(File(listing.root / path), path, options) for path in chosen]
    return Dataset(listing.source, InputTable(inputs), splits=splits)


class _Contents(NamedTuple):
    frames: npz.Member
    layout: str
    side_bytes: int


class Rollout(ArrayInput):
    """An episode: its frames, and side arrays such as actions and rewards."""

    kind, axes, pixel_range = Kind.EPISODE, "NHWC", BYTES

    @property
    def layout(self) -> str:
        return self._contents.layout

    @property
    def side_bytes(self) -> int:
        return self._contents.side_bytes

    def find_frames(self) -> StoredArray:
        frames = self._contents.frames
        if frames.shape == (0,):  # saved from an empty list
            return HeldArray(np.empty((0, 0, 0, 0), np.uint8))
        if frames.dtype != "uint8" or len(frames.shape) != 4:
            raise self.file.error(
                f"{LAYOUTS[self.layout].frames} is {frames.dtype} {frames.shape}. "
                "Save frames as uint8 (T, H, W, C)."
            )
        return npz.NpzArray(self.file.path, frames)

    def side_arrays(self) -> Arrays:
        with self.file.wrap_errors(), zipfile.ZipFile(self.file.path) as archive:
            members = self._side_members(archive)
            # This saves `unread` from opening the file again.
            self._pickled = [name for name, member in members.items() if member.dtype.hasobject]
            for name in self._pickled:
                log.warning(
                    "%s: %s is left out: it is a pickle, which is never loaded.", self.file, name
                )
            return {
                n: npz.read_whole(archive, x) for n, x in members.items() if not x.dtype.hasobject
            }

    def unread(self) -> Tally:
        return tally_of(PICKLED, (f"{self.path}/{name}" for name in self._pickled))

    @cached_property
    def _pickled(self) -> list[str]:
        with self.file.wrap_errors(), zipfile.ZipFile(self.file.path) as archive:
            return [name for name, x in self._side_members(archive).items() if x.dtype.hasobject]

    def _side_members(self, archive: zipfile.ZipFile) -> dict[str, npz.Member]:
        names = (name for name in npz.array_names(archive) if name != LAYOUTS[self.layout].frames)
        return {name: npz.describe(archive, name) for name in names}

    @cached_property
    def _contents(self) -> _Contents:
        with self.file.pinned(), zipfile.ZipFile(self.file.path) as archive:
            frames = npz.describe(archive, name := self._frame_name(npz.array_names(archive)))
            side_bytes = sum(info.file_size for info in archive.infolist()) - frames.info.file_size
            if side_bytes > MAX_SIDE_BYTES:
                raise self.file.error(
                    "its side arrays are over the limit of 1 GiB. Split the episode."
                )
            layout = self._find_layout(archive, name, (*frames.shape, 0)[0])
        return _Contents(frames, layout, side_bytes)

    def _frame_name(self, names: list[str]) -> str:
        if len(found := _frame_names(names)) != 1:
            raise self.file.error(
                f"holds {', '.join(names[:8]) or 'no arrays'}, but a rollout has its frames in "
                f"exactly one of {', '.join(FRAME_NAMES)}, the last beside action. "
                "Rename the array, or leave the file out with `exclude`."
            )
        return found[0]

    def _find_layout(self, archive: zipfile.ZipFile, frame_name: str, frames: int) -> str:
        layouts = [name for name, layout in LAYOUTS.items() if layout.frames == frame_name]
        if len(layouts) == 1:
            return layouts[0]
        names, name = npz.array_names(archive), LAYOUTS[layouts[0]].side_arrays["actions"]
        actions = npz.describe(archive, name) if name in names else None
        count = actions.shape[0] if actions and actions.shape else None
        if frame_name != _DREAMER.frames:
            return layout_of_usual_names(str(self.file.path.absolute()), frames, count)
        # Dreamer's first row is the reset, with a zero for its action. So many files have that
        # by chance, if actions are whole numbers, that it takes floats or Dreamer's own flags.
        if not actions or not count or count != frames or actions.dtype.kind not in "biuf":
            return "dreamer-like"
        is_conclusive = actions.dtype.kind == "f" or "is_first" in names
        is_reset = is_conclusive and not npz.read_whole(archive, actions)[0].any()
        return "dreamer" if is_reset and "stepid" not in names else "dreamer-like"


ROLLOUTS = Format("rollouts", ".npz episodes", _find, _open, is_distinct=True)
