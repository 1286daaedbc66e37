"""`load_model`: find the architecture from keys and shapes, and load it strictly."""

import dataclasses
import json
import os
from pathlib import Path

import torch

from ..errors import PylatentError, cause
from ..kernels.threads import serial_if_forked
from .base import Model, State
from .burgess import BurgessVAE
from .checkpoint import read_state
from .world_models import CtallecVAE, WorldModelsVAE

ARCHITECTURES: tuple[type[Model], ...] = (WorldModelsVAE, CtallecVAE, BurgessVAE)

# disvae shrank these sets with Lanczos before training, and the others bilinearly.
_LANCZOS_DATASETS = ("celeba", "chairs")


@serial_if_forked()
def load_model(
    path: str | os.PathLike[str], device: str | torch.device = "cpu", trainable: bool = False
) -> Model:
    """Load a checkpoint, or a folder with a model.pt. No code from the file is run.

    The model is frozen, and stays in eval mode, unless `trainable` is set.
    """
    file = Path(path).expanduser()
    if not file.exists():
        raise PylatentError(f"{file}: no such file or folder. Check the model's path.")
    if file.is_dir():
        file /= "model.pt"
        if not file.is_file():
            raise PylatentError(
                f"{file.parent}: holds no model.pt. Name the checkpoint file itself."
            )
    state = read_state(file)
    model = _empty_model(file, state)
    _check_state(file, model, state)
    # Not to_empty, which spends a third of a second importing torch's symbolic machinery.
    weights = {
        key: torch.empty(like.shape, dtype=like.dtype, device=device).copy_(state[key])
        for key, like in model.float().state_dict().items()
    }
    model.load_state_dict(weights, assign=True)
    model.file = file.resolve()
    if isinstance(model, BurgessVAE) and _trained_on(file) in _LANCZOS_DATASETS:
        model.input = dataclasses.replace(model.input, resize="lanczos")
    return model if trainable else model.freeze()


def _empty_model(file: Path, state: State) -> Model:
    # On the meta device nothing is initialised, so torch's random state is left alone.
    with torch.device("meta"):
        architecture = max(ARCHITECTURES, key=lambda kind: _shared_keys(kind(), state))
        default = architecture()
        if _shared_keys(default, state) < 0.5:
            known = ", ".join(kind.architecture for kind in ARCHITECTURES)
            raise PylatentError(
                f"{file}: is an unknown network (its keys are {_some(list(state))}). "
                f"Name the checkpoint of one of: {known}."
            )
        try:
            return architecture.sized_for(state)
        except (KeyError, IndexError):
            return default  # which lets _check_state name what is wrong


def _shared_keys(model: Model, state: State) -> float:
    """The share of the model's encoder keys that `state` has."""
    keys = [key for key in model.state_dict() if not key.startswith("decoder.")]
    return sum(key in state for key in keys) / len(keys)


def _check_state(file: Path, model: Model, state: State) -> None:
    wanted = model.state_dict()
    faults = {
        "missing": [key for key in wanted if key not in state],
        "unexpected": [key for key in state if key not in wanted],
        "wrong shape": [
            f"{key} is {tuple(state[key].shape)}, not {tuple(like.shape)}"
            for key, like in wanted.items()
            if key in state and state[key].shape != like.shape
        ],
        "not floating point": [
            key
            for key, like in wanted.items()
            if key in state and like.is_floating_point() and not state[key].is_floating_point()
        ],
        "NaN or infinite": [key for key in state if not state[key].float().isfinite().all()],
    }
    if found := [f"{fault}: {_some(keys)}" for fault, keys in faults.items() if keys]:
        raise PylatentError(
            f"{file}: resembles a {model.architecture} model, but its weights do not fit "
            f"({'; '.join(found)}). Name a whole, unmodified checkpoint."
        )


def _some(items: list[str], most: int = 4) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def _trained_on(file: Path) -> str:
    """The data set named in the specs.json that disvae writes beside its weights."""
    specs = file.with_name("specs.json")
    if not specs.exists():
        return ""
    try:
        return str(json.loads(specs.read_bytes()).get("dataset")).strip().lower()
    except (ValueError, AttributeError) as error:
        raise PylatentError(
            f"{specs}: is not a JSON object ({cause(error)}). Mend it or remove it."
        ) from error
