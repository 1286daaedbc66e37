"""From a checkpoint's tensors to a network: found by keys and shapes, and loaded strictly."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from ...errors import PylatentError
from ...io.remote import AnyPath
from ..base import Device, Model, State
from .read import Checkpoint, all_weights, as_state, read_checkpoint, usual_weights

M = TypeVar("M", bound=Model)


def model_from(checkpoint: Checkpoint, kinds: Sequence[type[M]], device: Device) -> M:
    """Load a checkpoint as whichever of the architectures `kinds` it holds."""
    file = checkpoint.file
    state, notes = chosen_state(checkpoint, partial(_encoder_prefixes, kinds))
    if mistakes := [text for kind in kinds if (text := kind.mistaken_file(state))]:
        raise PylatentError(f"{file}: {mistakes[0]}")
    if (found := _best_match(kinds, state, "")) is None:
        raise PylatentError(
            f"{file}: is an unknown network (its keys are {_some(list(state))}). Name the "
            f"checkpoint of one of: {', '.join(kind.architecture for kind in kinds)}. "
            "For others, name a hub's model, such as timm:NAME or diffusers:FILE, or use "
            "pylatent.wrap_module."
        )
    model: M = build_network(found, file, found.completed(state), device)
    path = cast(Path, file)  # a remote one has all of Path that models use
    model.file, model.member, model.notes = path.resolve(), checkpoint.member, notes
    model.after_loading(path)
    return model


def chosen_state(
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


def _choices(file: AnyPath, members: list[str]) -> str:
    return " or ".join(f"{file}#{member}" for member in members)


def prefixes_of(ends: Sequence[str], state: State) -> list[str]:
    """Return what comes before `ends` in the keys, such as a Lightning module's attribute."""
    return sorted({key.removesuffix(end) for key in state for end in ends if key.endswith(end)})


def _encoder_prefixes(kinds: Sequence[Any], state: State) -> list[str]:
    ends = [(kind.telltale_keys or _encoder_keys(kind))[0] for kind in kinds]
    prefixes = sorted({"", *prefixes_of(ends, state)})
    return [prefix for prefix in prefixes if _best_match(kinds, state, prefix)]


def _best_match(kinds: Sequence[type[M]], state: State, prefix: str) -> type[M] | None:
    """Return the architecture whose encoder's keys best match `state`; None below 50%."""

    def share(kind: Any) -> float:
        keys = _encoder_keys(kind)
        is_possible = any(prefix + key in state for key in kind.telltale_keys or keys)
        return is_possible * sum(prefix + key in state for key in keys) / len(keys)

    best = max(kinds, key=share)
    return best if share(best) >= 0.5 else None


@cache
def _encoder_keys(kind: type[Model]) -> list[str]:
    decoders = tuple(f"{name}." for name in kind.decoder_names)
    with torch.device("meta"):
        return [key for key in kind().state_dict() if not key.startswith(decoders)]


def build_network(kind: Any, file: AnyPath, state: State, device: Device) -> Any:
    """Build `kind` with a copy of exactly these weights. Raise, naming any that do not fit."""
    # On the meta device nothing is initialised, so torch's random state is left alone.
    with torch.device("meta"):
        try:
            network = kind.sized_for(state)
        except (LookupError, TypeError):
            network = kind()  # which lets checked_state name what is wrong
    wanted = network.float().state_dict()
    state = checked_state(file, kind.architecture, wanted, state)
    # Not to_empty, which spends a third of a second importing torch's symbolic machinery.
    weights = {
        key: torch.empty(like.shape, dtype=like.dtype, device=device).copy_(state[key])
        for key, like in wanted.items()
    }
    network.load_state_dict(weights, assign=True)
    return network


def checked_state(file: AnyPath, architecture: str, wanted: State, state: State) -> State:
    """Return `state` if it has exactly the weights of `wanted`. Raise, naming any that differ."""
    # BatchNorm's counters are younger than some checkpoints, and play no part in any result.
    counters = {key: torch.tensor(0) for key in wanted if key.endswith(".num_batches_tracked")}
    state = counters | dict(state)
    pairs = [(key, state[key], like) for key, like in wanted.items() if key in state]
    faults = {
        "missing": [key for key in wanted if key not in state],
        "unexpected": [key for key in state if key not in wanted],
        "wrong shape": [
            f"{key} is {tuple(x.shape)}, not {tuple(like.shape)}"
            for key, x, like in pairs
            if x.shape != like.shape
        ],
        "not floating point": [
            key for key, x, like in pairs if like.is_floating_point() and not x.is_floating_point()
        ],
        "NaN or infinite": [key for key in state if not state[key].float().isfinite().all()],
    }
    if found := [f"{fault}: {_some(keys)}" for fault, keys in faults.items() if keys]:
        raise PylatentError(
            f"{file}: resembles a {architecture} model, but its weights do not fit "
            f"({'; '.join(found)}). Name a whole, unmodified checkpoint."
        )
    return state


def _some(items: list[str], most: int = 4) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
