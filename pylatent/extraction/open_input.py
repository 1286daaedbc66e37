"""An input while its rows are read, in chunks of what one thread should take at a time."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress

import numpy as np

from ..common.rows import Arrays, Int64s
from ..datasets import encoded
from ..datasets.gather import decode_chunk
from ..datasets.input import Chunk, Input, Read
from ..errors import PylatentError
from ..images.batch import Encoded
from ..images.fit import Frames
from .job import Job
from .plan import Task

FITTED_BYTES = 8 << 20  # what a chunk may come to once it is fitted, with its views or cameras
_MAX_SCALE = 4
_FILES_PER_SAMPLE = 64

# Each chunk with the height and width that its pixels had, or () if they are still image files.
Parts = Iterator[tuple[Chunk, tuple[int, ...]]]


class OpenInput(ExitStack):
    """Stays open from task to task, so that a long compressed file is inflated once.

    If its last rows fall to another worker, it closes when the last reference to it goes.
    """

    def __init__(self, source: Input, error: PylatentError | None = None) -> None:
        super().__init__()
        self.input, self.error = source, error
        self._reads: list[Read] = []

    @property
    def rows(self) -> int:
        """How many rows the whole input has."""
        return self.input.rows

    def take_version(self, task: Task) -> None:
        """Note the input's hash, before any of its rows is read."""
        if task.stamp:
            with self.input.file.wrap_errors():
                # This machine's stamp, which may not be that of the one that planned.
                self.stamp = self.input.stamp()
                self.hash = task.content_hash or self.input.content_hash()

    def read(self, task: Task, job: Job) -> Parts:
        """Open it if need be, and return a task's rows, which are read as they are taken."""
        source = self.input
        if not self._reads:
            self.take_version(task)
            self._reads = [self.enter_context(camera.open()) for camera in source.cameras]
        rows, to_end = np.arange(task.start, task.stop), task.stop == source.rows
        if job.cameras:
            return self._side_by_side(rows, to_end, job)
        return (x for chunk in self._reads[0](rows, to_end) for x in _in_parts(source, chunk, job))

    def columns(self, rows: Int64s) -> Arrays:
        """Return those rows of the input's columns."""
        return self.input.columns(rows)

    def check(self, task: Task) -> None:
        """Raise unless the input is still the one that was planned and hashed."""
        if not task.stamp:
            return
        with self.input.file.wrap_errors():
            now = self.input.stamp()
            if now.portable != task.stamp.portable or (
                now != self.stamp and self.input.content_hash() != self.hash
            ):
                raise self.input.file.changed("during the run. Run the command again.")

    def _side_by_side(self, rows: Int64s, to_end: bool, job: Job) -> Parts:
        """Yield chunks that have each row's fitted frames together, one for each camera."""

        def fitted(camera: Input, read: Read, some: Int64s) -> Iterator[Frames]:
            for chunk in read(some, bool(to_end and some[-1] == rows[-1])):
                frames, errors, *_ = decode_chunk(camera, chunk, job.fitting)
                if errors:
                    raise errors[min(errors)]
                yield frames

        step = rows_in_a_part(job)
        for some in (rows[start : start + step] for start in range(0, len(rows), step)):
            pairs = zip(self.input.cameras, self._reads, strict=True)
            frames = np.stack([np.concatenate([*fitted(*pair, some)]) for pair in pairs], 1)
            yield Chunk(some, frames.reshape(-1, *frames.shape[2:])), ()


def rows_in_a_part(job: Job) -> int:
    """Return how many fitted rows a chunk may have."""
    return max(FITTED_BYTES // (job.sample[0].size * job.frames_per_row), 1)


def _in_parts(source: Input, chunk: Chunk, job: Job) -> Parts:
    """Split a chunk into what one thread should take at a time."""
    if isinstance(chunk.images, Encoded):
        # Passing a part on holds the GIL, so many threads need larger parts.
        scale = min(max(job.settings.threads // 8, 1), _MAX_SCALE)
        size = chunk.nbytes + _bytes_on_disk(chunk.images)
        by_bytes = max(size / encoded.CHUNK_BYTES, len(chunk.rows) / rows_in_a_part(job))
        count = math.ceil(max(by_bytes / scale, len(chunk.rows) / encoded.CHUNK_IMAGES))
        yield from ((part, ()) for part in chunk.split(math.ceil(len(chunk.rows) / count)))
        return
    # Pixels are fitted at once, so that many large frames can be read ahead in little memory.
    for part in chunk.split(rows_in_a_part(job)):
        frames = decode_chunk(source, part, job.fitting).frames
        yield part._replace(images=frames), chunk.images.shape[1:3]


def _bytes_on_disk(images: Encoded) -> int:
    """Estimate the size of the files that are still to be read, from a few of them."""
    paths = [item for item in images.data[::_FILES_PER_SAMPLE] if isinstance(item, str)]
    size = 0
    for path in paths:
        with suppress(OSError, ValueError):  # it fails when it is read
            size += os.path.getsize(path)  # noqa: PTH202
    return size * len(images.data) // len(images.data[::_FILES_PER_SAMPLE])
