"""An image file, as an input."""

import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import xxhash

from ....common.rows import Arrays
from ....images.codecs.bitmap import BadImage
from ....images.decode import MAX_FILE_BYTES, decode
from ....images.fit import Fitting, Frames
from ....images.pixels import Range
from ....io.files import Stamp, stamp_of
from ...input import Input, OnBadRow, ReadFrames, ReadRows

_INT64 = struct.Struct("=q")


class ImageFile(Input):
    """There may be millions, so it holds little and builds no Path until one is asked for."""

    is_single = True
    rows = frames_per_read = 1
    layout = "image"
    _open_bytes: bytes | None = None
    _has_more_frames = False

    def __init__(
        self, root: str, path: str, pixel_range: Range | None, label: int | None, attributes: bytes
    ) -> None:
        self.path = path
        self._root, self._pixel_range = root, pixel_range
        self._label, self._attributes = label, attributes

    @property
    def file(self) -> Path:  # type: ignore[override]
        return Path(self._root, self.path)

    def stamp(self) -> Stamp:
        return stamp_of([os.stat(f"{self._root}/{self.path}")])  # noqa: PTH116

    def listed_labels(self) -> bytes:
        return (b"" if self._label is None else _INT64.pack(self._label)) + self._attributes

    def rows_with_more_frames(self, start: int, stop: int) -> list[str]:
        return [self.path] if self._has_more_frames else []

    def first_encoded(self, count: int) -> list[bytes]:
        with self.naming_the_file():
            return [self._bytes()]

    def labels(self, start: int, stop: int) -> Arrays:
        labels: Arrays = {}
        if self._label is not None:
            labels["labels"] = np.array([self._label][start:stop], np.int64)
        if self._attributes:
            labels["attributes"] = np.frombuffer(self._attributes, np.int8)[None][start:stop]
        return labels

    @contextmanager
    def _open(self, fitting: Fitting, on_bad_row: OnBadRow | None) -> Iterator[ReadFrames]:
        frames, self._open_bytes = self._decode(fitting)
        try:
            yield lambda start, stop: frames[start:stop]
        finally:
            self._open_bytes = None

    @contextmanager
    def _open_rows(self, fitting: Fitting, on_bad_row: OnBadRow | None) -> Iterator[ReadRows]:
        yield lambda rows, _: self._decode(fitting)[0]

    def content_hash(self) -> int:
        """While it is open, of the bytes that were decoded, which are not read again."""
        return int.from_bytes(xxhash.xxh3_64_digest(self._open_bytes or self._bytes()), signed=True)

    def _bytes(self) -> bytes:
        """In few system calls, since each gives up the GIL."""
        descriptor = os.open(f"{self._root}/{self.path}", os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                self.check_regular()
            if status.st_size > MAX_FILE_BYTES:
                raise self.refusal("is over the limit of 1 GiB. Save it smaller.")
            data = os.read(descriptor, status.st_size)
            while len(data) < status.st_size and (more := os.read(descriptor, 1 << 20)):
                data += more
            return data
        finally:
            os.close(descriptor)

    def _decode(self, fitting: Fitting) -> tuple[Frames, bytes]:
        try:
            data = self._bytes()
            frame = decode(data, fitting, self._pixel_range, True, self._note_more_frames)
            return frame[None], data
        except BadImage as error:
            raise self.refusal(str(error)) from error
        except OSError:
            with self.naming_the_file():
                raise

    def _note_more_frames(self) -> None:
        self._has_more_frames = True
