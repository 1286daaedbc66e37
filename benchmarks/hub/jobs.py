"""A folder of photos to latents on disk, with the loading of the model on both sides."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch

import pylatent
from pylatent.extraction.encoders.self_check import relative_error
from pylatent.store import Store

from ..harness.contest import OURS, Contest, Table, shortlist, side_by_side
from ..harness.threads import Setting
from ..photos.sources import Photos, load_photos, write_files
from . import scripts

_MODELS = "stabilityai/sdxl-vae", "stabilityai/sd-vae-ft-mse", "facebook/dinov2-small"


class Job(NamedTuple):
    """One command, and the script that does the same."""

    model: str  # as pylatent names it
    options: dict[str, Any]
    script: Callable[[list[Path], Setting, Path], None]
    photos_per_core: int
    batch_size: int  # the script's, where it splits each batch over the cores


def _stand_ins(folder: Path) -> tuple[str, str, str]:
    """Save tiny random networks of the same classes, for a run that times nothing."""
    import diffusers
    import transformers

    vae, dino = folder / "vae", folder / "dino"
    diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=4).save_pretrained(vae)
    config = transformers.Dinov2Config(hidden_size=24, num_hidden_layers=1, image_size=224)
    transformers.Dinov2Model(config).save_pretrained(dino)
    transformers.BitImageProcessor().save_pretrained(dino)
    return str(vae), str(vae), str(dino)


def _jobs(sdxl: str, sd: str, dino: str, size: int) -> dict[str, Job]:
    buckets = {"fit": "buckets", "size": size, "bucket_step": scripts.BUCKET_STEP}
    buckets |= {"min_side": size // 2, "max_side": 2 * size}
    adm = {"fit": "adm", "size": size, "views": "mirror"}
    return {
        f"SDXL's VAE, buckets of {size}x{size}, captions": Job(
            f"diffusers:{sdxl}", buckets, partial(scripts.buckets, sdxl, size), 26, 4
        ),
        f"Stable Diffusion's VAE, DiT's crop of {size}, mirrored too": Job(
            f"diffusers:{sd}", adm, partial(scripts.dit, sd, size), 26, 2
        ),
        "DINOv2 ViT-S, unit length": Job(
            f"transformers:{dino}", {"normalize": True}, partial(scripts.embeddings, dino), 104, 16
        ),
    }


def _difference(store: Store, folder: Path) -> float:
    """Raise unless the script saved the store's rows. Return the latents' largest error."""
    seen, worst = [], 0.0
    for file in folder.iterdir():
        with np.load(file) as saved:
            seen += (rows := saved["rows"].tolist())
            for name in set(saved) - {"rows", *store.fields}:
                assert store[name][rows].tolist() == saved[name].tolist(), name
            for name in store.fields:
                worst = max(worst, *map(relative_error, store[name][rows], saved[name]))
    assert sorted(seen) == list(range(len(store)))
    assert worst < 1e-3, worst  # rounding alone moves SDXL's latents by 1e-4
    return worst


def _contest(job: Job, photos: Photos, scratch: Path, rounds: int) -> Contest:
    cores, source, out = torch.get_num_threads(), scratch / "photos", scratch / "script"
    files = write_files(source, photos.jpegs, job.photos_per_core * cores if rounds > 1 else 3)
    for file in files if job.options.get("fit") == "buckets" else ():
        file.with_suffix(".txt").write_text(f"Photo number {file.stem}, of an everyday scene.")

    def run_script(setting: Setting) -> None:
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        job.script(files, setting, out)

    options: dict[str, Any] = job.options | {"devices": "cpu", "overwrite": True, "quiet": True}
    ours = partial(pylatent.extract, source, job.model, scratch / "store", **options)
    settings = Setting(job.batch_size, threads=cores), Setting(max(job.batch_size // 4, 1), cores)
    library = job.model.partition(":")[0]
    ways = {f"{library} script: {setting}": partial(run_script, setting) for setting in settings}
    run_script(settings[0])  # which also downloads the model
    difference = _difference(ours(), out)
    best, heats = shortlist(ways, 1, keep=1)
    contest = side_by_side({"": ({OURS: ours, **best}, len(files))}, min(rounds, 3), {})[""]
    contest["heats"], contest["difference"], contest["source"] = (
        heats,
        difference,
        photos.describe(),
    )
    return contest


def measure(rounds: int, folder: Path | None) -> dict[str, Table]:
    photos, table = load_photos(folder, 256 if rounds > 1 else 3), Table()
    with TemporaryDirectory() as models:
        jobs = _jobs(*_MODELS, 128) if rounds > 1 else _jobs(*_stand_ins(Path(models)), 32)
        for name, job in jobs.items():
            with TemporaryDirectory() as scratch:
                table[name] = _contest(job, photos, Path(scratch), rounds)
    return {"hub": table}
