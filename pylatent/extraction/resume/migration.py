"""Continuing a store of format version 1."""

from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from ...common.rows import Kind
from ...datasets import Dataset, Input
from ...datasets.formats.images.archive import ImageArchive
from ...datasets.formats.images.archive_metadata import PackedMetadata
from ...datasets.formats.images.loose import ImageFiles
from ...datasets.gather import InputTable
from ...errors import PylatentError
from ...io.locations import Location
from ...kernels.checks import per_channel_mean
from ...store.files import list_shards
from ...store.manifest import CROP_COLUMNS, Manifest, json_hash
from ...store.shard import Shard

Recipe = dict[str, Any]

ALPHA_NOTE = (
    "This store drops alpha, as it did when it was made (background none). To lay transparent "
    "images over white, extract again with `overwrite=True`."
)


def drops_alpha(recipe: Recipe) -> bool:
    """Tell whether a store of image files is from before backgrounds."""
    return "background" not in recipe["preprocessing"]


def as_stored(
    folder: Location, previous: Manifest | None, wanted: Manifest, dataset: Dataset, overwrite: bool
) -> tuple[Manifest, Dataset]:
    """Return the manifest and dataset that continue a store, which version 1 may have begun."""
    manifest = wanted.copy()
    stored = previous["recipe"] if previous else _lost_recipe(folder, manifest)
    if stored is None:
        return manifest, dataset
    if "records_crops" not in stored["preprocessing"] and not overwrite:
        manifest = _without_crops(manifest)
    is_free = "background" not in dataset.asked_fitting and not overwrite
    if dataset.is_encoded and drops_alpha(stored) and is_free:
        dataset = dataset.fitted_to(dataset.fitting.overridden(background="none"))
        manifest["recipe"] = _with_background(manifest["recipe"], "none")
    if comparable(stored, dataset.is_encoded) == comparable(manifest["recipe"], dataset.is_encoded):
        manifest["recipe"] = stored
    return manifest, dataset


def _lost_recipe(folder: Location, wanted: Manifest) -> Recipe | None:
    """Return the shards' recipe, if that is `wanted` from before backgrounds."""
    rule = wanted["recipe"]["preprocessing"].copy()
    rule.pop("background", None)
    rule.pop("records_crops", None)
    recipe = wanted["recipe"] | {"preprocessing": rule}
    for name in list_shards(folder):
        with suppress(PylatentError):
            return (
                recipe if Shard(folder, name).metadata.get("recipe") == json_hash(recipe) else None
            )
    return None


def _without_crops(manifest: Manifest) -> Manifest:
    """Stored rows that lack their sizes and crops would have to be decoded again for them."""
    recipe, rule = manifest["recipe"], manifest["recipe"]["preprocessing"].copy()
    if rule["fit"] == "buckets" or not rule.pop("records_crops", False):
        return manifest
    columns = {k: v for k, v in manifest["label_fields"].items() if k not in CROP_COLUMNS}
    older = manifest.copy()
    older["recipe"], older["label_fields"] = recipe | {"preprocessing": rule}, columns
    return older


def _with_background(recipe: Recipe, background: str) -> Recipe:
    return recipe | {"preprocessing": recipe["preprocessing"] | {"background": background}}


def comparable(recipe: Recipe, is_encoded: bool) -> Recipe:
    """Return a stored recipe as it would be written today.

    The stored form itself is kept, since each shard has its hash.
    """
    model = {key: value for key, value in recipe["model"].items() if key != "structure"}
    if is_encoded and drops_alpha(recipe):
        recipe = _with_background(recipe, "none")
    rule = recipe["preprocessing"]
    mean = per_channel_mean((rule["height"], rule["width"], rule["channels"]), rule["mean"])
    return recipe | {"model": model, "preprocessing": rule | {"mean": np.asarray(mean).tolist()}}


def without_metadata(dataset: Dataset, stored: Manifest) -> Dataset:
    """Return a source with the labels that version 1 saw, which read no captions."""

    def bare(source: Input) -> Input:
        if isinstance(source := copy(source), ImageArchive):
            source.metadata = PackedMetadata(source.file)
        elif isinstance(source, ImageFiles):
            source.metadata = None
        return source

    columns = {k: v for k, v in dataset.label_columns.items() if k in stored["label_fields"]}
    table = InputTable(list(map(bare, dataset.table.inputs)))
    return replace(dataset, table=table, label_columns=columns)


def may_be_misread(source: Input) -> bool:
    """Return whether an input has TIFFs, some kinds of which version 1 scrambled."""
    if isinstance(source, ImageArchive):
        with suppress(PylatentError):
            return source.index.has_tiffs
    return source.kind == Kind.FILES and source.path.lower().endswith((".tif", ".tiff"))
