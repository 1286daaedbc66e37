"""What hubs share: a line in HUBS, and finding a model in a folder or on the Hugging Face hub."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from ...errors import PylatentError, cause, import_extra
from ...io.files import local_path
from ..base import Model
from ..checkpoints.read import regular_file

CONFIG = "config.json"


class Hub(NamedTuple):
    """A source of models that are named PREFIX:NAME."""

    load: Callable[..., Model]  # from NAME, and `weights=` if it takes that, to a model on the CPU
    argument: str = "NAME"  # what messages call the part after the colon
    takes_weights: bool = False


class HubModel(Model):
    """Another library's network. `architecture` names both its prefix and pylatent's extra."""

    weights_name: ClassVar[str]  # a safetensors file, since a pickle could run code
    capturable = False

    @contextmanager
    def loading(self, name: str, remedy: str) -> Iterator[None]:
        """Turn whatever the library or the hub's client raises into one line."""
        try:
            yield
        except Exception as error:
            raise PylatentError(
                f"{self.architecture}:{name}: cannot be loaded ({cause(error)}). {remedy}"
            ) from error

    def locate(self, name: str, is_registered: bool = False) -> Path | str:
        """Return a folder, or a name on the hub. A name that the library knows beats a folder."""
        prefix, bare = self.architecture, without_source(name)
        folder = local_path(bare)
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

    def fetch(self, place: Path | str, subfolder: str = "") -> tuple[Path, Any]:
        """Return the folder of the weights, and its config. A pipeline has them in `subfolder`."""
        if isinstance(place, Path):
            folder = place / subfolder if (place / subfolder / CONFIG).exists() else place
        else:
            hub = import_extra("huggingface_hub", self.architecture)

            def download(inside: str) -> Path:
                hub.hf_hub_download(place, inside + CONFIG)
                return Path(hub.hf_hub_download(place, inside + self.weights_name)).parent

            try:
                folder = download("")
            except hub.errors.EntryNotFoundError:
                if not subfolder:
                    raise
                folder = download(f"{subfolder}/")
        if not regular_file(folder / self.weights_name).exists():
            raise ValueError(f"it has no {self.weights_name}, and pickled weights are never loaded")
        self.file = folder.resolve() / self.weights_name
        return folder, json.loads(regular_file(folder / CONFIG).read_bytes())


def without_source(name: str) -> str:
    """Remove the prefix that chooses between the hub and a folder."""
    return name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("local-dir:")
