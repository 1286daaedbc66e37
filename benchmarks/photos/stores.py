"""A whole extraction, from JPEGs in a folder or in tar shards to latents on disk."""

import os
import tarfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from pylatent.images.fit import Frames
from pylatent.models import Model

from ..extraction import extractor
from ..harness.contest import (
    LIMIT,
    ORT,
    OURS,
    PHOTO_PEERS,
    SHORTCUTS,
    Contest,
    Table,
    fewer_rounds,
    not_installed,
    then_onnx,
    tuned_contest,
)
from ..harness.runtimes import Runtimes
from ..harness.subjects import SUBJECTS
from ..harness.threads import pool
from . import jobs, peers
from .sources import Photos, frame_jpegs, load_photos, write_files, write_shards

_BATCH, _CHECKED = 32, 32


def _members(shard: Path) -> Iterator[peers.Jpeg]:
    with tarfile.open(shard, "r:") as archive:
        for member in archive:
            yield peers.read(shard, member.size, member.offset_data)


def threaded_pipeline(
    decoder: peers.Decoder, encode: Callable[[Frames], Any], source: Path, out: Path
) -> None:
    """Read, decode and encode one shard, or one batch of files, per core."""

    def latents(jpegs: Iterator[peers.Jpeg]) -> list[Any]:
        return [encode(decoder(batch)) for batch in iter(lambda: [*islice(jpegs, _BATCH)], [])]

    files = sorted(source.iterdir())
    batches = (map(peers.read, files[n : n + _BATCH]) for n in range(0, len(files), _BATCH))
    parts = map(_members, files) if files[0].suffix == ".tar" else batches
    results = [x for part in pool(torch.get_num_threads()).map(latents, parts) for x in part]
    np.savez(out, *map(np.concatenate, zip(*results, strict=True)))


def _check(name: str, fields: Sequence[Frames], model: Model, frames: Frames, count: int) -> None:
    """Raise unless there are `count` latents, and the first are the model's for these frames."""
    for found, expected in zip(fields, model.encode(frames).values(), strict=True):
        assert len(found) == count, name
        np.testing.assert_allclose(found[: len(frames)], expected, 0, 1e-4, err_msg=name)


def _photos(photos: Photos, count: int, scratch: Path, rounds: int) -> dict[str, Table]:
    model, out = SUBJECTS["Burgess"].model(), scratch / "latents.npz"
    files = write_files(scratch / "images", photos.jpegs, count)
    write_shards(scratch / "tars", files, min(4 * torch.get_num_threads(), count // 2))
    os.sync()  # or the first store to be synced would wait for these files too
    expected = jobs.reference(photos.jpegs[:_CHECKED], jobs.SQUASH)
    sample = [*map(peers.read, files[: len(expected)])]
    absent, pipelines = dict.fromkeys(PHOTO_PEERS, f"{ORT} is not installed"), {}
    if not not_installed([ORT]):
        absent, encode = peers.absent_peers(), Runtimes(model).session(threads=1)
        for name, decoder in peers.decoders(jobs.SQUASH, _BATCH, dct_scaled=True).items():
            assert name in SHORTCUTS or jobs.antialiases(decoder), name
            frames = decoder(sample).copy()
            jobs.check_pixels(name, frames, expected)
            pipelines[then_onnx(name)] = partial(threaded_pipeline, decoder, encode), frames
    absent = {then_onnx(peer): why for peer, why in absent.items()}
    tables = {}
    for key in "images", "tars":
        ways = {OURS: extractor(scratch / key, model, scratch / f"from {key}")}
        store = ways[OURS]()
        _check(OURS, [store["mu"][:], store["logvar"][:]], model, expected, count)
        for name, (pipeline, frames) in pipelines.items():
            ways[name] = partial(pipeline, scratch / key, out)
            ways[name]()
            with np.load(out) as saved:
                _check(name, [*saved.values()], model, frames, count)
            out.unlink()
        contest = tuned_contest(ways, count, fewer_rounds(rounds), absent)
        contest["source"] = photos.describe()
        tables[key] = {"Burgess": contest}
    return tables


def _small_files(count: int, scratch: Path, rounds: int) -> Contest:
    """Time JPEGs of the model's own size beside an .npy of the same pixels."""
    model, jpegs = SUBJECTS["World Models"].model(), frame_jpegs(count)
    write_files(scratch / "frames", jpegs, count)
    np.save(scratch / "frames.npy", jobs.reference(jpegs, jobs.SQUASH))
    os.sync()
    ways = {
        OURS: extractor(scratch / "frames", model, scratch / "from frames"),
        LIMIT: extractor(scratch / "frames.npy", model, scratch / "from npy"),
    }
    np.testing.assert_allclose(ways[OURS]()["mu"][:], ways[LIMIT]()["mu"][:], 0, 1e-5)
    return tuned_contest(ways, count, rounds, {})


def measure(rounds: int, folder: Path | None) -> dict[str, Table]:
    cores = torch.get_num_threads()
    count, frames = (512 * cores, 10_000 * cores) if rounds > 1 else (4, 8)
    with TemporaryDirectory() as scratch:
        tables = _photos(load_photos(folder, count), count, Path(scratch), rounds)
        tables["small files"] = {"World Models": _small_files(frames, Path(scratch), rounds)}
    return tables
