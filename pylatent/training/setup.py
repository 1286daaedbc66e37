"""The device, model and loaders that a run starts with."""

import math

import numpy as np
import torch
import xxhash

from ..common.gpus import open_gpu
from ..common.rows import Int64s
from ..datasets import Dataset
from ..datasets.loader.loader import Loader
from ..errors import PylatentError
from ..images.fit import Fitting
from ..models import VAE, zoo
from .steps import Settings

_EPISODE_BLOCK = 32  # frames that are held out together
_MEASURED_IMAGES = 20


def trainable_architectures() -> dict[str, type[VAE]]:
    """Return the choices of `arch`, by name."""
    vaes = [kind for kind in zoo.ARCHITECTURES if issubclass(kind, VAE) and kind.can_train]
    return {kind.architecture: kind for kind in sorted(vaes, key=lambda kind: kind.architecture)}


def choose_device(device: str | torch.device | None) -> torch.device:
    """Return the device that was asked for, or else a GPU if there is one."""
    gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    usable = ["cuda", *gpus, "cpu"] if torch.cuda.is_available() else ["cpu"]
    if device is not None and str(device) not in usable:
        raise PylatentError(
            f"`device='{device}'`: is not available. "
            f"Use {', '.join(usable)}, or see `pylatent info`."
        )
    name = str(device or usable[0])
    return torch.device(name) if name == "cpu" else open_gpu(name, option="device")


def new_model(arch: str, latent_size: int, data: Dataset, seed: int) -> tuple[VAE, Dataset]:
    """Return an untrained model that suits the data, and the data as that model takes it."""
    if arch not in (kinds := trainable_architectures()):
        raise PylatentError(f"`arch={arch!r}`: is unknown. Use {' or '.join(kinds)}.")
    sides = kinds[arch].sizes
    *size, channels = data.frame_shape
    # The first file of a folder may be a thumbnail.
    step = -(-len(data) // _MEASURED_IMAGES) if data.is_encoded else len(data)
    largest = max(max(data.subset([row]).frame_shape[:2]) for row in range(0, len(data), step))
    side = min((side for side in sides if side >= largest), default=sides[-1])
    data = data.fitted_to(Fitting(side, side, channels))
    if data.fitting.buckets:
        raise PylatentError(
            f"`fit='buckets'`: does not suit {arch}, which has one size. Use another."
        )
    if data.frame_shape[:2] != (side, side):
        raise PylatentError(
            f"`size='{size[0]}x{size[1]}'`: does not suit {arch}. "
            f"Use {' or '.join(map(str, sides))}, or leave it out."
        )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed % 2**64)
        model = kinds[arch](latent_size, channels, side)
    model.input = model.input.with_fitting(data.fitting)
    return model, data


def split_loaders(data: Dataset, settings: Settings, device: torch.device) -> tuple[Loader, Loader]:
    """Return the loaders for training and for validation."""
    # Neighbouring frames are near copies, so those of episodes are held out in blocks.
    blocks = np.arange(len(data)) // (_EPISODE_BLOCK if data.has_episodes else 1)
    order = np.random.default_rng(settings.seed % 2**64).permutation(blocks[-1] + 1)
    rows = np.argsort(order[blocks], kind="stable")
    kept = max(1, len(rows) - math.ceil(len(rows) * settings.validation))

    def loader(rows: Int64s, train: bool) -> Loader:
        return Loader(
            data.subset(np.sort(rows)), settings.batch_size, train=train,
            device=device, seed=settings.seed, rank=0, world_size=1,
        )  # fmt: skip

    return loader(rows[:kept], True), loader(rows[kept:], False)


def pixels_hash(*loaders: Loader) -> str:
    """Hash every image, which also finds a bad one before any training."""
    digest = xxhash.xxh3_128()
    for loader in loaders:
        for _, images in loader.raw_batches(0):
            digest.update(images.cpu().contiguous().numpy().data)
    return digest.hexdigest()
