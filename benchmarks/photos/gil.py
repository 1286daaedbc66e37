"""How long each image holds the GIL, which sets how many cores one process can use.

A timer interrupts whichever thread is using the CPU, and counts how often that one has the GIL.
"""

import ctypes
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pylatent

from ..extraction import extractor
from ..harness.contest import OURS, Contest, Table
from ..harness.subjects import SUBJECTS
from ..harness.timing import summarise
from .jobs import MEAN, STD
from .loading import BATCH
from .sources import frame_jpegs, write_files, write_shards


def build_sampler(folder: Path) -> ctypes.CDLL:
    """Compile and load the tick handler. One in Python would always find itself holding the GIL."""
    source, library = Path(__file__).with_name("gil_sampler.c"), folder / "gil_sampler.so"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    sampler = ctypes.CDLL(str(library))
    sampler.install()
    return sampler


def count_ticks(
    call: Callable[[], object], sampler: ctypes.CDLL, least: float
) -> tuple[float, int, int]:
    """Repeat a call for `least` seconds. Return its CPU time, the ticks, and those with the GIL."""
    ticks, with_gil = (ctypes.c_long.in_dll(sampler, name) for name in ("ticks", "ticks_with_gil"))
    ticks.value = with_gil.value = calls = 0
    start = time.process_time()
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    try:
        while not ticks.value or time.process_time() - start < least:
            call()
            calls += 1
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return (time.process_time() - start) / calls, ticks.value, with_gil.value


def _jobs(count: int, scratch: Path) -> dict[str, Callable[[], object]]:
    model, folder = SUBJECTS["Burgess"].model(), scratch / "images"
    # Small, so that decoding takes little time, but not the model's size, so that each is resized.
    files = write_files(folder, frame_jpegs(min(count, 256), side=80), count)
    write_shards(scratch / "tars", files, 4)
    write_shards(scratch / "labelled", files, 4, {".cls": b"7"})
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
        "`extract`, tar shards with labels": extractor(
            scratch / "labelled", model, scratch / "from labelled"
        ),
    }


def measure(rounds: int) -> dict[str, Table]:
    count, least = (50_000, 3) if rounds > 1 else (8, 0)
    table = {}
    with TemporaryDirectory() as scratch:
        sampler = build_sampler(Path(scratch))
        for name, job in _jobs(count, Path(scratch)).items():
            job()  # the first call imports modules and fills caches
            counts = [count_ticks(job, sampler, least) for _ in range(min(rounds, 3))]
            seconds = [spent * max(with_gil, 1) / ticks for spent, ticks, with_gil in counts]
            table[name] = Contest(items=count, times={OURS: summarise(seconds)}, absent={})
    return {"gil": table}
