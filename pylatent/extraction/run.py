"""`extract`."""

import os
from pathlib import Path

import torch

from ..datasets import Dataset, open_dataset
from ..errors import PylatentError, failed
from ..kernels.threads import serial_if_forked
from ..models import Model, load_model
from ..store import Store, open_store
from ..store.writer import existing_manifest, locked
from .settings import Devices, Settings, checked_batch_size, choose_device
from .update import update_store


def extract(
    source: Dataset | str | os.PathLike[str],
    model: Model | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    devices: Devices | None = None,
    precision: str = "fp32",
    batch_size: int | None = None,
    overwrite: bool = False,
    allow_skips: bool = False,
    quiet: bool = False,
) -> Store:
    """Encode every frame of `source` into the store `out`, and return it.

    Running it again encodes only what is missing or has changed. An input that cannot be read does
    not stop the others, but is an error at the end unless `allow_skips` is set. `overwrite` starts
    an existing store afresh; a folder of other files is refused even then.
    """
    if not isinstance(source, Dataset | str | os.PathLike):
        raise TypeError(f"extract: source must be a path or from open_dataset, got {type(source)}")
    if not isinstance(model, Model | str | os.PathLike):
        raise TypeError(f"extract: model must be a path or from load_model, got {type(model)}")
    folder = Path(out).expanduser()
    existing_manifest(folder)
    dataset = source if isinstance(source, Dataset) else open_dataset(source)
    network = model if isinstance(model, Model) else load_model(model)
    if dtypes := {weight.dtype for weight in network.parameters()} - {torch.float32}:
        raise PylatentError(
            f"the model's weights are {dtypes.pop()}. Pass it in float32, and choose a `precision`."
        )
    if devices is None and network.device.type == "cuda":
        devices = network.device
    device = choose_device(devices, precision)
    settings = Settings(
        device=str(device),
        precision=precision,
        batch_size=checked_batch_size(
            network.batch_size_on(device) if batch_size is None else batch_size
        ),
        threads=torch.get_num_threads(),
        overwrite=bool(overwrite),
        allow_skips=bool(allow_skips),
    )
    with locked(folder), serial_if_forked():
        failures = update_store(folder, dataset, network, settings, quiet)
    if failures and not allow_skips:
        raise failed(failures, " All else is stored; --allow-skips finishes without it.")
    return open_store(folder)
