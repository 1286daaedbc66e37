"""Choosing a store's picture, and finding the model or the source that it needs."""

import os
from typing import Any

import numpy as np

from ..common.episodes import camera_field
from ..common.rows import Int64s
from ..datasets import Dataset, Input, open_dataset
from ..datasets.cameras import by_step
from ..datasets.listing.patterns import split_pattern
from ..datasets.opening import source_exists
from ..errors import PylatentError
from ..io.locations import locate
from ..models import Model, load_model
from ..models.names import at_commit, split_hub
from ..store import Store
from ..store.index import Index
from ..store.shard import Shard

KINDS = ("decoded", "episodes", "neighbours", "statistics")
_OR_STATISTICS = "or draw `kind='statistics'`"


def usual_kind(store: Store, has_model: bool, has_source: bool) -> str:
    """Return the picture that says most about a store, of those that can be drawn."""
    is_named = bool(store.manifest["model"].get("name"))
    is_decodable = first_field(store, "mu") in store.fields and (
        has_model or (is_named and store.manifest["recipe"]["model"]["architecture"] == "diffusers")
    )
    if is_decodable and store.has_episodes:
        path = store.manifest["source"]["path"]
        if has_source or (path and source_exists(path)):
            return "episodes"
    if has_source:
        return "neighbours"
    if is_decodable:
        return "decoded"
    if has_model:
        return "neighbours"
    if is_named and "features" in store.fields:
        is_vector = len(store["features"].shape) == 2 + bool(store.views)
        return "neighbours" if is_vector else "statistics"
    return "statistics"


def first_field(store: Store, output: str) -> str:
    """Return the field of a model's output. Of several cameras, it is the first one's."""
    return camera_field((store.cameras or [""])[0], output)


def store_model(store: Store, model: str | os.PathLike[str] | Model | None) -> Model:
    """Return the model, by default the manifest's. Raise unless it is the one of the store."""
    origin, recipe = store.manifest["model"], store.manifest["recipe"]["model"]
    if model is None:
        if not origin["name"]:
            raise PylatentError(
                f"{store.path}: was made by a Python object. Pass it as `model`, {_OR_STATISTICS}."
            )
        try:
            model = load_model(
                at_commit(origin["name"], origin) or origin["name"], **origin["options"]
            )
        except PylatentError as error:
            raise PylatentError(
                *error.args,
                f"{store.path}: was made by that model. Name it with `model`, {_OR_STATISTICS}.",
            ) from error
    elif not isinstance(model, Model):
        is_same_hub = split_hub(model)[0] == split_hub(origin["name"] or "")[0]
        options = origin["options"] if is_same_hub else {}
        model = load_model(at_commit(model, origin) or model, **options)
    if (model.architecture, model.weights_hash()) != (recipe["architecture"], recipe["weights"]):
        raise PylatentError(
            f"{model.file or 'model'}: has other weights than {origin['name'] or 'the object'} "
            f"had when it made {store.path}. Name that model with `model`, {_OR_STATISTICS}."
        )
    return model


def store_source(store: Store, source: Any) -> Dataset:
    """Open the source, by default the manifest's, with the options that the extraction had."""
    if isinstance(source, Dataset):
        return by_step(source)
    path, options = store.manifest["source"]["path"], store.manifest["source"]["options"]
    if source is None:
        if not (path and source_exists(path)):
            problem = f"its source {path} has gone" if path else "its source was in memory"
            raise PylatentError(
                f"{store.path}: {problem}, so there are no images to draw. Name them with "
                f"`source`, {_OR_STATISTICS}."
            )
        source = path
    options = dict(options or {})
    if (pattern := options.pop("pattern", None)) and isinstance(source, str | os.PathLike):
        found = split_pattern(source)
        source = locate(source) / pattern if found and not found[1] else source
    return by_step(open_dataset(source, **options))


def unchanged_input(store: Store, data: Dataset, row: int) -> tuple[Input, Int64s]:
    """Return a row's input and its number there. Raise unless that is still what was encoded."""
    index = Index(store.version.index.file)
    (piece,), offsets = index.pieces_of(np.array([row]))
    shard = Shard(store.path, index.shard_name[index["piece_shard"][piece]])
    stored = {name: x[index["piece_number_in_shard"][piece]] for name, x in shard.pieces().items()}
    source = data.by_path.get(stored["path"])
    if source is None or not (
        all(stored[name] == value for name, value in source.stamp()._asdict().items())
        or source.content_hash() == stored["content_hash"]
    ):
        raise PylatentError(
            f"{stored['path']}: has {'gone' if source is None else 'changed'} since it was "
            f"encoded into {store.path}. Name the images that were encoded with `source`, or "
            "run the extraction again."
        )
    return source, stored["start"] + offsets
