"""A source and a model, given as names or objects, and how to find them again."""

import os
from typing import Any

import torch

from ...common.tensors import CPU
from ...datasets import Dataset, open_dataset
from ...datasets.cameras import by_step
from ...datasets.listing.exclusion import Exclusion
from ...datasets.listing.patterns import split_pattern
from ...datasets.opening import Indexable
from ...errors import PylatentError
from ...io.locations import locate
from ...io.urls import Url
from ...models import Model
from ...models.inference.copies import cpu_copy, in_eval_mode

Name = str | os.PathLike[str]
Source = Dataset | Name | Url | Indexable


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def as_dataset(source: Source, options: dict[str, Any]) -> tuple[Dataset, dict[str, Any] | None]:
    """Open `source`. Return it, and the options that open it again unless it was open already."""
    options = _given(options | {"download": options.get("download") or None})
    if "exclude" in options:  # in the form that a manifest can hold
        globs = Exclusion(options.pop("exclude")).globs
        options |= {"exclude": globs} if globs else {}
    if isinstance(source, Dataset):
        if options:
            raise TypeError(f"{min(options)} is for open_dataset, and this source is already open")
        # That makes a source in memory hash its images again, since they may have changed.
        return by_step(source) if source.source else source.fitted_to(source.fitting), None
    # A manifest holds a pattern apart from its folder, so that a wider one is the same source.
    pattern = options.pop("pattern", None)
    if pattern and isinstance(source, str | os.PathLike | Url):
        found = split_pattern(source)
        source = locate(source) / pattern if found and not found[1] else source
    dataset = by_step(open_dataset(source, **options))
    again = {name: value for name, value in options.items() if not name.startswith("download")}
    again |= {"pattern": dataset.pattern} if dataset.pattern else {}
    return dataset, again if dataset.source else None


def check_float32(model: Model) -> None:
    """Raise unless the model's weights are float32, which the self-check compares with."""
    if dtypes := {w.dtype for w in model.parameters() if w.is_floating_point()} - {torch.float32}:
        raise PylatentError(
            f"the model's weights are {dtypes.pop()}. Pass it in float32, and choose a `precision`."
        )


def cpu_eval_model(model: Model) -> Model:
    """Return the model on the CPU and in eval mode. The user's own is left as it is."""
    check_float32(model)
    return in_eval_mode(model) if model.device == CPU else cpu_copy(model)
