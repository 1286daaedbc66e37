"""From JPEG files to batches, with ImageNet's transforms for validation and for training."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

import pylatent
from pylatent.images.fit import Frames

from ..harness.contest import (
    DALI,
    LIMIT,
    OURS,
    PILLOW,
    SIMPLEJPEG,
    SPDL,
    TORCHVISION_IO,
    Contest,
    Table,
    Ways,
    contender_of,
    fewer_rounds,
    not_installed,
    tuned_contest,
)
from ..harness.threads import pool
from . import dali, jobs, peers
from .jobs import CENTRE_CROP, RANDOM_CROP, Job
from .sources import Photos, load_photos, mosaics, write_files

BATCH = 256  # ours. The peers are faster with smaller batches, so they may use those.
_RAMPS, _CHECKED = 64, 32
_FIT: dict[str, Any] = {"fit": "resize-crop", "crop_fraction": jobs.SIDE / jobs.RESIZED}

# Makes one pass over the files, gives each batch to a function, and returns what that returned.
Epoch = Callable[[Callable[[Frames], Any]], list[Any]]


def _chunks(files: Sequence[Path], size: int) -> list[Sequence[Path]]:
    return [files[start : start + size] for start in range(0, len(files), size)]


def _in_turn(batches: Callable[[], Iterable[Any]]) -> Epoch:
    return lambda use: [use(np.asarray(batch)) for batch in batches()]


def _ours(job: Job, files: Sequence[Path]) -> Epoch:
    if not job.augments:
        decode = partial(pylatent.decode_images, size=job.side, **_FIT)
        return _in_turn(partial(map, decode, _chunks(files, BATCH)))
    loader = pylatent.Loader(
        pylatent.open_dataset(files[0].parent, size=job.side, **_FIT),
        min(BATCH, len(files)),
        pylatent.Preprocess(jobs.MEAN, jobs.STD, mirror=True),
        train=True,
        random_resized_crop=True,
        drop_last=True,
        rank=0,
        world_size=1,
    )
    return _in_turn(lambda: (images for images, _ in loader))


def _load(decoder: peers.Decoder, files: Sequence[Path]) -> Frames:
    return decoder([*map(peers.read, files)])


def _load_shared(decoder: peers.Decoder, files: Sequence[Path]) -> Any:
    return torch.from_numpy(_load(decoder, files)).share_memory_()


def _on_threads(decoder: peers.Decoder, chunks: list[Sequence[Path]]) -> Epoch:
    spread = pool(torch.get_num_threads()).map
    return lambda use: list(spread(lambda files: use(_load(decoder, files)), chunks))


def _in_data_loader(decoder: peers.Decoder, chunks: Any) -> Epoch:
    loader = DataLoader(
        chunks,
        batch_size=None,
        collate_fn=partial(_load_shared, decoder),
        num_workers=torch.get_num_threads(),
        persistent_workers=True,
    )
    return _in_turn(loader.__iter__)


def _in_spdl_pipeline(decoder: peers.Decoder, chunks: list[Sequence[Path]]) -> Epoch:
    from spdl.pipeline import PipelineBuilder

    def epoch(use: Callable[[Frames], Any]) -> list[Any]:
        cores = torch.get_num_threads()
        stages = PipelineBuilder().add_source(chunks)
        options = {"concurrency": cores, "executor": pool(cores), "output_order": "input"}
        stages = stages.pipe(lambda files: use(_load(decoder, files)), **options)
        pipeline = stages.add_sink(cores).build(num_threads=1)
        with pipeline.auto_stop():
            return list(pipeline)

    return epoch


def peer_epochs(job: Job, files: Sequence[Path], dct_scaled: bool = False) -> dict[str, Epoch]:
    """Return every way of every peer. None decodes anything between its calls."""
    cores = torch.get_num_threads()
    size = max(1, len(files) // (16 * cores))
    chunks, ways = _chunks(files, size), {}
    for name, decoder in peers.decoders(job, size, dct_scaled).items():
        ways[name], peer = _on_threads(decoder, chunks), contender_of(name)
        if peer in (TORCHVISION_IO, PILLOW):
            ways[f"{peer}: DataLoader"] = _in_data_loader(decoder, chunks)
        elif peer == SPDL:
            ways[f"{peer}: its own pipeline"] = _in_spdl_pipeline(decoder, chunks)
        elif peer == DALI:
            epochs = dali.epochs(job, files, min(BATCH, len(files)), cores)
            ways[f"{peer}: its own reader and threads"] = _in_turn(epochs)
    return ways


def _decoding_alone(jpegs: list[bytes], count: int) -> Ways:
    """Return calls that decode whole photos, from memory and into memory that is reused."""
    cores = torch.get_num_threads()

    def decode(layout: str, numbers: Iterable[int]) -> None:
        for number in numbers:
            peers.simple_decode(jpegs[number % len(jpegs)], layout)

    def epoch(layout: str) -> None:
        # The threads share one iterator, so they finish together.
        list(pool(cores).map(partial(decode, layout), [iter(range(count))] * cores))

    return {f"{LIMIT}: {layout}": partial(epoch, layout) for layout in ("RGB", "RGBX")}


def _contest(
    job: Job, photos: Photos, count: int, rounds: int, dct_scaled: bool = False
) -> Contest:
    def epochs(files: Sequence[Path]) -> dict[str, Epoch]:
        return {OURS: _ours(job, files), **peer_epochs(job, files, dct_scaled)}

    with TemporaryDirectory() as scratch:
        if job.augments:
            ramps = write_files(Path(scratch, "ramps"), [jobs.ramp()], _RAMPS)
            for name, epoch in epochs(ramps).items():
                jobs.check_random_crops(name, np.concatenate(epoch(np.copy)))
        ways = epochs(write_files(Path(scratch, "photos"), photos.jpegs, count))
        expected = None if job.augments else jobs.reference(photos.jpegs[:_CHECKED], job)
        for name, epoch in ways.items():  # this pass also starts the workers
            if expected is None:
                assert sum(epoch(len)) == count, name
                continue
            images = np.concatenate(epoch(np.copy))
            assert len(images) == count, name
            jobs.check_pixels(name, images[: len(expected)], expected)
            assert name != OURS or np.array_equal(images[: len(expected)], expected)
        calls: dict[str, Callable[[], object]] = {x: partial(ways[x], len) for x in ways}
        absent = peers.absent_peers()
        if not_installed([SIMPLEJPEG]):
            absent[LIMIT] = "simplejpeg is not installed"
        else:
            calls |= _decoding_alone(photos.jpegs, count)
        contest = tuned_contest(calls, count, fewer_rounds(rounds), absent)
    contest["source"] = photos.describe()
    return contest


def measure(rounds: int, folder: Path | None) -> dict[str, Table]:
    cores = torch.get_num_threads()
    count = 2 * BATCH * cores if rounds > 1 else 4
    photos = load_photos(folder, count)
    table = {
        "Centre crop": _contest(CENTRE_CROP, photos, count, rounds),
        "Random resized crop": _contest(RANDOM_CROP, photos, count, rounds),
    }
    if rounds > 1:
        large = mosaics(photos, 4032, 3024, count=4)
        contest = _contest(CENTRE_CROP, large, 8 * cores, rounds, dct_scaled=True)
        table["12 megapixels, centre crop"] = contest
    return {"photos": table}
