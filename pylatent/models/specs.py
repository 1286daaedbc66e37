"""specs.json: disvae's description of a model, and our own under the key `pylatent`."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..atomic import publish
from ..errors import PylatentError, cause
from ..paths import local_path
from .base import VAE, Model
from .burgess import BurgessVAE
from .inputs import InputSpec
from .midlevel import MidLevelEncoder

Folder = str | os.PathLike[str]

MODEL_FILE, SPECS_FILE = "model.pt", "specs.json"
# disvae shrank these sets with Lanczos before training, and the others bilinearly.
_LANCZOS_DATASETS = ("celeba", "chairs")


def load_metadata(folder: Folder) -> dict[str, Any]:
    """All of the folder's specs.json, which is nothing if there is none."""
    file = local_path(folder) / SPECS_FILE
    if not file.exists():
        return {}
    try:
        metadata = json.loads(file.read_bytes())
        if not isinstance(metadata, dict):
            raise ValueError(f"it holds a {type(metadata).__name__}")
    except (ValueError, RecursionError) as error:
        raise PylatentError(
            f"{file}: is not a JSON object ({cause(error)}). Mend it or remove it."
        ) from error
    return metadata


def save_metadata(metadata: Mapping[str, Any], folder: Folder) -> None:
    """Add to the folder's specs.json. Its other keys are kept."""
    folder = local_path(folder)
    text = json_bytes(load_metadata(folder) | dict(metadata), folder / SPECS_FILE, indent=4)
    folder.mkdir(parents=True, exist_ok=True)
    publish(folder / SPECS_FILE, text)


def json_bytes(value: object, file: Path, indent: int | None = None) -> bytes:
    try:
        return json.dumps(value, indent=indent, default=_plain).encode() + b"\n"
    except (TypeError, ValueError) as error:
        raise PylatentError(
            f"{file}: cannot be written as JSON ({cause(error)}). Give numbers, text and lists."
        ) from error


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    if isinstance(value, os.PathLike | torch.device):
        return str(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def specs_of(model: Model) -> dict[str, Any]:
    spec = model.input
    ours = {"architecture": model.architecture, "input": dataclasses.asdict(spec)}
    specs = {
        "model_type": "Burgess" if isinstance(model, BurgessVAE) else model.architecture,
        "img_size": [spec.channels, spec.height, spec.width],
        "pylatent": ours,
    }
    if isinstance(model, VAE):
        return specs | {"latent_dim": model.latent_size}
    return specs | {"pylatent": ours | {"group_norm": model.group_norm}}


def specs_of_snapshot(name: str, model: Model) -> dict[str, Any]:
    """Only `model` is the folder's own. Each of the others has a key to itself."""
    specs = specs_of(model)
    return specs if name == "model" else {f"pylatent-{name}": specs["pylatent"]}


def apply_specs(model: Model, file: Path) -> None:
    """Restore what the weights do not show, if the specs.json beside them is about such a model."""
    specs = load_metadata(file.parent)
    ours = specs.get(f"pylatent-{file.stem.rpartition('-')[0]}", specs.get("pylatent", {}))
    try:
        if ours.get("architecture") != model.architecture:
            dataset = str(specs.get("dataset")).strip().lower()
            if isinstance(model, BurgessVAE) and dataset in _LANCZOS_DATASETS:
                model.input = dataclasses.replace(model.input, resize="lanczos")
            return
        saved = InputSpec(**ours["input"])
        if isinstance(model, MidLevelEncoder):
            if not isinstance(ours["group_norm"], bool):
                raise ValueError("group_norm must be true or false")
            model.group_norm = ours["group_norm"]
            model.input = model.fitted(saved.shape[:2]).input
        if saved.shape != model.input.shape:
            raise ValueError(
                f"its input is {saved.shape}, but the weights take {model.input.shape}"
            )
        model.input = saved
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise PylatentError(
            f"{file.with_name(SPECS_FILE)}: its `pylatent` member does not describe this model "
            f"({cause(error)}). Mend it or remove it."
        ) from error
