"""From a checkpoint's tensors to a network: found by keys and shapes, and filled strictly."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ...common.messages import notes_log
from ...common.threads import serial_if_forked
from ...errors import PylatentError
from ..base import Model, State
from ..names import Checkpoint
from ..zoo.burgess import BurgessVAE
from ..zoo.fcn5 import FCN5, PUBLISHED_WEIGHTS
from ..zoo.taskonomy.decoder import TaskonomyDecoder
from ..zoo.taskonomy.encoder import TaskonomyEncoder
from ..zoo.world_models import CtallecVAE, WorldModelsVAE
from .read import all_weights, as_state, read_checkpoint, usual_weights

ARCHITECTURES: tuple[type[Model], ...] = (
    WorldModelsVAE,
    CtallecVAE,
    BurgessVAE,
    FCN5,
    TaskonomyEncoder,
)
_FIRST_KEYS = "encoder.0.weight", "encoder.conv1.weight", "conv1.0.weight", "compress1.weight"
_DECODER_KEYS = "deconv8.1.weight", "fc0.weight"


def model_from(checkpoint: Checkpoint, device: str | torch.device) -> Model:
    file = checkpoint.file
    state, notes = _chosen_state(checkpoint, _encoder_prefixes)
    if "deconv8.1.weight" in state or {"fc0.weight", "bn0.weight"} <= state.keys():
        raise PylatentError(
            f"{file}: is a Taskonomy decoder. Name the encoder; from Python, give this file to "
            "load_decoder, or to load_model as `decoder`."
        )
    if (kind := _architecture(state, "")) is None:
        raise PylatentError(
            f"{file}: is an unknown network (its keys are {_some(list(state))}). Name the "
            f"checkpoint of one of: {', '.join(kind.architecture for kind in ARCHITECTURES)}. "
            "For others, use timm:NAME, diffusers:NAME or pylatent.wrap_module."
        )
    model: Model = filled(kind, file, state, device)
    model.file, model.notes = file.resolve(), notes
    if checkpoint.member is not None:
        model.member = checkpoint.member
    if isinstance(model, FCN5) and model.weights_hash() == PUBLISHED_WEIGHTS:
        model.notes += (
            f"{file}: holds side-tuning's published FCN5 weights, which appear untrained and are "
            "the same for different tasks. For a task's features, use taskonomy:TASK.",
        )
    return model


@serial_if_forked()
def decoder_from(checkpoint: Checkpoint, device: str | torch.device) -> TaskonomyDecoder:
    state, notes = _chosen_state(checkpoint, lambda state: _prefixes(state, _DECODER_KEYS))
    decoder: TaskonomyDecoder = filled(TaskonomyDecoder, checkpoint.file, state, device)
    for note in notes:
        notes_log.warning(note)
    return decoder.requires_grad_(False).eval()


def _chosen_state(
    checkpoint: Checkpoint, prefixes_in: Callable[[State], list[str]]
) -> tuple[State, tuple[str, ...]]:
    """Return one network's weights, and a note if they were picked from several."""
    file, member = checkpoint
    saved = read_checkpoint(file)
    weights = all_weights(saved)
    networks = {prefix.rstrip("."): prefix for prefix in prefixes_in(dict(weights))}
    if member is not None:
        if member not in networks:
            raise PylatentError(
                f"{file}: holds no network under {member!r}. "
                + (f"Name {_choices(file, [*networks])}." if networks else f"Leave out #{member}.")
            )
        prefix = networks[member]
        inside = tuple(other for other in networks.values() if len(other) > len(prefix))
        weights = [
            (key.removeprefix(prefix), tensor)
            for key, tensor in weights
            if key.startswith(prefix) and not key.startswith(inside)
        ]
        return as_state(file, saved, weights), ()

    member, weights = usual_weights(saved)
    prefixes = prefixes_in(dict(weights))
    if networks and len(prefixes) != 1:
        raise PylatentError(
            f"{file}: does not show which network is meant. Name {_choices(file, [*networks])}."
        )
    state = as_state(file, saved, weights)
    prefix = "".join(prefixes)
    # Keys that collide without the prefix keep it, so that the network is refused.
    if len(inner := {key.removeprefix(prefix): x for key, x in state.items()}) == len(state):
        state = inner
    if len(networks) < 2:
        return state, ()
    taken = f"{member}.{prefix}".strip(".")
    others = _choices(file, [name for name in networks if name != taken])
    note = f"{file}: holds several networks, and {taken or 'the unnamed one'} was loaded."
    return state, (f"{note} For another, name {others}.",)


def _choices(file: Path, members: list[str]) -> str:
    return " or ".join(f"{file}#{member}" for member in members)


def _prefixes(state: State, ends: tuple[str, ...]) -> list[str]:
    """A Lightning module, for one, puts the name of its attribute before every key."""
    return sorted({key.removesuffix(end) for key in state for end in ends if key.endswith(end)})


def _encoder_prefixes(state: State) -> list[str]:
    prefixes = sorted({"", *_prefixes(state, _FIRST_KEYS)})
    return [prefix for prefix in prefixes if _architecture(state, prefix)]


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


def filled(kind: Any, file: Path, state: State, device: str | torch.device) -> Any:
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
