"""The device, model and loaders that a run starts with."""

import math

import numpy as np
import torch
import xxhash

from ..common.rows import Int64s
from ..datasets import Dataset
from ..datasets.loader.loader import Loader
from ..errors import PylatentError
from ..images.fit import Fitting
from ..models import VAE, BurgessVAE, WorldModelsVAE
from .steps import Settings

# The image sides that each takes.
ARCHITECTURES = {"burgess": (32, 64), "world-models": (64,)}
_RUN_FRAMES = 32
_MEASURED = 20


def choose_device(device: str | torch.device | None) -> torch.device:
    gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    usable = ["cuda", *gpus, "cpu"] if torch.cuda.is_available() else ["cpu"]
    if device is not None and str(device) not in usable:
        raise PylatentError(
            f"`device={device!r}`: is not available. "
            f"Use {', '.join(usable)}, or see `pylatent info`."
        )
    return torch.device(device or usable[0])


def new_model(arch: str, latent_size: int, data: Dataset, seed: int) -> tuple[VAE, Dataset]:
    """A model that suits the data, and the data as that model takes it."""
    if arch not in ARCHITECTURES:
        raise PylatentError(f"`arch={arch!r}`: is unknown. Use {' or '.join(ARCHITECTURES)}.")
    sides = ARCHITECTURES[arch]
    *size, channels = data.frame_shape
    # The first file of a folder may be a thumbnail.
    step = -(-len(data) // _MEASURED) if data.is_encoded else len(data)
    largest = max(max(data.subset([row]).frame_shape[:2]) for row in range(0, len(data), step))
    side = min((side for side in sides if side >= largest), default=sides[-1])
    data = data.fitted_to(Fitting(side, side, channels))
    if data.frame_shape[:2] != (side, side):
        raise PylatentError(
            f"`size='{size[0]}x{size[1]}'`: does not suit {arch}. "
            f"Use {' or '.join(map(str, sides))}, or leave it out."
        )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed % 2**64)
        if arch == "burgess":
            model: VAE = BurgessVAE(latent_size, channels, side)
        else:
            model = WorldModelsVAE(latent_size, channels)
    model.input = model.input.with_fitting(data.fitting)
    return model, data


def split_loaders(data: Dataset, settings: Settings, device: torch.device) -> tuple[Loader, Loader]:
    """For training and for validation."""
    # Neighbouring frames are near copies, so those of episodes are held out in runs.
    runs = np.arange(len(data)) // (_RUN_FRAMES if data.format == "rollouts" else 1)
    places = np.random.default_rng(settings.seed % 2**64).permutation(runs[-1] + 1)
    rows = np.argsort(places[runs], kind="stable")
    kept = max(1, len(rows) - math.ceil(len(rows) * settings.validation))

    def loader(rows: Int64s, train: bool) -> Loader:
        return Loader(
            data.subset(np.sort(rows)), settings.batch_size, None, train,
            device=device, seed=settings.seed, rank=0, world_size=1,
        )  # fmt: skip

    return loader(rows[:kept], True), loader(rows[kept:], False)


def pixels_hash(*loaders: Loader) -> str:
    """This reads every image, so a bad one is also found before any training."""
    digest = xxhash.xxh3_128()
    for loader in loaders:
        for _, images in loader.raw_batches(0):
            digest.update(images.cpu().contiguous().numpy().data)
    return digest.hexdigest()
