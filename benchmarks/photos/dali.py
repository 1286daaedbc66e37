"""DALI's CPU pipelines. They decode only the region that is kept."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from pylatent.images.fit import Frames

from .jobs import CENTRE_CROP, MEAN, RESIZED, SIDE, STD, Job


def _pipeline(job: Job, batch_size: int, threads: int, files: Sequence[Path] = ()) -> Any:
    """Build a pipeline that reads the files, or without any is fed the input `jpegs`."""
    from nvidia.dali import Pipeline, fn, types

    # By default it would work ahead, after its own turn. With no GPU stage that gains it nothing.
    options = {"exec_async": False, "exec_pipelined": False, "prefetch_queue_depth": 1}
    with Pipeline(batch_size, threads, device_id=None, seed=0, **options) as pipeline:
        if files:
            jpegs, _ = fn.readers.file(files=[*map(str, files)])
        else:
            jpegs = fn.external_source(name="jpegs", dtype=types.UINT8, no_copy=True)
        if job.augments:
            images = fn.decoders.image_random_crop(jpegs)
        elif job == CENTRE_CROP:
            side = fn.reductions.min(fn.peek_image_shape(jpegs)[:2]) * (SIDE / RESIZED)
            images = fn.decoders.image_crop(jpegs, crop_h=side, crop_w=side)
        else:
            images = fn.decoders.image(jpegs)
        images = fn.resize(images, size=(job.side, job.side), antialias=True)
        if job.augments:
            mean, std = ([255 * x for x in values] for values in (MEAN, STD))
            flips = fn.random.coin_flip()
            images = fn.crop_mirror_normalize(images, mean=mean, std=std, mirror=flips)
        pipeline.set_outputs(images)
    pipeline.build()
    return pipeline


def _run(pipeline: Any, **inputs: Any) -> Frames:
    return np.from_dlpack(pipeline.run(**inputs)[0].as_tensor())


def decoder(job: Job, batch_size: int) -> Callable[[Sequence[Frames]], Frames]:
    """Return a function of JPEG bytes that keeps a pipeline for each thread that calls it."""

    @cache
    def pipeline(thread: int) -> Any:
        return _pipeline(job, batch_size, threads=1)

    return lambda jpegs: _run(pipeline(threading.get_ident()), jpegs=jpegs)


def epochs(
    job: Job, files: Sequence[Path], batch_size: int, threads: int
) -> Callable[[], Iterator[Frames]]:
    """Return a function that makes one pass over the files, with DALI's own reader and threads."""
    pipeline = _pipeline(job, batch_size, threads, files)
    return lambda: (_run(pipeline) for _ in range(len(files) // batch_size))
