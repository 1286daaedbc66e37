"""From a checkpoint file to flat dicts of tensors."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
import safetensors.torch
import torch

from ...errors import PylatentError, cause
from ...io.locations import locate
from ...io.remote import AnyPath, as_path
from ...io.torch_file import ZIP_MAGIC, read_torch_file

P = TypeVar("P", bound=AnyPath)
Name = str | os.PathLike[str]
Tensors = list[tuple[str, torch.Tensor]]

MODEL_FILE = "model.pt"
# Where training scripts put the weights, in order of preference.
_STATE_MEMBERS = (
    "state_dict", "model", "model_state_dict", "model_state", "module", "net", "weights",
)  # fmt: skip
# DataParallel's, AveragedModel's, torch.compile's and activation checkpointing's, at any depth.
_WRAPPERS = re.compile(
    r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\."
)
_MAX_DEPTH = 3


class Checkpoint(NamedTuple):
    """A file of weights, and which of its networks the user chose, if any."""

    file: AnyPath
    member: str | None = None

    def __str__(self) -> str:
        return str(self.file) if self.member is None else f"{self.file}#{self.member}"


def split_member(name: Name) -> Checkpoint:
    """Return the file and the member of FILE#MEMBER, unless a file has that whole name."""
    whole = as_path(locate(name))
    path, _, member = os.fspath(name).rpartition("#")
    if path and not whole.exists() and (file := as_path(locate(path))).exists():
        return Checkpoint(file, member)
    return Checkpoint(whole)


def regular_file(file: P) -> P:
    """Return `file`, unless it is something else, such as a FIFO that could block its reader."""
    if file.exists() and not file.is_file():
        raise PylatentError(
            f"{file}: is a pipe, device or folder, not a regular file. Put the file itself there."
        )
    return file


def read_checkpoint(path: AnyPath) -> object:
    """Read a torch file, a safetensors file or a vae.json, without running any code from it."""
    reader = _reader_for(path)
    try:
        return reader(path)
    except Exception as error:  # A damaged pickle can raise anything.
        raise PylatentError(
            f"{path}: cannot be read as a checkpoint ({cause(error)}). "
            "Copy it again, or name the file that holds the model's state_dict."
        ) from error


def usual_weights(saved: object) -> tuple[str, Tensors]:
    """Return the member where the weights usually are, and its tensors. "" is the whole file."""
    members = dict(_named(saved))
    for name in _STATE_MEMBERS:
        if tensors := list(_tensors(members.get(name), 1, set())):
            return name, _unwrapped(tensors)
    # Under other names, as in {"vae": ...} or {"encoder": ..., "decoder": ...}, they are prefixes.
    unnamed = max(list(_tensors(saved, 1, set())), _nested(saved, 1), key=len)
    return "", _unwrapped(unnamed)


def all_weights(saved: object) -> Tensors:
    """Return every tensor, under the dotted path that leads to it."""
    return [*_unwrapped(_tensors(saved, 1, set())), *_nested(saved, _MAX_DEPTH)]


def _nested(saved: object, depth: int) -> Tensors:
    """Return the tensors of the file's members, each behind its member's name."""
    return [
        (f"{name}.{key}", tensor)
        for name, member in _named(saved)
        for key, tensor in _unwrapped(_tensors(member, depth, set()))
    ]


def as_state(path: AnyPath, saved: object, tensors: Tensors) -> dict[str, torch.Tensor]:
    """Return `tensors` as a dict. Raise if there are none, or if a key comes twice."""
    state = dict(tensors)
    if len(state) < len(tensors):
        raise PylatentError(
            f"{path}: holds some weights twice, with and without a prefix such as `module.`. "
            "Save the state_dict of one model."
        )
    if not state:
        found = "a pickled object, which is never loaded"
        if isinstance(saved, dict):
            found = f"the members {', '.join(map(str, list(saved)[:8]))}"
        raise PylatentError(
            f"{path}: holds {found}, but no weights. "
            "Save them with torch.save(model.state_dict(), path)."
        )
    return state


def _named(member: object) -> list[tuple[str, object]]:
    pairs = member.items() if isinstance(member, dict) else ()
    return [(key, value) for key, value in pairs if isinstance(key, str)]


def _tensors(member: object, depth: int, seen: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    seen.add(id(member))  # a pickle's dicts can hold each other
    for key, value in _named(member):
        if isinstance(value, torch.Tensor):
            yield key, value
        elif depth > 1 and id(value) not in seen:
            yield from ((f"{key}.{inner}", x) for inner, x in _tensors(value, depth - 1, seen))


def _unwrapped(tensors: Iterable[tuple[str, torch.Tensor]]) -> Tensors:
    """Remove what wrappers add: their prefixes, and AveragedModel's count of updates."""
    return [
        (_WRAPPERS.sub("", key), tensor)
        for key, tensor in tensors
        if key.rpartition(".")[2] != "n_averaged"
    ]


def is_safetensors(path: AnyPath) -> bool:
    """Tell by its content whether a checkpoint is a safetensors file."""
    return _reader_for(path) is _read_safetensors


def _read_safetensors(path: AnyPath) -> dict[str, torch.Tensor]:
    return safetensors.torch.load_file(os.fspath(path))


def _reader_for(path: AnyPath) -> Callable[[AnyPath], object]:
    """Choose by content: ctallec's best.tar, for one, is no tar archive."""
    with regular_file(path).open("rb") as file:
        head = file.read(64)
    if head[8:10] == b'{"':
        return _read_safetensors
    if head.startswith((ZIP_MAGIC, b"\x80")):
        return read_torch_file
    if path.suffix.lower() == ".json" or head.lstrip().startswith(b"["):
        return _read_vae_json
    if head.startswith(b"version https://git-lfs"):
        raise PylatentError(f"{path}: is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    raise PylatentError(
        f"{path}: is not a checkpoint. Name a torch or safetensors file, a vae.json, "
        "or a folder with a model.pt."
    )


def _read_vae_json(path: AnyPath) -> dict[str, torch.Tensor]:
    """Convert hardmaru's unnamed TensorFlow arrays, in 1/10,000s, to a WorldModelsVAE's state."""
    encoder, decoder = ([f"{part}.{n}" for n in (0, 2, 4, 6)] for part in ("encoder", "decoder"))
    layers = [*encoder, "mu", "logvar", "h", *decoder]
    keys = [f"{layer}.{part}" for layer in layers for part in ("weight", "bias")]
    arrays = json.loads(path.read_bytes())
    if not isinstance(arrays, list) or len(arrays) != len(keys):
        raise ValueError(f"it is JSON, but not the list of {len(keys)} arrays of a vae.json")
    state = {}
    for key, nested in zip(keys, arrays, strict=True):
        integers = np.array(nested, np.float64)
        if (integers != integers.round()).any():
            raise ValueError(f"{key} holds fractions, where a vae.json holds integers")
        tensor = torch.from_numpy((integers / 10_000).astype(np.float32))
        if key in ("mu.weight", "logvar.weight"):  # TensorFlow flattens H, W, C; torch C, H, W
            tensor = tensor.unflatten(0, (2, 2, -1)).permute(2, 0, 1, 3).flatten(0, 2)
        state[key] = tensor.permute(3, 2, 0, 1) if tensor.ndim == 4 else tensor.t()
    return state
