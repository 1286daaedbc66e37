"""Reading an input whose rows are counted only by reading them, as a video's are.

It is cut into blocks as it comes. Each block is then a counted task, whose rows are in memory.
"""

import time
from collections.abc import Iterator
from contextlib import closing

import numpy as np
import torch

from ..common.rows import Arrays, Int64s
from ..datasets.gather import decode_chunk
from ..datasets.input import Chunk
from ..errors import PylatentError
from ..images.fit import Frames
from ..store.shard import NOT_COUNTED
from .job import Job
from .open_input import OpenInput, Parts, rows_in_a_part
from .plan import Task

# Rows wait no longer than this for their block to fill, as they would with a low `fps`.
_BLOCK_SECONDS = 5.0


class Block(OpenInput):
    """Fitted rows of one original size, which stand in for the open input."""

    def __init__(self, whole: OpenInput, task: Task, size: tuple[int, ...], room: Frames) -> None:
        super().__init__(whole.input)
        self.stamp, self.hash = whole.stamp, whole.hash
        self.size, self.is_last, self._due = size, False, time.monotonic() + _BLOCK_SECONDS
        self._task, self._frames, self._values = task, room, list[dict[str, float]]()

    @property
    def task(self) -> Task:
        """Its rows of the input."""
        return self._task._replace(stop=self._task.start + len(self._values))

    @property
    def is_complete(self) -> bool:
        """Whether it should take no more rows."""
        return len(self._values) == len(self._frames) or time.monotonic() > self._due

    @property
    def rows(self) -> int:
        return self.task.stop if self.is_last else NOT_COUNTED

    def add(self, frame: Frames, values: dict[str, float]) -> None:
        """Take the next row."""
        self._frames[len(self._values)] = frame
        self._values.append(values)

    def read(self, task: Task, job: Job) -> Parts:
        frames = self._frames[task.start - self._task.start :][: task.rows]
        yield Chunk(np.arange(task.start, task.stop), frames), self.size

    def columns(self, rows: Int64s) -> Arrays:
        own = rows - self._task.start
        return {name: np.array([x[name] for x in self._values])[own] for name in self._values[0]}


def stream_blocks(task: Task, job: Job, ahead: int) -> Iterator[Block | PylatentError]:
    """Yield all of an input as blocks. If it fails, the last item is the error.

    The first `ahead` blocks are read at the same time as other inputs'.
    """
    source, block, most = task.input, None, rows_in_a_part(job)
    # With a clip for each core, a decoder's own threads only add work.
    one_thread_up_to = ahead * most if job.streamed_inputs >= torch.get_num_threads() else 0
    try:
        with source.file.held(), closing(source.stream(one_thread_up_to)) as chunks:
            (whole := OpenInput(source)).take_version(task)
            for row, (chunk, values) in enumerate(chunks):
                # Each is fitted by itself, while it is still in the core's cache.
                frame = decode_chunk(source, chunk, job.fitting).frames[0]
                size = chunk.images.shape[1:3]  # type: ignore[union-attr]
                if block is None or size != block.size or block.is_complete:
                    yield from filter(None, [block])
                    room = np.empty((most, *frame.shape), frame.dtype)
                    block = Block(whole, task._replace(start=row), size, room)
                block.add(frame, values)
    except PylatentError as error:
        yield error
    else:
        assert block
        block.is_last = True
        yield block
