"""A timm network from a user's own checkpoint, such as timm's train.py writes."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ...common.accounting import some_of
from ...errors import PylatentError
from ..base import State
from ..checkpoints.detect import checked_state, prefixes_of
from ..checkpoints.read import Checkpoint, all_weights, as_state, read_checkpoint

_MEMBERS = ("state_dict_ema", "model_ema", "state_dict", "model")  # in timm's order of preference
# The options of train.py that change what a network takes.
_INPUT_OPTIONS = (
    "img_size", "input_size", "in_chans", "mean", "std", "interpolation", "crop_pct", "crop_mode",
)  # fmt: skip


class TimmCheckpoint:
    """A file of weights, with the options that it was trained with if it records them."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._file, self._member = checkpoint
        self._saved = read_checkpoint(self._file)
        self._arguments: dict[str, Any] = {}
        match self._saved:  # other scripts save `args` too, and mean other things by its names
            case {"arch": str(), "args": SimpleNamespace() as arguments}:
                self._arguments = vars(arguments)
        self.input_options = {k: v for k in _INPUT_OPTIONS if (v := self._arguments.get(k))}
        self.notes: tuple[str, ...] = ()

    def tagged(self, name: str) -> str:
        """Add the tag that training started from, since it decides the mean and the std."""
        trained = str(self._arguments.get("model"))
        return trained if trained.partition(".")[0] == name else name

    def network(self, create: Callable[..., Any]) -> Any:
        """Return the network of `create(**options)` without a classifier, with these weights."""
        given = self.input_options
        channels, *size = given.get("input_size") or (given.get("in_chans"),)
        options = dict(self._arguments.get("model_kwargs") or {})
        options |= {"in_chans": channels, "global_pool": self._arguments.get("gp")}
        options = {key: value for key, value in options.items() if value is not None}
        # Last, so that no file can make timm load another.
        options |= {"num_classes": 0, "pretrained": False, "checkpoint_path": None}
        network = create(**options)
        state = self._state_for(network)
        if trained := _other_size(network, state, size):
            network = create(**options | {"img_size": trained})
            given["input_size"] = channels or network.pretrained_cfg["input_size"][0], *trained
        name = network.pretrained_cfg["architecture"]
        network.load_state_dict(checked_state(self._file, name, network.state_dict(), state))
        return network

    def _state_for(self, network: Any) -> State:
        """Return the chosen member's weights, without those of its classifier."""
        file, keys = self._file, list(network.state_dict())
        weights = as_state(file, self._saved, all_weights(self._saved))
        prefixes = {
            prefix.rstrip("."): prefix
            for prefix in {*prefixes_of(keys[:1], weights), *prefixes_of(keys[-1:], weights)}
            if 2 * sum(prefix + key in weights for key in keys) > len(keys)
        }
        if not prefixes:
            raise PylatentError(
                f"{file}: holds no weights of a {network.pretrained_cfg['architecture']} (its keys "
                f"are {some_of(list(weights))}). Name the architecture that it was trained as."
            )
        member = self._chosen(sorted(prefixes))
        prefix, heads = prefixes[member], _head_prefixes(network, keys)
        others = tuple(other for other in prefixes.values() if len(other) > len(prefix))
        inside = (key for key in weights if key.startswith(prefix) and not key.startswith(others))
        names = (key.removeprefix(prefix) for key in inside)
        return {name: weights[prefix + name] for name in names if not name.startswith(heads)}

    def _chosen(self, members: list[str]) -> str:
        file, member = self._file, self._member
        if member is None and len(members) == 1:
            return members[0]
        if member is None and (member := next((x for x in _MEMBERS if x in members), None)):
            others = " or ".join(f"{file}#{other}" for other in members if other != member)
            self.notes = (
                f"{file}: holds several networks, and {member} was loaded, as by timm. "
                f"For another, name {others}.",
            )
        if member not in members:
            problem = "does not show which network is meant"
            problem = problem if member is None else f"holds no network under {member!r}"
            choices = " or ".join(f"{file}#{other}".removesuffix("#") for other in members)
            raise PylatentError(f"{file}: {problem}. Name {choices}.")
        return member


def _head_prefixes(network: Any, keys: list[str]) -> tuple[str, ...]:
    """Return the outermost layer around each classifier that has no weights without it."""
    names = network.pretrained_cfg.get("classifier") or ()
    heads = []
    for name in [names] if isinstance(names, str) else names:
        parts = name.split(".")
        layers = (".".join(parts[: depth + 1]) + "." for depth in range(len(parts)))
        heads += [x for x in layers if not any(key.startswith(x) for key in keys)][:1]
    return tuple(heads)


def _other_size(network: Any, state: State, stated: list[int]) -> tuple[int, ...] | None:
    """Return the size that a ViT's positions were trained for, unless that is its usual one."""
    saved, usual = state.get("pos_embed"), getattr(network, "pos_embed", None)
    embed: Any = getattr(network, "patch_embed", None)
    if saved is None or usual is None or saved.shape == usual.shape or saved.ndim != 3:
        return None
    if stated or not hasattr(embed, "feat_ratio"):
        return tuple(stated)
    side = math.isqrt(saved.shape[1] - usual.shape[1] + embed.num_patches) * embed.feat_ratio()
    return side, side
