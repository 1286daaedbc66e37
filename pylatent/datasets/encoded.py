"""What all formats share whose files hold many encoded images."""

import io
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from ..common.rows import Int64s
from ..common.threads import parallel_map
from ..errors import PylatentError
from ..images.codecs.bitmap import BadImage
from ..images.decode import MAX_FILE_BYTES, decode
from ..images.fit import Fitting, Frames
from ..io.compression import is_compressed, open_unpacked
from . import gather
from .gather import Cache
from .input import Input, OnBadRow, ReadFrames, ReadRows
from .options import Options

# Encoded bytes that are held at once.
_BYTES_AT_ONCE = 64 << 20


class Shard(Input):
    format: str
    frames_per_read = 128
    turns_upright = True

    def __init__(self, file: Path, path: str, options: Options) -> None:
        super().__init__(file, path)
        self.options = options
        self._more_frames = set[int]()

    @property
    @abstractmethod
    def extents(self) -> Int64s:
        """Each row's offset and length in the unpacked file."""

    @abstractmethod
    def image_in(self, row: int, data: bytes) -> bytes:
        """The encoded image in the bytes of a row's extent."""

    @property
    def unpacked_end(self) -> int:
        """How much of the unpacked file its rows need."""
        return int(self.extents.sum(1).max(initial=0))

    def reader(self, stream: IO[bytes]) -> Callable[[int], bytes]:
        """Return a function from a row to its bytes in the unpacked file."""

        def read(row: int) -> bytes:
            offset, size = self.extents[row].tolist()
            if size > MAX_FILE_BYTES:
                raise self.refusal("holds an image that is over the limit of 1 GiB. Remove that.")
            stream.seek(offset)
            return stream.read(size)

        return read

    def first_encoded(self, count: int) -> Iterator[bytes]:
        """Yield the first rows' images, one at a time."""
        with self.naming_the_file():
            rows = range(min(count, self.rows))
            with open_unpacked(self.file) as stream:
                read = self.reader(stream)
                for row in rows:
                    with suppress(BadImage):
                        yield self.image_in(row, read(row))

    def rows_with_more_frames(self, start: int, stop: int) -> list[str]:
        rows = sorted(row for row in self._more_frames.copy() if start <= row < stop)
        return self.ids_at(np.array(rows, np.int64))

    @property
    def rows(self) -> int:
        return len(self.extents)

    @property
    def layout(self) -> str:
        return self.format

    def check(self, fitting: Fitting) -> None:
        if fitting.channels not in (None, 1, 3):
            raise self.refusal(f"holds images, but the model takes {fitting.channels} channels.")

    @contextmanager
    def _open(self, fitting: Fitting, on_bad_row: OnBadRow | None) -> Iterator[ReadFrames]:
        with self._open_rows(fitting, on_bad_row) as read:
            yield lambda start, stop: read(np.arange(start, stop), False)

    @contextmanager
    def _open_rows(self, fitting: Fitting, on_bad_row: OnBadRow | None) -> Iterator[ReadRows]:
        with self.naming_the_file():
            _ = self.extents
            stream = open_unpacked(self.file)
        with stream:
            read = self.reader(stream)
            yield lambda rows, _: self._frames(read, rows, fitting, on_bad_row)

    def at_random(self, fitting: Fitting, cache: Cache) -> ReadRows | None:
        """A plain file needs nothing more. A compressed one is kept inflated, but not decoded."""
        with self.naming_the_file():
            size = self.unpacked_end
            if not is_compressed(self.file) or size > gather.CACHE_BYTES:
                return None

            def inflate() -> bytes:
                with open_unpacked(self.file) as stream:
                    return stream.read(size)

            data = cache.get(self, size, inflate)
        return lambda rows, _: self._frames(self.reader(io.BytesIO(data)), rows, fitting, None)

    def encoded(
        self, read: Callable[[int], bytes], rows: Int64s
    ) -> Iterator[list[tuple[int, bytes]]]:
        """Those rows' bytes, a bounded number at a time."""
        some, held = [], 0
        for row in rows.tolist():
            with self.naming_the_file():
                some.append((row, data := read(row)))
            if (held := held + len(data)) > _BYTES_AT_ONCE:
                yield some
                some, held = [], 0
        yield some

    def _frames(
        self,
        read: Callable[[int], bytes],
        rows: Int64s,
        fitting: Fitting,
        on_bad_row: OnBadRow | None,
    ) -> Frames:
        def decoded(item: tuple[int, bytes]) -> Frames | str:
            try:
                data = self.image_in(*item)
                note = partial(self._more_frames.add, item[0])
                return decode(data, fitting, self.options.pixel_range, self.turns_upright, note)
            except BadImage as error:
                return f"{self.file}:{self.names_at(np.array(item[:1]))[0]}: {error}"

        results = [one for some in self.encoded(read, rows) for one in parallel_map(decoded, some)]
        shapes = dict.fromkeys(one.shape for one in results if not isinstance(one, str))
        if len(shapes) > 1:
            first, second, *_ = shapes
            raise self.refusal(f"has images of {first} and of {second}. Give a `size`.")
        shape = next(iter(shapes), fitting.shape_of((1, 1, 3)))
        frames = np.zeros((len(rows), *shape), fitting.dtype_of(np.uint8, False, self.max_value))
        for row, frame, result in zip(rows.tolist(), frames, results, strict=True):
            if not isinstance(result, str):
                frame[...] = result
            elif on_bad_row:
                on_bad_row(row, result)
            else:
                raise PylatentError(result)
        return frames
