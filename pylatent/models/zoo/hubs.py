"""What hubs share: a line in HUBS, and finding a model in a folder or on the Hugging Face hub."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, cast

from ...errors import PylatentError, cause, import_extra
from ...io.locations import locate
from ...io.remote import AnyPath, RemotePath, as_path, local_folder
from ..base import Model
from ..checkpoints.read import regular_file

CONFIG = "config.json"


class Hub(NamedTuple):
    """A source of models that are named PREFIX:NAME."""

    load: Callable[..., Model]  # from NAME, and `weights=` if it takes that, to a model on the CPU
    argument: str = "NAME"  # what messages call the part after the colon
    takes_weights: bool = False


class Unsupported(PylatentError):
    """The error for a model that was found but cannot be used. It states its own remedy."""


class HubModel(Model):
    """Another library's network. `architecture` names both its prefix and pylatent's extra."""

    weights_name: ClassVar[str]  # a safetensors file, since a pickle could run code
    other_weights_names: ClassVar[tuple[str, ...]] = ()  # tried in turn if that one is missing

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

    def locate(self, name: str, is_registered: bool = False) -> AnyPath | str:
        """Return a folder, or a name on the hub. A name that the library knows beats a folder."""
        prefix, bare = self.architecture, without_source(name)
        folder = as_path(locate(bare))
        on_hub = is_registered or (bare.count("/") == 1 and not bare.startswith((".", "/", "~")))
        if name.startswith(("hf-hub:", "hf_hub:")):
            if not on_hub:
                raise ValueError("there is no such repository")
        elif name.startswith("local-dir:") or not on_hub:
            if not folder.is_dir():
                raise ValueError("there is no such model or folder")
            return folder
        elif is_registered and (folder / CONFIG).exists():
            self.notes += (
                f"{prefix}:{name}: {prefix}'s own model was loaded, not the local folder of that "
                f"name. For the folder, name {prefix}:./{name}.",
            )
        elif not is_registered and folder.is_dir():
            self.notes += (
                f"{prefix}:{name}: the local folder was loaded, as by {prefix}:./{name}. For a "
                f"repository of that name on the hub, name {prefix}:hf-hub:{name}.",
            )
            return folder
        return bare

    def fetch(
        self, place: AnyPath | str, subfolder: str = "", check: Callable[[Any], None] | None = None
    ) -> tuple[Path, Any]:
        """Return the folder of the weights, and its config. A pipeline has them in `subfolder`.

        `check` gets the config, and may refuse the model before its weights are downloaded.
        """
        configs = [CONFIG, f"{subfolder}/{CONFIG}"] if subfolder else [CONFIG]
        find: Callable[[list[str]], _Found | None]
        if not isinstance(place, str):
            find, configs = partial(_find_in_folder, place), configs[::-1]
        else:
            find = _Repository(import_extra("huggingface_hub", self.architecture), place).find
        if not (found := find(configs)):
            raise ValueError(f"it has no {CONFIG}")
        inside, config = found.name.removesuffix(CONFIG), json.loads(found.file.read_bytes())
        if check:
            check(config)
        names = self.weights_name, *self.other_weights_names
        if not (found := find([inside + name for name in names])):
            raise ValueError(f"it has no {self.weights_name}, and pickled weights are never loaded")
        self.file = cast(Path, found.file.parent.resolve() / found.file.name)
        if isinstance(found.file, RemotePath):
            return local_folder([found.file.with_name(CONFIG), found.file]), config
        return found.file.parent, config


class _Found(NamedTuple):
    name: str  # within the folder or repository
    file: AnyPath


def _find_in_folder(folder: AnyPath, names: list[str]) -> _Found | None:
    return next((_Found(x, folder / x) for x in names if regular_file(folder / x).exists()), None)


class _Repository:
    """A repository on the hub, or the cached part of it once the hub has failed to answer."""

    def __init__(self, hub: Any, name: str) -> None:
        self._hub, self._name = hub, name
        self._is_offline = False

    def find(self, names: list[str]) -> _Found | None:
        """Return the first of these files that it has, downloaded if need be."""
        hub, errors = self._hub, self._hub.errors
        files = {name: hub.try_to_load_from_cache(self._name, name) for name in names}
        cached = {name: Path(file) for name, file in files.items() if isinstance(file, str)}
        for name in names:
            if self._is_offline and name in cached:
                return _Found(name, cached[name])
            # The client retries an uncached file for 23 s, which is wasted if a cached one will do.
            if cached and name not in cached and not self._has(name):
                continue
            try:
                return _Found(name, Path(hub.hf_hub_download(self._name, name)))
            except errors.LocalEntryNotFoundError:  # the hub gave no answer, so the file may exist
                raise
            except errors.EntryNotFoundError:
                continue
        return None

    def _has(self, name: str) -> bool:
        """Ask the hub for a file once, with no retries."""
        if not self._is_offline:
            try:
                self._hub.get_hf_file_metadata(self._hub.hf_hub_url(self._name, name))
            except self._hub.errors.EntryNotFoundError:
                return False
            except Exception:  # each release of the client has its own errors for the network
                self._is_offline = True
        return not self._is_offline


def without_source(name: str) -> str:
    """Remove the prefix that chooses between the hub and a folder."""
    return name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("local-dir:")
