"""`train`: from a source to a model folder."""

import math
import os
from operator import index
from typing import Any

import torch

from ..common.messages import say
from ..common.progress import progress_bar, status
from ..datasets import Dataset, open_dataset
from ..errors import PylatentError
from ..io.files import local_path
from ..io.remote import resolved
from ..models import Model, load_model
from .folder import RunFolder, locked
from .setup import choose_device, new_model, pixels_hash, split_loaders
from .steps import Settings, Trainer

_TERMS = ("loss", "reconstruction", "kl")


def train(
    source: str | os.PathLike[str] | Dataset,
    out: str | os.PathLike[str],
    *,
    arch: str = "burgess",
    latent_size: int = 32,
    epochs: int = 20,
    batch_size: int = 64,
    lr: float = 1e-3,
    beta: float = 1.0,
    cutout: int = 0,
    validation: float = 0.05,
    snapshot_every: int = 10,
    seed: int = 0,
    device: str | torch.device | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **source_options: Any,
) -> Model:
    """Train a beta-VAE into the folder `out`, and return it. Call again to resume or go further.

    The options are those of `pylatent train`; `source_options` go to `open_dataset`.
    """
    # As Python numbers: NumPy's would make training.pt a file that cannot be loaded safely.
    latent_size, batch_size, cutout, seed = map(index, (latent_size, batch_size, cutout, seed))
    settings = Settings(
        batch_size=batch_size, lr=float(lr), beta=float(beta),
        cutout=cutout, validation=float(validation), seed=seed,
    )  # fmt: skip
    _check_options(settings, latent_size, epochs, snapshot_every)
    device = choose_device(device)
    data = _training_data(source, source_options, quiet)
    with status("Checking the images", quiet):
        model, data = new_model(arch, latent_size, data, seed)
        training, held_out = split_loaders(data, settings, device)
        images = pixels_hash(training, held_out)
        trainer = Trainer(model.to(device), settings, data.max_value)
    identity = {"arch": arch, "latent_size": latent_size, **settings._asdict()}
    identity |= model.input.to_json() | {"images": images}
    folder = RunFolder(local_path(out), trainer, identity)
    name = resolved(data.source).name if data.source else "arrays"

    with locked(folder.path):
        if not overwrite:
            folder.resume()
        if done := len(folder.losses):
            if done > epochs:
                raise PylatentError(
                    f"{folder.path}: has had {done} epochs already. Ask for {done} or more, or "
                    "give `out` another folder."
                )
            folder.write_model(name, snapshot_every)  # a kill may have come between the two
            _say(f"{done} of {epochs} epochs are done already.", quiet)
        for epoch in range(done, epochs):
            title = f"epoch {epoch + 1}/{epochs}"
            with progress_bar(title, len(training.data), "images", quiet) as advance:
                losses = dict(zip(_TERMS, trainer.run_epoch(training, epoch, advance), strict=True))
            if len(held_out):
                terms = zip(_TERMS, trainer.validate(held_out), strict=True)
                losses |= {f"validation_{term}": value for term, value in terms}
            if not (all(map(math.isfinite, losses.values())) and trainer.is_finite()):
                raise PylatentError(
                    f"{folder.path}: the loss is not finite in epoch {epoch + 1}, which is not "
                    "saved. Train afresh with a lower `lr`."
                )
            folder.add_epoch(losses)
            folder.write_model(name, snapshot_every)
            _say(f"{title}: {_summary(losses)}", quiet)
        return load_model(folder.path, device)


def _training_data(
    source: str | os.PathLike[str] | Dataset, options: dict[str, Any], quiet: bool
) -> Dataset:
    if isinstance(source, Dataset):
        if options:
            raise TypeError(f"train: {min(options)} is for a path, not an open dataset")
        return source
    with status("Listing files", quiet):
        data = open_dataset(source, **options)
    if data.split is None and len(data.splits) > 1 and "train" in data.splits:
        _say("Training on the train split. `split` chooses others.", quiet)
        return _training_data(source, options | {"split": "train"}, quiet)
    return data


def _check_options(settings: Settings, latent_size: int, epochs: int, snapshot_every: int) -> None:
    for option, value, is_valid, wanted in (
        ("latent_size", latent_size, 1 <= latent_size <= 2**16, "from 1 to 65,536"),
        ("epochs", epochs, epochs >= 1, "1 or more"),
        ("batch_size", settings.batch_size, settings.batch_size >= 1, "1 or more"),
        ("lr", settings.lr, 0 < settings.lr < math.inf, "above 0"),
        ("beta", settings.beta, 0 <= settings.beta < math.inf, "0 or more"),
        ("cutout", settings.cutout, 0 <= settings.cutout <= 64, "from 0 to 64"),
        ("validation", settings.validation, 0 <= settings.validation < 1, "from 0 to under 1"),
        ("snapshot_every", snapshot_every, snapshot_every >= 0, "0 or more"),
    ):
        if not is_valid:
            raise PylatentError(f"`{option}={value}`: is out of range. It must be {wanted}.")


def _summary(losses: dict[str, float]) -> str:
    text = "loss {loss:.2f} (reconstruction {reconstruction:.2f}, KL {kl:.2f})"
    if "validation_loss" in losses:
        text += ", validation {validation_loss:.2f}"
    return text.format_map(losses)


def _say(text: str, quiet: bool) -> None:
    if not quiet:
        say(text)
