"""Opening a source's video, and gathering its frames into chunks."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from ....common.threads import usable_threads
from ....images.fit import Frames
from ....images.video.decoding import Video
from ....io.files import File
from ...arrays.input import CHUNK_BYTES

# Each costs a few frames of memory, and several videos are open at once.
_MOST_THREADS = 4


class Recording(File):
    """A video file. Players pass over faults that are errors here."""

    remedy = "Restore it, encode it again if it plays"


@contextmanager
def open_video(file: File, in_order: bool, checks_all: bool = False) -> Iterator[Video]:
    """Open a video. Whatever the block raises names the file."""
    threads = min(torch.get_num_threads() if in_order else usable_threads(), _MOST_THREADS)
    with file.pinned(), file.path.open("rb") as opened, Video(opened, threads, checks_all) as video:
        yield video


def stacked(images: Iterable[Frames]) -> Iterator[Frames]:
    """Gather (H, W, C) images into arrays of a few. A video's size may change on the way."""
    stack, count = np.empty((0, 0, 0, 0), np.uint8), 0
    for image in images:
        if count == len(stack) or image.shape != stack.shape[1:]:
            if count:
                yield stack[:count]
            stack, count = np.empty((CHUNK_BYTES // image.size or 1, *image.shape), np.uint8), 0
        stack[count] = image
        count += 1
    if count:
        yield stack[:count]
