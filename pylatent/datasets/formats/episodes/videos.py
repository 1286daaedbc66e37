"""Video files, each of which is an episode."""

import math
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ....common.accounting import OTHER_STREAM, Tally, tally_of
from ....common.rows import Array, Arrays, Int64s, Kind
from ....errors import import_extra
from ....images.video.decoding import Timed, Video
from ....io.files import File, remembered_hash
from ...cache import Cache, cached_property
from ...dataset import Dataset
from ...format import Format, Options, by_suffix, choose_files
from ...gather import InputTable
from ...input import Chunk, Column, Input, Read, in_runs
from ...listing.files import Listing
from .frames import Recording, open_video, stacked

TIMESTAMP = {"timestamp": Column("float64")}
# Matroska rounds times to this, so a frame that is due on the second may come just before it.
_SLACK_SECONDS = 1e-3


class _Rows(NamedTuple):
    """The frames that are rows."""

    positions: Int64s  # among all the video's frames
    ticks: Int64s | None  # None if they can be found only by counting from the start
    seconds: Array


class VideoFile(Input):
    """A video's frames, or with `fps` the first in each 1 / fps seconds."""

    kind, can_stream = Kind.EPISODE, True

    def __init__(self, file: File, path: str, fps: float | None) -> None:
        super().__init__(file, path)
        self._fps = fps

    @property
    def rows(self) -> int:
        return len(self._rows.positions)

    @property
    def is_slow_to_count(self) -> bool:
        return "_rows" not in vars(self)

    @property
    def layout(self) -> str:
        return "video"

    def stream(
        self, one_thread_up_to: int = 0
    ) -> Generator[tuple[Chunk, dict[str, float]], None, None]:
        with self._opened(in_order=True, checks_all=True) as video:
            video.use_one_thread_up_to(one_thread_up_to)
            first, row, last_slot, unit = None, 0, -1, float(video.tick_seconds)
            for tick, frame in video.frames():
                first = tick if first is None else first
                time = (tick - first) * unit
                slot = math.floor((time + _SLACK_SECONDS) * self._fps) if self._fps else row
                if slot > last_slot:
                    yield Chunk(np.array([row]), video.to_rgb(frame)[None]), {"timestamp": time}
                    row, last_slot = row + 1, slot

    @contextmanager
    def open(self, cache: Cache | None = None) -> Iterator[Read]:
        positions, ticks, _ = self._rows
        every: Iterator[Timed] | None = None
        taken = 0

        def frame(row: int) -> Any:
            nonlocal every, taken
            if every is None and ticks is not None:
                # Not all that is marked as a key frame is one, as where two videos were joined.
                with suppress(Exception):  # a damaged video fails again below
                    return video.frame_at(ticks[row], 0)
            every = every or stack.enter_context(self._opened(in_order)).frames()
            skipped, taken = positions[row] - taken, positions[row] + 1
            return next(islice(every, skipped, None)).frame

        def read(rows: Int64s, to_end: bool) -> Iterator[Chunk]:
            with self.file.wrap_errors():
                yield from in_runs(rows, stacked(video.to_rgb(frame(x)) for x in rows.tolist()))
                if every and to_end and rows[-1] == self.rows - 1:
                    deque(every, 0)  # only the end shows that no frame was dropped

        with ExitStack() as stack:
            video = stack.enter_context(self._opened(in_order := cache is None))
            yield read

    def columns(self, rows: Int64s) -> Arrays:
        return {"timestamp": self._rows.seconds[rows]}

    def content_hash(self) -> int:
        self.file.check_regular()
        return remembered_hash(self.file.path)  # each part of a long video asks for it

    def unread(self) -> Tally:
        return tally_of(OTHER_STREAM, (f"{self.path}/{number}" for number in self._other_streams))

    @cached_property
    def _other_streams(self) -> list[int]:
        with self._opened(in_order=False) as video:
            return video.other_streams

    @cached_property
    def _rows(self) -> _Rows:
        with self._opened(in_order=False, checks_all=True) as video:
            ticks, is_seekable = video.timeline()
            seconds = (ticks - ticks[0]) * float(video.tick_seconds)
        chosen = np.arange(len(ticks))
        if self._fps:
            slots = np.floor((seconds + _SLACK_SECONDS) * self._fps)
            chosen = np.flatnonzero(np.diff(slots, prepend=-1))
        return _Rows(chosen, ticks[chosen] if is_seekable else None, seconds[chosen])

    @contextmanager
    def _opened(self, in_order: bool, checks_all: bool = False) -> Iterator[Video]:
        with open_video(self.file, in_order, checks_all) as video:
            self._other_streams = video.other_streams
            yield video


def _open(listing: Listing, paths: list[str], options: Options) -> Dataset:
    import_extra("av", "video")
    chosen, splits = choose_files(listing, paths, options)
    inputs = [VideoFile(Recording(listing.root / path), path, options.fps) for path in chosen]
    return Dataset(listing.source, InputTable(inputs), label_columns=TIMESTAMP, splits=splits)


_SUFFIXES = ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi"
VIDEO = Format("video", "videos", by_suffix(*_SUFFIXES), _open, ("fps",))
