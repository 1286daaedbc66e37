"""The files of a hub's model: in a folder, at a URL, or at one commit of a repository."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from ...io.remote import AnyPath, RemotePath, local_folder
from ..checkpoints.read import regular_file

SAFETENSORS = ".safetensors"


class Found(NamedTuple):
    """A file of a model."""

    name: str  # within the folder or repository
    file: AnyPath

    def read_json(self) -> dict[str, Any]:
        """Return the object that it holds, or raise ValueError."""
        try:
            members = json.loads(self.file.read_bytes())
        except json.JSONDecodeError as error:
            raise ValueError(f"{self.name} is not JSON: {error}") from None
        if not isinstance(members, dict):
            raise ValueError(f"{self.name} is not a JSON object")
        return members


class Folder:
    """A folder on disk or in object storage. `only` is the file in it that the user named."""

    commit = None

    def __init__(self, path: AnyPath, only: str | None = None) -> None:
        self.path, self.only = path, only

    def find(self, names: Sequence[str]) -> Found | None:
        """Return the first of these files that it has."""
        files = (Found(name, regular_file(self.path / name)) for name in names)
        return next((found for found in files if found.file.exists()), None)


class Repository:
    """A repository on the hub, or the cached part of it once the hub has failed to answer.

    The first file that is found decides the `commit`, and all others come from it.
    """

    def __init__(self, hub: Any, name: str, revision: str | None, only: str | None = None) -> None:
        self._hub, self.name, self.revision, self.only = hub, name, revision, only
        self.commit: str | None = None
        self._is_offline = False

    def find(self, names: Sequence[str]) -> Found | None:
        """Return the first of these files that it has, downloaded if need be."""
        found = self._find(names, self.commit or self.revision)
        if found and not self.commit:  # the cache has it as snapshots/COMMIT/NAME
            self.commit = Path(found.file).parents[found.name.count("/")].name
        return found

    def _find(self, names: Sequence[str], revision: str | None) -> Found | None:
        hub = self._hub
        files = {x: hub.try_to_load_from_cache(self.name, x, revision=revision) for x in names}
        cached = {name: Path(file) for name, file in files.items() if isinstance(file, str)}
        for name in names:
            if self._is_offline and name in cached:
                return Found(name, cached[name])
            # The client retries an uncached file for 23 s, which is wasted if a cached one will do.
            if cached and name not in cached and not self._has(name, revision):
                continue
            try:
                return Found(name, Path(hub.hf_hub_download(self.name, name, revision=revision)))
            except Exception as error:
                if not self._means_no_file(error):
                    raise
        return None

    def _has(self, name: str, revision: str | None) -> bool:
        """Ask the hub for a file once, with no retries."""
        if not self._is_offline:
            try:
                url = self._hub.hf_hub_url(self.name, name, revision=revision)
                self._hub.get_hf_file_metadata(url)
                return True
            except Exception as error:  # each release of the client has its own for the network
                self._is_offline = not self._means_no_file(error)
        return False

    def _means_no_file(self, error: Exception) -> bool:
        """Mirrors leave out the hub's error codes, so the client takes their 404 for an outage."""
        errors = self._hub.errors
        answer = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if isinstance(answer, errors.EntryNotFoundError):
            return True
        if isinstance(answer, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
            return False
        return isinstance(answer, errors.HfHubHTTPError) and answer.response.status_code == 404


Place = Folder | Repository


def local_folder_of(files: Sequence[Found]) -> Path:
    """Return a folder on this machine that has these files, which are side by side."""
    if isinstance(first := files[0].file, RemotePath):
        return local_folder([cast(RemotePath, found.file) for found in files])
    return first.parent


def find_shards(place: Place, index: Found) -> list[Found]:
    """Return the files that an index of sharded weights names."""
    weight_map = index.read_json().get("weight_map")
    if not (isinstance(weight_map, dict) and weight_map):
        raise ValueError(f"{index.name} has no weight_map")
    names = sorted(set(map(str, weight_map.values())))
    for name in names:
        # The libraries would follow any path, and unpickle a file of another suffix.
        if set(name) & set("/\\:") or not name.endswith(SAFETENSORS):
            raise ValueError(f"{index.name} names {name}, which is no safetensors file beside it")
    inside, shards = index.name.removesuffix(index.file.name), []
    for name in names:
        if not (shard := place.find([inside + name])):
            raise ValueError(f"it has no {name}, which {index.name} names")
        shards.append(shard)
    return shards
