"""From a checkpoint file to a flat dict of tensors."""

import re
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch

from ..errors import PylatentError, cause
from ..torch_file import ZIP_MAGIC, read_torch_file
from .hardmaru import read_vae_json

# Where training scripts put the weights, in order of preference.
_STATE_MEMBERS = (
    "state_dict",
    "model",
    "model_state_dict",
    "model_state",
    "module",
    "net",
    "weights",
)
# DataParallel's, torch.compile's and activation checkpointing's, at any depth.
_WRAPPERS = re.compile(
    r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\."
)


def read_state(path: Path) -> dict[str, torch.Tensor]:
    reader = _reader_for(path)
    try:
        saved = reader(path)
    except Exception as error:  # A damaged pickle can raise anything.
        raise PylatentError(
            f"{path}: cannot be read as a checkpoint ({cause(error)}). "
            "Copy it again, or name the file that holds the model's state_dict."
        ) from error
    members = saved if isinstance(saved, dict) else {}
    # Under other names, as in {"vae": ...} or {"encoder": ..., "decoder": ...}, they are prefixes.
    nested = {
        f"{name}.{key}": value
        for name, member in members.items()
        for key, value in _tensors(member).items()
    }
    unnamed = max(_tensors(members), nested, key=len)
    for state in (*(_tensors(members.get(name)) for name in _STATE_MEMBERS), unnamed):
        if state:
            return _unwrapped(path, state)
    found = "a pickled object, which is never loaded"
    if isinstance(saved, dict):
        found = f"the members {', '.join(map(str, list(saved)[:8]))}"
    raise PylatentError(
        f"{path}: holds {found}, but no weights. "
        "Save them with torch.save(model.state_dict(), path)."
    )


def _tensors(member: object) -> dict[str, torch.Tensor]:
    pairs = member.items() if isinstance(member, dict) else ()
    return {key: x for key, x in pairs if isinstance(key, str) and isinstance(x, torch.Tensor)}


def _unwrapped(path: Path, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    bare = {_WRAPPERS.sub("", key): value for key, value in state.items()}
    if len(bare) < len(state):
        raise PylatentError(
            f"{path}: holds some weights twice, with and without a prefix such as `module.`. "
            "Save the state_dict of one model."
        )
    return bare


def _reader_for(path: Path) -> Callable[[Path], object]:
    """By content: ctallec's best.tar, for one, is no tar archive."""
    with path.open("rb") as file:
        head = file.read(64)
    if head[8:10] == b'{"':
        return safetensors.torch.load_file
    if head.startswith((ZIP_MAGIC, b"\x80")):
        return read_torch_file
    if path.suffix.lower() == ".json" or head.lstrip().startswith(b"["):
        return read_vae_json
    if head.startswith(b"version https://git-lfs"):
        raise PylatentError(f"{path}: is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    raise PylatentError(
        f"{path}: is not a checkpoint. Name a torch or safetensors file, a vae.json, "
        "or a folder with a model.pt."
    )
