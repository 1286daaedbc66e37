"""Extracting JPEGs with the networks that users run, each timed once and apart from its set-up."""

import gc
import io
import os
import time
from collections.abc import Callable, Mapping
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

import pylatent
from pylatent.common.rows import Arrays
from pylatent.images.batch import libjpeg_version
from pylatent.models import Model
from pylatent.models.inference.precision import PRECISIONS, precision_context

from ..harness.contest import OURS, SCRIPT, Contest, Table
from ..harness.timing import summarise
from ..photos.sources import Photos, as_jpeg, load_photos, mosaics, write_files
from . import networks, script

NETWORKS: dict[str, Callable[[], Model]] = {
    "ResNet-50": networks.resnet_50,
    "ViT-B/16": networks.vit_base,
    "Stable Diffusion's VAE": networks.stable_diffusion_vae,
}
# There are enough files to occupy the script's network this long, if decoding allows.
SECONDS = 4.0
FILES_PER_CORE = 2048
# Random weights tell photos apart by little but their colours, so each photo gets its own.
TINTS = tuple(product((-80, 0, 80), repeat=3))


class Result(NamedTuple):
    """One contender's pass over the files."""

    latents: Arrays
    seconds: float  # after set-up
    details: dict[str, Any]


def beside_the_script(
    device: torch.device, name: str, precision: str, **options: Any
) -> dict[str, Table]:
    """Race `extract`, given these options, and the script, in one precision."""
    model, chosen = NETWORKS[name](), PRECISIONS[precision]
    photos = tinted_photos(model)
    with TemporaryDirectory() as folder:
        scratch = Path(folder)
        with precision_context(device, chosen.float32_as, tune=True):
            start = time.perf_counter()
            tuned = script.tune(model, device, chosen.dtype, model.batch_size_on(device))
            tuning_seconds = time.perf_counter() - start
            files = _write(scratch, photos, file_count(tuned))
            theirs = _run_script(tuned, tuning_seconds, files, scratch)
        del tuned
        gc.collect()
        torch.cuda.empty_cache()
        ours = _extract(model, scratch, devices=device, precision=precision, **options)
    row = ", ".join([name, precision, *(f"{key}={value}" for key, value in options.items())])
    return {"gpu photos": {row: _contest({OURS: ours, SCRIPT: theirs}, precision, photos)}}


def two_workers(device: torch.device, name: str, precision: str) -> dict[str, Table]:
    """Race one worker and two workers on the same device."""
    model = NETWORKS[name]()
    photos, choices = tinted_photos(model), {OURS: [device], f"{OURS}, two workers": [device] * 2}
    with TemporaryDirectory() as folder:
        _write(Path(folder), photos, FILES_PER_CORE * torch.get_num_threads())
        results = {
            contender: _extract(model, Path(folder), devices=devices, precision=precision)
            for contender, devices in choices.items()
        }
    return {"gpu workers": {f"{name}, {precision}": _contest(results, precision, photos)}}


def tinted_photos(model: Model) -> Photos:
    """Generate photos of ImageNet's usual size, or larger ones for a model that needs them."""
    width, height = (500, 375) if model.input.height <= 375 else (1024, 768)
    plain = mosaics(load_photos(None, len(TINTS)), width, height, len(TINTS))
    jpegs = []
    for jpeg, tint in zip(plain.jpegs, TINTS, strict=True):
        pixels = (np.asarray(Image.open(io.BytesIO(jpeg))) + np.array(tint)).clip(0, 255)
        jpegs.append(as_jpeg(Image.fromarray(pixels.astype(np.uint8)), quality=92))
    return Photos(jpegs, f"generated JPEGs of {width}x{height} pixels")


def file_count(tuned: script.Tuned) -> int:
    """Size the job to the card, in whole batches, since a short one would start cuDNN's search."""
    most = FILES_PER_CORE * torch.get_num_threads() // tuned.batch_size
    return max(min(int(SECONDS / min(tuned.seconds.values())), most), 2) * tuned.batch_size


def _write(scratch: Path, photos: Photos, count: int) -> list[Path]:
    files = write_files(scratch / "images", photos.jpegs, count)
    os.sync()  # or the store's first shard would wait for these files too
    return files


def _run_script(
    tuned: script.Tuned, tuning_seconds: float, files: list[Path], scratch: Path
) -> Result:
    start = time.perf_counter()
    program = script.Script(tuned, files)
    ready = time.perf_counter()
    program.run(scratch)
    seconds = time.perf_counter() - ready
    details = {
        "setup_seconds": tuning_seconds + ready - start,
        "encoder": str(tuned.network.layout),
        "batch_size_used": tuned.batch_size,
        "tuning": [{"memory_format": x, "seconds": spent} for x, spent in tuned.seconds.items()],
    }
    return Result({file.stem: np.load(file) for file in scratch.glob("*.npy")}, seconds, details)


def _extract(model: Model, scratch: Path, **options: Any) -> Result:
    start = time.perf_counter()
    store = pylatent.extract(
        scratch / "images", model, scratch / "store", overwrite=True, quiet=True, **options
    )
    whole, run = time.perf_counter() - start, store.manifest["runs"][-1]
    seconds = run["seconds"] - run["stage_seconds"]["prepare"]
    details = run | {"setup_seconds": whole - seconds, "libjpeg": libjpeg_version}
    return Result({name: store[name][:] for name in store.manifest["fields"]}, seconds, details)


def checked_difference(found: Arrays, expected: Arrays, precision: str) -> float:
    """Return the largest relative L2 difference of a row, and raise if the latents disagree."""

    def shapes(latents: Arrays) -> dict[str, tuple[int, ...]]:
        return {name: values.shape for name, values in latents.items()}

    def norms(values: Any) -> Any:
        return np.linalg.norm(values.reshape(len(values), -1), axis=1)

    assert shapes(found) == shapes(expected), f"got {shapes(found)}, not {shapes(expected)}"
    worst = float(np.max([norms(found[name] - x) / norms(x) for name, x in expected.items()]))
    allowed = 2 * PRECISIONS[precision].tolerance  # each side may be that far from float32
    assert worst <= allowed, f"the latents differ by {worst:.1e}, where {allowed:.0e} is allowed"
    return worst


def _contest(results: Mapping[str, Result], precision: str, photos: Photos) -> Contest:
    first, second = results.values()
    return Contest(
        items=len(next(iter(first.latents.values()))),
        times={name: summarise([result.seconds]) for name, result in results.items()},
        absent={},
        source=photos.describe(),
        difference=checked_difference(first.latents, second.latents, precision),
        runs={name: result.details for name, result in results.items()},
    )
