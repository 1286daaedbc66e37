"""Rollouts: an .npz file an episode, in any of the layouts of `pylatent.layouts`."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ...common.accounting import PICKLED, Tally, tally_of
from ...common.episodes import FRAME_NAMES, LAYOUTS, layout_of_usual_names
from ...common.messages import log
from ...common.rows import Arrays
from ...images.fit import Fitting, Frames
from .. import input
from ..arrays.storage import FileArray
from ..dataset import Dataset
from ..gather import Cache
from ..input import Input, OnBadRow, ReadFrames, ReadRows
from ..listing.files import Listing
from ..listing.splits import by_split, choose
from ..options import Options
from . import npz

MAX_SIDE_BYTES = 1 << 30
_SAMPLE = 16
_DREAMER = LAYOUTS["dreamer"]


def find_rollouts(listing: Listing, options: Options) -> list[str]:
    """All .npz files, unless a sample of them holds other arrays and no episode."""
    paths = [] if options.key else listing.ending_in(".npz")
    others = False
    for path in dict.fromkeys([*paths[:: len(paths) // _SAMPLE + 1], *paths[-1:]]):
        names = npz.names_in(listing.root / path)
        found = _frame_names(names)
        if found and (found != [_DREAMER.frames] or _is_dreamers(listing.root / path, options)):
            return paths
        others = others or bool(names)
    return [] if others else paths


def _frame_names(names: list[str]) -> list[str]:
    """`image` is too common a name to mean frames without actions, or beside other frames."""
    found = [name for name in FRAME_NAMES if name in names and name != _DREAMER.frames]
    return found or [_DREAMER.frames] * (_DREAMER.frames in names and "action" in names)


def _is_dreamers(file: Path, options: Options) -> bool:
    """Other images than uint8 (T, H, W, C) are read as plain arrays, which take more forms."""
    if options.layout or options.pixel_range or options.label_key:
        return False
    with suppress(Exception), zipfile.ZipFile(file) as archive:  # a damaged one fails when read
        frames = npz.describe(archive, _DREAMER.frames)
        return frames.dtype == "uint8" and len(frames.shape) == 4 and frames.shape[3] <= 4
    return True


def open_rollouts(listing: Listing, paths: list[str], options: Options) -> Dataset:
    splits = by_split(paths := listing.and_broken_links(paths))
    chosen = choose(listing.source, paths, splits, options.split)
    dataset = Dataset(listing.source, "rollouts", [Rollout(listing.root / p, p) for p in chosen])
    dataset.splits = list(splits)
    return dataset


def _pickled(members: dict[str, npz.Member]) -> list[str]:
    return [name for name, member in members.items() if member.dtype.hasobject]


class _Header(NamedTuple):
    layout: str
    shape: tuple[int, ...]
    side_bytes: int


class Rollout(Input):
    is_episode = True

    @property
    def rows(self) -> int:
        return self.shape[0]

    @property
    def frames_per_read(self) -> int:
        return max(1, input.BYTES_PER_READ // max(1, math.prod(self.shape[1:])))

    @property
    def unpacked_bytes(self) -> int:
        return math.prod(self.shape)

    def check(self, fitting: Fitting) -> None:
        try:
            fitting.check(self.shape)
        except ValueError as error:
            raise self.refusal(
                f"{error}. Save the frames that way, or use another model."
            ) from error

    @property
    def shape(self) -> tuple[int, ...]:
        return self._header.shape

    @property
    def layout(self) -> str:
        return self._header.layout

    @property
    def side_bytes(self) -> int:
        return self._header.side_bytes

    @contextmanager
    def _open(self, fitting: Fitting, on_bad_row: OnBadRow | None) -> Iterator[ReadFrames]:
        with ExitStack() as stack:
            with self.naming_the_file():
                archive = stack.enter_context(zipfile.ZipFile(self.file))
                member = npz.describe(archive, LAYOUTS[self.layout].frames)
                read_rows = stack.enter_context(npz.row_reader(archive, member))

            def read(start: int, stop: int) -> Frames:
                with self.naming_the_file():
                    frames = read_rows(start, stop).reshape(stop - start, *self.shape[1:])
                return fitting.apply(frames)

            yield read

    def at_random(self, fitting: Fitting, cache: Cache) -> ReadRows | None:
        self.check(fitting)
        with self.naming_the_file():
            if self._in_place is None:
                return super().at_random(fitting, cache)
            mapped = cache.mapped(self, self._in_place.mapped)
        return lambda rows, _: fitting.apply(mapped[rows])

    @cached_property
    def _in_place(self) -> FileArray | None:
        with zipfile.ZipFile(self.file) as archive:
            member = npz.describe(archive, LAYOUTS[self.layout].frames)
        return npz.NpzArray(self.file, member).in_place()

    def side_arrays(self) -> Arrays:
        with self.naming_the_file(), zipfile.ZipFile(self.file) as archive:
            members = self._side_members(archive)
            for name in (pickled := _pickled(members)):
                log.warning(
                    "%s: %s is left out: it is a pickle, which is never loaded.", self.file, name
                )
            self._pickled_names = pickled
            return {n: npz.read_whole(archive, x) for n, x in members.items() if n not in pickled}

    def unread(self) -> Tally:
        return tally_of(PICKLED, (f"{self.path}/{name}" for name in self._pickled_names))

    @cached_property
    def _pickled_names(self) -> list[str]:
        with self.naming_the_file(), zipfile.ZipFile(self.file) as archive:
            return _pickled(self._side_members(archive))

    def _side_members(self, archive: zipfile.ZipFile) -> dict[str, npz.Member]:
        names = (name for name in npz.array_names(archive) if name != LAYOUTS[self.layout].frames)
        return {name: npz.describe(archive, name) for name in names}

    @cached_property
    def _header(self) -> _Header:
        self.watch()
        with self.naming_the_file(), zipfile.ZipFile(self.file) as archive:
            frames = npz.describe(archive, name := self._frame_name(npz.array_names(archive)))
            side_bytes = sum(info.file_size for info in archive.infolist()) - frames.info.file_size
            if side_bytes > MAX_SIDE_BYTES:
                raise self.refusal(
                    "its side arrays are over the limit of 1 GiB. Split the episode."
                )
            layout = self._find_layout(archive, name, (*frames.shape, 0)[0])
        if frames.shape == (0,):  # saved from an empty list
            return _Header(layout, (0, 0, 0, 0), side_bytes)
        if frames.dtype != "uint8" or len(frames.shape) != 4:
            raise self.refusal(
                f"{LAYOUTS[layout].frames} is {frames.dtype} {frames.shape}. "
                "Save frames as uint8 (T, H, W, C)."
            )
        if math.prod(frames.shape[1:]) > input.MAX_FRAME_BYTES:
            raise self.refusal(
                f"a frame of {frames.shape[1:]} is over the limit of 256 MiB. Save smaller frames."
            )
        return _Header(layout, frames.shape, side_bytes)

    def _frame_name(self, names: list[str]) -> str:
        if len(found := _frame_names(names)) != 1:
            raise self.refusal(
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
            return layout_of_usual_names(self.file.absolute().as_posix(), frames, count)
        # Dreamer's first row is the reset, with a zero for its action. So many files have that
        # by chance, if actions are whole numbers, that it takes floats or Dreamer's own flags.
        if not actions or not count or count != frames or actions.dtype.kind not in "biuf":
            return "dreamer-like"
        is_telling = actions.dtype.kind == "f" or "is_first" in names
        is_reset = is_telling and not npz.read_whole(archive, actions)[0].any()
        return "dreamer" if is_reset and "stepid" not in names else "dreamer-like"
