"""Getting batches of pixels to where they are wanted: from memory, from files, and to a GPU."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch

from ...common.rows import Int64s
from ...common.threads import serial_if_forked
from ...images.fit import Frames

_DEPTH = 2

Result = TypeVar("Result")


class Gather:
    """Picks rows of an array, on all of torch's threads. Planar images stay planar."""

    def __init__(self, frames: Frames) -> None:
        self.frame_shape, self.dtype = frames.shape[1:], frames.dtype
        self._planar = not frames.flags.c_contiguous and frames.strides[3] > frames.strides[2]
        dense = np.ascontiguousarray(frames.transpose(0, 3, 1, 2) if self._planar else frames)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*not writable")  # it is only ever read
            self._dense = torch.from_numpy(dense)

    def __call__(self, rows: Int64s) -> torch.Tensor:
        with serial_if_forked():
            images = self._dense.index_select(0, torch.from_numpy(rows))
        return images.permute(0, 2, 3, 1) if self._planar else images


def ahead(read: Callable[[Int64s], Result], batches: Iterable[Int64s]) -> Iterator[Result]:
    """`map`, on a thread that keeps a few results ready."""
    pool = ThreadPoolExecutor(1, "pylatent-loader")
    waiting: deque[Future[Result]] = deque()
    try:
        for rows in batches:
            waiting.append(pool.submit(read, rows))
            if len(waiting) > _DEPTH:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def on_gpu(
    read: Callable[[Int64s], torch.Tensor], batches: Iterable[Int64s], device: torch.device
) -> Iterator[torch.Tensor]:
    """The copies run on a stream of their own, beside the work on earlier batches."""
    copies = torch.cuda.Stream(device)

    def upload(rows: Int64s) -> tuple[torch.Tensor, torch.cuda.Event]:
        with torch.cuda.device(copies.device), torch.cuda.stream(copies):
            # torch keeps a pinned block from reuse until the copies from it are done.
            images = read(rows).pin_memory().to(copies.device, non_blocking=True)
            return images, copies.record_event()

    for images, copied in ahead(upload, batches):
        stream = torch.cuda.current_stream(copies.device)
        stream.wait_event(copied)
        images.record_stream(stream)  # or a later copy could take its memory while it is in use
        yield images
