"""A whole extraction, from a folder of JPEGs of CelebA's size to files on disk."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

from pylatent.images.fit import Frames
from pylatent.models import Model

from .extraction import extractor
from .harness.contest import (
    ORT,
    OURS,
    TORCHVISION,
    Table,
    fewer_rounds,
    not_installed,
    tuned_contest,
)
from .harness.runtimes import Runtimes
from .harness.subjects import SUBJECTS, example_frames
from .harness.threads import pool

SCRIPT = "DataLoader script"
_SAVED, _WANTED, _BATCH = (178, 218), (64, 64), 64


def example_jpegs(folder: Path, count: int) -> None:
    """Write JPEGs with grain, since smooth pictures decode faster than photographs."""
    folder.mkdir(parents=True)
    grain = np.random.default_rng(0).normal(0, 4, (*_SAVED[::-1], 1))
    for number, frame in enumerate(example_frames(count)):
        smooth = np.asarray(Image.fromarray(frame).resize(_SAVED))
        pixels = (smooth + grain).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{number:06}.jpg")


@torch.inference_mode()
def data_loader_script(model: Model, workers: int, source: Path, out: Path) -> None:
    from torchvision import datasets, transforms

    steps = transforms.Compose([transforms.Resize(_WANTED), transforms.PILToTensor()])
    loader = DataLoader(datasets.ImageFolder(source, steps), _BATCH, num_workers=workers)
    latents = [
        model(x.contiguous(memory_format=torch.channels_last).float().div_(255)).values()
        for x, _ in loader
    ]
    np.savez(out, *(torch.cat(x).numpy() for x in zip(*latents, strict=True)))


def threaded_pipeline(encode: Callable[[Frames], Any], source: Path, out: Path) -> None:
    """Decode and encode one batch per core."""

    def read(file: Path) -> Frames:
        with Image.open(file) as image:
            return np.asarray(image.resize(_WANTED, Image.Resampling.BILINEAR))

    def batch(start: int) -> Any:
        return encode(np.stack([*map(read, files[start : start + _BATCH])]))

    files = sorted(source.rglob("*.jpg"))
    latents = pool(torch.get_num_threads()).map(batch, range(0, len(files), _BATCH))
    np.savez(out, *map(np.concatenate, zip(*latents, strict=True)))


def measure(rounds: int) -> dict[str, Table]:
    model, cores = SUBJECTS["Burgess"].model(), torch.get_num_threads()
    count = 2048 * cores if rounds > 1 else 8
    absent, scripts = not_installed([ORT]), {}
    if not absent:
        scripts[ORT] = partial(threaded_pipeline, Runtimes(model).session(threads=1))
    if not_installed([TORCHVISION]):
        absent[SCRIPT] = "torchvision is not installed"
    else:
        network = SUBJECTS["Burgess"].model().to(memory_format=torch.channels_last)
        for workers in 0, cores:
            scripts[f"{SCRIPT}: {workers} workers"] = partial(data_loader_script, network, workers)
    with TemporaryDirectory() as folder:
        source, out = Path(folder, "images"), Path(folder, "latents.npz")
        example_jpegs(source / "class", count)
        ours = extractor(source, model, Path(folder))
        store = ours()
        ways = {name: partial(script, source, out) for name, script in scripts.items()}
        for name, way in ways.items():
            way()
            with np.load(out) as saved:
                expected = store["mu"][:], store["logvar"][:]
                np.testing.assert_allclose([*saved.values()], expected, 0, 1e-4, err_msg=name)
            out.unlink()
        contest = tuned_contest({OURS: ours, **ways}, count, fewer_rounds(rounds), absent)
    return {"images": {"Burgess": contest}}
