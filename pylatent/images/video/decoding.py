"""A video's frames and their times, through PyAV.

Times are in ticks of the file's own clock. They come from the packets, of which each must give
one frame, so a frame that the decoder drops is an error and never a silent gap.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from fractions import Fraction
from heapq import heappop, heappush
from itertools import chain, dropwhile
from typing import IO, Any, NamedTuple

import numpy as np

from ...common.rows import Int64s
from ...common.threads import cancellation_check
from ...errors import Ambiguous, import_extra
from .containers import demuxer_of
from .rgb import ToRgb

MAX_PIXELS = 8192 * 8192
# A file can name others, or addresses. With no protocol allowed, FFmpeg can open none of them.
_CONTAINER_OPTIONS = {"protocol_whitelist": "none", "max_pixels": str(MAX_PIXELS)}
_BUFFER_BYTES = 1 << 17
_VP8_IS_SHOWN = 0x10


class Timed(NamedTuple):
    """A decoded frame."""

    tick: int
    frame: Any


_NOTHING = Timed(-(2**63), None)


class Timeline(NamedTuple):
    """The ticks of all frames, in order."""

    ticks: Int64s
    is_seekable: bool  # whether a frame can be told by its own time, after a jump


class Video(ExitStack):
    """The main video stream of an open file, for one of `frames`, `frame_at` and `timeline`."""

    def __init__(self, file: IO[bytes], threads: int, checks_all: bool) -> None:
        super().__init__()
        av, self._demuxer = import_extra("av", "video"), demuxer_of(file, checks_all)
        options = {"buffer_size": _BUFFER_BYTES, "metadata_errors": "replace"}
        self._container = self.enter_context(
            av.open(file, "r", self._demuxer, _CONTAINER_OPTIONS, **options)
        )
        is_cover = av.stream.Disposition.attached_pic
        videos = [x for x in self._container.streams.video if not x.disposition & is_cover]
        if not videos:
            raise Ambiguous("holds no video. Leave it out with `exclude`.")
        best = self._container.streams.best("video")
        self._stream = stream = best if best in videos else videos[0]
        if (codec := stream.codec_context) is None:
            raise Ambiguous("has a codec that PyAV cannot decode. Encode it again, as H.264.")
        # H.264 marks its damaged frames anyway, and would take a start in an open GOP for an error.
        on_errors = "0" if codec.name == "h264" else "explode"
        codec.options = {"err_detect": on_errors, "max_pixels": str(MAX_PIXELS)}
        codec.thread_count, codec.thread_type = threads, "AUTO"
        self.other_streams = [x.index for x in videos if x is not stream]
        self.tick_seconds: Fraction = stream.time_base
        self.start: int = stream.start_time or 0
        self.to_rgb = ToRgb(av.video.reformatter.VideoReformatter(), stream.sample_aspect_ratio)
        self._cursor: Iterator[Timed] | None = None
        self._current = _NOTHING
        # That cycle would keep the decoder's threads, for which a forked process then waits.
        self.callback(setattr, self, "_cursor", None)

    def use_one_thread_up_to(self, frames: int) -> None:
        """Use one thread if the header gives at most `frames`. A wrong header costs only speed."""
        microseconds, rate = self._container.duration, self._stream.guessed_rate
        if microseconds and rate and 0 < microseconds * rate / 1_000_000 <= frames:
            self._stream.codec_context.thread_count = 1

    def frames(self) -> Iterator[Timed]:
        """Yield every frame. Their times are put in order, since some muxers get that wrong."""
        return self._decode(self._packets(), trusts_times=False)

    def timeline(self) -> Timeline:
        """Read every packet, but decode only the first frame."""
        packets, ticks = self._packets(), list[int]()

        def noted() -> Iterator[tuple[Any, int | None]]:
            for packet, tick in packets:
                ticks.extend(() if tick is None else (tick,))
                yield packet, tick

        first = next(self._decode(noted(), trusts_times=False)).tick
        ticks += (tick for _, tick in packets if tick is not None)
        in_file = np.array(ticks, np.int64)
        ordered = np.sort(in_file[in_file >= first])
        codec = self._stream.codec_context
        lacks_order = codec.has_b_frames and (np.diff(in_file) >= 0).all()
        has_palette = codec.pix_fmt == "pal8"  # which may come only with the first frame
        return Timeline(ordered, bool(np.diff(ordered).all() and not (lacks_order or has_palette)))

    def frame_at(self, tick: float, tolerance: float) -> Any:
        """Return the frame at a later time than the last. It jumps where that saves work."""
        earliest = tick - tolerance
        if self._cursor is None or self._has_key_frame_by(int(earliest)):
            self._cursor = self._seek(int(earliest), tick + tolerance)
            self._current = next(self._cursor, _NOTHING)
        if self._current.tick < earliest:
            later = (found for found in self._cursor if found.tick >= earliest)
            self._current = next(later, self._current)
        if abs(self._current.tick - tick) > tolerance:
            raise ValueError(f"it has no frame at {self._seconds(tick)}")
        return self._current.frame

    def _has_key_frame_by(self, tick: int) -> bool:
        """Tell whether the index has one before that time, and well after the last frame read."""
        if (tick - self._current.tick) * self.tick_seconds < 1:
            return False
        entries = self._stream.index_entries
        number = entries.search_timestamp(tick)
        return bool(number >= 0 and entries[number].timestamp > self._current.tick)

    def _seek(self, tick: int, latest: float) -> Iterator[Timed]:
        """Decode from a key frame. An index may lead too far, so this steps back until it has."""
        step = 0
        while True:
            is_start = tick - step <= self.start
            if self._cursor or step or not is_start:
                self._container.seek(max(tick - step, self.start), stream=self._stream)
            frames = self._decode(self._packets(), trusts_times=True)
            if is_start:
                return frames
            if (first := next(frames, None)) and first.tick <= latest:
                return chain([first], frames)
            step = 2 * step or int(1 / self.tick_seconds) + 1

    def _packets(self) -> Iterator[tuple[Any, int | None]]:
        """Yield each packet from a key frame on, with the time of its frame if that is shown."""
        is_vp8 = self._stream.codec_context.name in ("vp8", "libvpx")
        packets = (packet for packet in self._container.demux(self._stream) if packet.size)
        for packet in dropwhile(lambda packet: not packet.is_keyframe, packets):
            cancellation_check()()
            tick = packet.dts if packet.pts is None or self._demuxer == "avi" else packet.pts
            if packet.is_corrupt:
                raise ValueError(f"its packet at byte {packet.pos} is cut short")
            is_hidden = is_vp8 and not memoryview(packet)[0] & _VP8_IS_SHOWN
            packet.pts = tick
            yield packet, None if packet.is_discard or is_hidden else tick

    def _decode(
        self, packets: Iterable[tuple[Any, int | None]], trusts_times: bool
    ) -> Iterator[Timed]:
        waiting, first = list[int](), None
        key_tick: Any = None
        for packet, tick in chain(packets, [(None, None)]):  # None empties the decoder
            key_tick = packet.pts if packet and key_tick is None else key_tick
            if tick is not None and (first is None or tick >= first):
                heappush(waiting, tick)
            for frame in self._stream.codec_context.decode(packet):
                if frame.pts is None:
                    raise ValueError("one of its frames has no time")
                # Frames that are shown before the first key frame may need what came before it.
                if first is None:
                    first = min(frame.pts, key_tick)
                    waiting = sorted(tick for tick in waiting if tick >= first)
                if not waiting:
                    raise ValueError("it decodes to more frames than it has packets")
                own = heappop(waiting)
                if frame.is_corrupt or (trusts_times and own != frame.pts):
                    raise ValueError(f"its frame at {self._seconds(own)} cannot be decoded")
                yield Timed(own, frame)
        if first is not None and waiting:
            raise ValueError(f"{len(waiting):,} of its frames cannot be decoded")
        if first is None and not trusts_times:
            raise ValueError("none of its frames can be decoded")

    def _seconds(self, tick: float) -> str:
        return f"{(tick - self.start) * float(self.tick_seconds):.3f} s"
