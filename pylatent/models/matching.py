"""From a checkpoint's tensors to a network: found by keys and shapes, and filled strictly."""

from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..errors import PylatentError
from .base import Model, State
from .burgess import BurgessVAE
from .checkpoint import read_state
from .fcn5 import FCN5
from .taskonomy import TaskonomyEncoder
from .taskonomy_decoder import TaskonomyDecoder
from .world_models import CtallecVAE, WorldModelsVAE

ARCHITECTURES: tuple[type[Model], ...] = (
    WorldModelsVAE,
    CtallecVAE,
    BurgessVAE,
    FCN5,
    TaskonomyEncoder,
)
_FIRST_KEYS = "encoder.0.weight", "encoder.conv1.weight", "conv1.0.weight", "compress1.weight"


def model_from(file: Path, device: str | torch.device) -> Model:
    state = read_state(file)
    if "deconv8.1.weight" in state or {"fc0.weight", "bn0.weight"} <= state.keys():
        raise PylatentError(
            f"{file}: is a Taskonomy decoder. Name the encoder; from Python, give this file to "
            "load_decoder, or to load_model as `decoder`."
        )
    # A Lightning module, for one, puts the name of its attribute before every key.
    prefixes = {""} | {
        key.removesuffix(end) for key in state for end in _FIRST_KEYS if key.endswith(end)
    }
    found = {prefix: kind for prefix in sorted(prefixes) if (kind := _architecture(state, prefix))}
    if len(found) > 1 and "" not in found:
        raise PylatentError(
            f"{file}: holds several networks, under {_some([name.rstrip('.') for name in found])}. "
            "Save one's state_dict alone."
        )
    for prefix, kind in found.items():
        inner = {key.removeprefix(prefix): value for key, value in state.items()}
        model: Model = _filled(kind, file, inner if len(inner) == len(state) else state, device)
        model.file = file.resolve()
        return model
    raise PylatentError(
        f"{file}: is an unknown network (its keys are {_some(list(state))}). Name the checkpoint "
        f"of one of: {', '.join(kind.architecture for kind in ARCHITECTURES)}. "
        "For others, use timm:NAME, diffusers:NAME or pylatent.wrap_module."
    )


def decoder_from(file: Path, device: str | torch.device) -> TaskonomyDecoder:
    decoder: TaskonomyDecoder = _filled(TaskonomyDecoder, file, read_state(file), device)
    return decoder.requires_grad_(False).eval()


def _architecture(state: State, prefix: str) -> type[Model] | None:
    """The one that has the largest share of its encoder's keys there, if that is half."""
    shares = {
        kind: sum(prefix + key in state for key in keys) / len(keys)
        for kind, keys in _encoder_keys().items()
    }
    if not any(prefix + key in state for key in ("compress1.weight", "compress_bn.weight")):
        shares[TaskonomyEncoder] = 0  # a ResNet-50 has nearly all of its keys, but not these
    kind = max(shares, key=shares.__getitem__)
    return kind if shares[kind] >= 0.5 else None


@cache
def _encoder_keys() -> dict[type[Model], set[str]]:
    with torch.device("meta"):
        return {
            kind: {key for key in kind().state_dict() if not key.startswith("decoder.")}
            for kind in ARCHITECTURES
        }


def _filled(kind: Any, file: Path, state: State, device: str | torch.device) -> Any:
    # On the meta device nothing is initialised, so torch's random state is left alone.
    with torch.device("meta"):
        try:
            network = kind.sized_for(state)
        except (KeyError, IndexError, TypeError):
            network = kind()  # which lets check_state name what is wrong
    wanted = network.float().state_dict()
    # BatchNorm's counters are younger than some checkpoints, and play no part in any result.
    optional = {key: torch.tensor(0) for key in wanted if key.endswith(".num_batches_tracked")}
    if isinstance(network, FCN5) and not any(key.startswith("groupnorm.") for key in state):
        # The official students were trained without it. Their loader leaves it as it starts.
        optional = {"groupnorm.weight": torch.ones(8), "groupnorm.bias": torch.zeros(8)}
    state = optional | dict(state)
    check_state(file, kind.architecture, wanted, state)
    # Not to_empty, which spends a third of a second importing torch's symbolic machinery.
    weights = {
        key: torch.empty(like.shape, dtype=like.dtype, device=device).copy_(state[key])
        for key, like in wanted.items()
    }
    network.load_state_dict(weights, assign=True)
    return network


def check_state(file: Path, architecture: str, wanted: State, state: State) -> None:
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
            f"{file}: resembles a {architecture} model, but its weights do not fit "
            f"({'; '.join(found)}). Name a whole, unmodified checkpoint."
        )


def _some(items: list[str], most: int = 4) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
