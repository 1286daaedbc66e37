"""Getting batches of pixels to where they are wanted: from memory, from files, and to a GPU."""

import warnings
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np
import torch

from ...common.rows import Int64s
from ...common.threads import Stages, serial_if_forked
from ...images.fit import Frames

T = TypeVar("T")


class InMemoryImages:
    """An NHWC array whose rows are copied out on all of torch's threads."""

    def __init__(self, frames: Frames) -> None:
        self.dtype = frames.dtype
        self._planar = not frames.flags.c_contiguous and frames.strides[3] > frames.strides[2]
        dense = np.ascontiguousarray(frames.transpose(0, 3, 1, 2) if self._planar else frames)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*not writable")  # it is only ever read
            self._dense = torch.from_numpy(dense)

    def read(self, rows: Int64s) -> torch.Tensor:
        """Copy these rows into a batch. Planar images stay planar."""
        with serial_if_forked():
            images = self._dense.index_select(0, torch.from_numpy(rows))
        return images.permute(0, 2, 3, 1) if self._planar else images


def prefetch(batches: Iterable[T]) -> Iterator[T]:
    """Keep two batches ready, on a thread that ends once the iterator is dropped."""
    # No `with`, which would wait for the thread. The garbage collector may close an abandoned
    # iterator on that very thread, or on one that it is waiting for.
    return Stages().prefetch(batches, depth=2)


def prefetch_to_gpu(
    batches: Iterable[torch.Tensor], device: torch.device
) -> Iterator[torch.Tensor]:
    """Upload batches on a stream of their own, beside the work on earlier ones."""
    copies = torch.cuda.Stream(device)

    def upload(images: torch.Tensor) -> tuple[torch.Tensor, torch.cuda.Event]:
        with torch.cuda.device(copies.device), torch.cuda.stream(copies):
            # torch keeps a pinned block from reuse until the copies from it are done.
            return images.pin_memory().to(copies.device, non_blocking=True), copies.record_event()

    for images, copied in prefetch(map(upload, batches)):
        stream = torch.cuda.current_stream(copies.device)
        stream.wait_event(copied)
        images.record_stream(stream)  # or a later copy could take its memory while it is in use
        yield images
