"""How long each image holds the GIL, which sets how many cores one process can use.

The estimate is the process's CPU time outside the native calls that release the GIL. It includes
other work that is done without the GIL, such as system calls, and leaves out the time that those
native calls take to convert their arguments.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch

import pylatent
from pylatent import _cpu, _jpeg

from ..extraction import extractor
from ..harness.contest import OURS, Contest, Table
from ..harness.subjects import SUBJECTS
from ..harness.timing import summarise, wait_until_idle
from .jobs import MEAN, STD
from .loading import BATCH
from .sources import frame_jpegs, write_files, write_shards

_RELEASING = (
    (_jpeg, "decode_images"),
    *((_cpu, x) for x in ("read_file", "read_ranges", "fit_images", "preprocess")),
    (_cpu.Encoder, "encode"),
)


def cpu_seconds_outside(call: Callable[[], object], functions: Iterable[tuple[Any, str]]) -> float:
    """Return the CPU time of `call` on all threads, less that spent in the named functions."""
    inside: list[float] = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **options: Any) -> Any:
            start = time.thread_time()
            try:
                return function(*args, **options)
            finally:
                inside.append(time.thread_time() - start)

        return wrapper

    with ExitStack() as stack:
        for owner, name in functions:
            stack.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        wait_until_idle()
        start = time.process_time()
        call()
        return time.process_time() - start - sum(inside)


def _jobs(count: int, scratch: Path) -> dict[str, Callable[[], object]]:
    model, folder = SUBJECTS["Burgess"].model(), scratch / "images"
    # Small, so that decoding takes little time, but not the model's size, so that each is resized.
    files = write_files(folder, frame_jpegs(min(count, 256), side=80), count)
    write_shards(scratch / "tars", files, 4)
    batches = [[*map(str, files[start : start + BATCH])] for start in range(0, count, BATCH)]
    loader = pylatent.Loader(
        pylatent.open_dataset(folder, size=64),
        BATCH,
        pylatent.Preprocess(MEAN, STD, mirror=True),
        train=True,
        random_resized_crop=True,
        rank=0,
        world_size=1,
    )
    return {
        "`decode_images`": lambda: deque((pylatent.decode_images(x, 64) for x in batches), 0),
        "`Loader`, random resized crop": partial(deque, loader, 0),
        "`extract`, a folder": extractor(folder, model, scratch / "from images"),
        "`extract`, tar shards": extractor(scratch / "tars", model, scratch / "from tars"),
    }


def measure(rounds: int) -> dict[str, Table]:
    count, threads, table = 20_000 if rounds > 1 else 8, torch.get_num_threads(), {}
    torch.set_num_threads(1)  # so that a native call does all its work on the calling thread
    try:
        with TemporaryDirectory() as scratch:
            for name, job in _jobs(count, Path(scratch)).items():
                job()  # the first call imports modules and fills caches
                seconds = [cpu_seconds_outside(job, _RELEASING) for _ in range(min(rounds, 3))]
                table[name] = Contest(items=count, times={OURS: summarise(seconds)}, absent={})
    finally:
        torch.set_num_threads(threads)
    return {"gil": table}
