"""What hubs share: a line in HUBS, and finding a model in a folder or on the Hugging Face hub."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import ClassVar, NamedTuple, cast

import safetensors.torch
import torch

from ...errors import PylatentError, cause, import_extra
from ...io.locations import locate
from ...io.remote import AnyPath, as_path
from ..base import Model
from ..checkpoints.read import Checkpoint
from .hub_files import SAFETENSORS, Folder, Found, Place, Repository, find_shards

CONFIG = "config.json"


class Hub(NamedTuple):
    """A source of models that are named PREFIX:NAME."""

    load: Callable[..., Model]  # from NAME, and `weights=` if it takes that, to a model on the CPU
    argument: str = "NAME"  # what messages call the part after the colon
    takes_weights: bool = False


class Unsupported(PylatentError):
    """The error for a model that was found but cannot be used. It states its own remedy."""


class HubModel(Model):
    """Another library's network. `architecture` names both its prefix and pylatent's extra.

    Its constructor calls `locate`, `fetch_config`, `fetch_weights` and `read_weights`. It can
    refuse a config before any weights are downloaded. The place's `find` gives further files.
    """

    weights_name: ClassVar[str]  # a safetensors file, since a pickle could run code
    prefers_shards: ClassVar[bool] = True  # as its library does, if a folder has both forms

    name: str = ""  # as it was given, after the prefix
    origin: str = ""  # the same, in a form that holds in any working folder
    commit: str | None = None  # of its repository, if it came from the hub
    weights_files: tuple[AnyPath, ...] = ()  # one, or the shards
    checkpoint: Checkpoint | None = None  # the user's own, if its weights came from one

    @contextmanager
    def loading(self, name: str, remedy: str) -> Iterator[None]:
        """Turn whatever the library or the hub's client raises into one line."""
        try:
            yield
        except Unsupported as error:
            raise PylatentError(f"{self.architecture}:{name}: {error}") from None
        except Exception as error:
            raise PylatentError(
                f"{self.architecture}:{name}: cannot be loaded ({cause(error)}). {remedy}"
            ) from error

    def locate(self, name: str, is_registered: bool = False) -> Place:
        """Return a folder, or a repository. A name that the library knows beats a folder.

        The name may end in a safetensors file, and one on the hub then in @REVISION.
        """
        prefix, self.name, self.origin = self.architecture, name, name
        path = as_path(locate(without_source(name)))
        bare, revision = split_revision(name)
        is_file = bare.endswith(SAFETENSORS) and not path.is_dir()
        parts = bare.split("/", 2)
        on_hub = is_registered or (
            len(parts) == 2 + is_file and not (bare.startswith((".", "/", "~")) or "://" in bare)
        )
        is_here = path.is_dir() or (path.name.endswith(SAFETENSORS) and path.exists())
        if name.startswith(("hf-hub:", "hf_hub:")):
            if not on_hub:
                raise ValueError("there is no such repository")
        elif name.startswith("local-dir:") or not on_hub:
            if not is_here:
                raise ValueError(f"there is no such {'file' if is_file else 'model or folder'}")
            return _local(path)
        elif is_registered and (path / CONFIG).exists():
            self.notes += (
                f"{prefix}:{name}: {prefix}'s own model was loaded, not the local folder of that "
                f"name. For the folder, name {prefix}:./{name}.",
            )
        elif not is_registered and is_here:
            if path.is_dir():
                self.notes += (
                    f"{prefix}:{name}: the local folder was loaded, as by {prefix}:./{name}. For a "
                    f"repository of that name on the hub, name {prefix}:hf-hub:{name}.",
                )
            return _local(path)
        hub = import_extra("huggingface_hub", prefix)
        return Repository(hub, "/".join(parts[:2]), revision, parts[2] if is_file else None)

    def fetch_config(self, place: Place, *subfolders: str) -> Found:
        """Return the config of the place or of one of its `subfolders`, or that beside its file."""
        configs = [CONFIG, *(f"{subfolder}/{CONFIG}" for subfolder in subfolders if subfolder)]
        if place.only:
            configs = [str(PurePosixPath(place.only).with_name(CONFIG))]
        if not (found := place.find(configs[::-1] if isinstance(place, Folder) else configs)):
            raise ValueError(f"it has no {CONFIG}")
        self.commit = place.commit
        if isinstance(place, Folder):
            self.origin = str(found.file.parent.resolve())
        return found

    def fetch_weights(self, place: Place, inside: str = "") -> None:
        """Find the weights' file, or their index and shards. `inside` ends in a slash."""
        if place.only:
            self.fetch_file(place)
            return
        name, step = self.weights_name, -1 if self.prefers_shards else 1
        full = [name, f"{name}.index.json"][::step]
        half = name.replace(SAFETENSORS, f".fp16{SAFETENSORS}")
        halves = [half, f"{name}.index.fp16.json"][::step]
        if not (found := place.find([inside + x for x in full + halves])):
            raise ValueError(f"it has no {name}, and pickled weights are never loaded")
        if found.file.name in halves:
            self.notes += (
                f"{self.architecture}:{self.name}: {found.file.name} was loaded, since no {name} "
                "was found. Its weights are rounded to float16.",
            )
        shards = find_shards(place, found) if found.name.endswith(".json") else []
        self._record(place, found, shards)

    def fetch_file(self, place: Place, name: str | None = None) -> Path:
        """Return one safetensors file on this machine: by default, the place's `only`."""
        name = name or cast(str, place.only)
        if not (found := place.find([name])):
            raise ValueError(f"it has no {name}, and pickled weights are never loaded")
        self._record(place, found, [])
        return Path(os.fspath(found.file))

    def read_weights(self) -> dict[str, torch.Tensor]:
        """Return the tensors of the files that were fetched."""
        state: dict[str, torch.Tensor] = {}
        for file in self.weights_files:
            with file.open("rb") as opened:
                if opened.read(19) == b"version https://git":
                    raise Unsupported(f"its {file.name} is a Git LFS pointer. Run `git lfs pull`.")
            part = safetensors.torch.load_file(os.fspath(file))
            if twice := part.keys() & state.keys():
                raise ValueError(f"two of its shards hold {min(twice)}")
            state |= part
        return state

    def _record(self, place: Place, found: Found, shards: Sequence[Found]) -> None:
        self.file = cast(Path, found.file.parent.resolve() / found.file.name)
        self.commit, self.weights_files = place.commit, tuple(x.file for x in shards or [found])
        if isinstance(place, Folder) and place.only:
            self.origin = str(self.file)


def _local(path: AnyPath) -> Folder:
    return Folder(path) if path.is_dir() else Folder(path.parent, path.name)


def without_source(name: str) -> str:
    """Remove the prefix that chooses between the hub and a folder."""
    return name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("local-dir:")


def split_revision(name: str) -> tuple[str, str | None]:
    """Return a name on the hub without its source, and the branch, tag or commit after its @."""
    bare, _, revision = without_source(name).partition("@")
    return bare, revision or None
