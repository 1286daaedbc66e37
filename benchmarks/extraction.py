"""A whole extraction, from compressed episodes to files on disk."""

import shutil
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

import pylatent
from pylatent.common.threads import Stages
from pylatent.datasets.formats import npz
from pylatent.images.fit import Frames
from pylatent.models import VAE, Model

from .encoders import as_in_extraction
from .harness.contest import (
    LIMIT,
    ORT,
    OURS,
    RESEARCH,
    Scaled,
    Table,
    Ways,
    fewer_rounds,
    shortlist,
    side_by_side,
)
from .harness.runtimes import Runtimes
from .harness.subjects import SUBJECTS, VAES, example_frames
from .harness.threads import Setting, pool

CAREFUL = "careful torch"
LONGER = 8  # the long source is the short one this many times

# Encodes the array `sx` of each .npz in one folder, into an .npz in another.
Script = Callable[[Path, Path], None]


def research_script(model: VAE, source: Path, out: Path) -> None:
    """Run the whole VAE, with autograd, on a whole float32 episode, as World Models ports do."""
    for file in source.glob("*.npz"):
        frames = torch.from_numpy(np.load(file)["sx"]).permute(0, 3, 1, 2).float() / 255
        latents = model(frames.to(model.device))
        model.decode(latents["mu"])
        np.savez_compressed(out / file.name, *(x.numpy(force=True) for x in latents.values()))


@torch.inference_mode()
def careful_torch(model: Model, batch_size: int, source: Path, out: Path) -> None:
    """Run the encoder alone, channels_last, in batches that cross the bus as bytes."""
    for file in source.glob("*.npz"):
        frames = torch.from_numpy(np.load(file)["sx"]).to(model.device).permute(0, 3, 1, 2)
        latents = [model(batch.float().div_(255)).values() for batch in frames.split(batch_size)]
        np.savez(out / file.name, *(torch.cat(x).cpu().numpy() for x in zip(*latents, strict=True)))


def threaded_pipeline(
    encode: Callable[[Frames], Any], setting: Setting, source: Path, out: Path
) -> None:
    """Extract as pylatent does: libdeflate reads ahead, each core encodes, one thread writes."""

    def start(file: Path) -> tuple[str, list[Future[Any]]]:
        with zipfile.ZipFile(file) as archive:
            batches = setting.split(npz.read_whole(archive, npz.describe(archive, "sx")))
        return file.name, [pool(setting.workers).submit(encode, batch) for batch in batches]

    readers = 1 + setting.workers // 8
    with Stages() as stages:
        for name, batches in stages.ordered_map(start, source.glob("*.npz"), readers, readers + 1):
            fields = zip(*(batch.result() for batch in batches), strict=True)
            np.savez(out / name, *map(np.concatenate, fields))


def torch_scripts(model: Model, batch_sizes: Sequence[int]) -> dict[str, Script]:
    assert isinstance(model, VAE)
    network = type(model).sized_for(model.state_dict())  # trainable, as a script would have it
    network.load_state_dict(model.state_dict())
    network.to(model.device).to(memory_format=torch.channels_last)
    careful = {f"{CAREFUL}: batch {n}": partial(careful_torch, network, n) for n in batch_sizes}
    return {**careful, RESEARCH: partial(research_script, network)}


def extractor(source: Path, model: Model, scratch: Path) -> Callable[..., Any]:
    options: dict[str, Any] = {"devices": model.device, "overwrite": True, "quiet": True}
    return partial(pylatent.extract, source, model, scratch / "store", **options)


def checked_ways(scripts: dict[str, Script], source: Path, model: Model, scratch: Path) -> Ways:
    ours = extractor(source, model, scratch)
    store = ours()
    ways = {name: partial(script, source, scratch) for name, script in scripts.items()}
    # On a GPU the scripts keep torch's default, which is TF32 convolutions.
    tolerance = 1e-4 if model.device.type == "cpu" else 2e-2
    for name, way in ways.items():
        way()
        for number in range(len(list(source.glob("*.npz")))):
            episode = store.episode(number)
            with np.load(scratch / episode.path) as saved:
                expected = episode["mu"], episode["logvar"]
                np.testing.assert_allclose([*saved.values()], expected, 0, tolerance, err_msg=name)
            (scratch / episode.path).unlink()
    return {OURS: ours, **ways}


def example_rollouts(folder: Path, episodes: int, frames: int) -> Path:
    folder.mkdir()
    np.savez_compressed(folder / "0.npz", sx=example_frames(frames))
    for number in range(1, episodes):
        shutil.copy(folder / "0.npz", folder / f"{number}.npz")
    return folder


def _contests(name: str, short: Path, long: Path, scratch: Path, rounds: int) -> Table:
    model, cores = SUBJECTS[name].model(), torch.get_num_threads()
    runtimes, frames = Runtimes(model), pylatent.open_dataset(short)[:]
    scripts = torch_scripts(model, (32, 128))
    absent = {peer: why for peer, why in runtimes.absent.items() if peer == ORT}
    if not absent:
        encode = runtimes.session(threads=1)
        for setting in Setting(16, cores), Setting(64, cores):
            scripts[f"{ORT}: {setting}"] = partial(threaded_pipeline, encode, setting)
    ways, seconds = shortlist(checked_ways(scripts, short, model, scratch), min(rounds, 2), keep=1)
    ways[LIMIT] = partial(as_in_extraction(model, cores), frames)
    # Only pylatent and the pipeline have anything to set up or fill, so only they run again.
    longer: dict[str, Callable[[], object]] = {way: Scaled(f, LONGER) for way, f in ways.items()}
    longer |= {way: partial(scripts[way], long, scratch) for way in ways if way.startswith(ORT)}
    longer[OURS] = extractor(long, model, scratch)
    rows = {
        f"{name}, short": (ways, len(frames)),
        f"{name}, long": (longer, LONGER * len(frames)),
    }
    table = side_by_side(rows, rounds, absent)
    table[f"{name}, short"]["heats"] = seconds
    return table


def measure(rounds: int, rollouts: Path | None) -> dict[str, Table]:
    table: Table = {}
    with TemporaryDirectory() as folder:
        scratch = Path(folder)
        short = rollouts or example_rollouts(scratch / "short", 6, 1000 if rounds > 1 else 10)
        (long := scratch / "long").mkdir()
        for file in short.glob("*.npz"):
            for copy in range(LONGER):
                shutil.copyfile(file, long / f"{copy}-{file.name}")
        for name in VAES:
            table |= _contests(name, short, long, scratch, fewer_rounds(rounds))
    return {"episodes": table}
