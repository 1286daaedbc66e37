"""Choosing how to read a Python object. No library is imported that the user has not imported."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset

from ...errors import PylatentError
from ...io.urls import URL_PATTERN
from ..dataset import Dataset
from ..format import Options
from ..formats.memory import open_array
from . import items, paths
from .indexed import IndexedItems
from .items import open_items
from .paths import given_labels, open_paths

FORMATS = (items.FORMAT, paths.FORMAT)

_ITEM_OPTIONS = ("key", "label_key", "layout", "pixel_range")


def open_object(source: Any, labels: Any, options: Options) -> Dataset:
    """Open an array, a list of paths, or a dataset of torch or of `datasets`."""
    if isinstance(source, Image.Image | bytes | bytearray):
        raise TypeError("source is one image. Put it in a list.")
    if hasattr(source, "__array__") and not isinstance(source, torch.utils.data.Dataset):
        if getattr(getattr(source, "dtype", None), "kind", "") not in ("O", "U", "T"):
            options.refuse_unused("array", "an array", ("layout", "pixel_range"))
            return open_array(source, labels, options)
        source = list(source)
    _check_indexable(source)
    if isinstance(source, list | tuple):
        return _open_list(list(source), labels, options)
    if labels is not None:
        raise TypeError("labels is for an array or a list; a dataset's are in its items")
    options.refuse_unused("the dataset", "items", _ITEM_OPTIONS)
    if _is_a(source, "datasets", "Dataset"):
        return _open_hugging_face(source, options)
    if not (options.key or options.label_key) and (samples := _folder_samples(source)):
        names, targets = zip(*samples, strict=True)
        if len(set(names)) == len(names):
            numbers = given_labels(targets, len(names))[0]
            return open_paths(names, numbers, _classes(source), options.pixel_range)
    return open_items(IndexedItems(source, options, _classes(source)), options.pixel_range)


def _is_a(source: object, module: str, name: str) -> bool:
    return isinstance(source, getattr(sys.modules.get(module), name, ()))


def _check_indexable(source: Any) -> None:
    kind = type(source).__name__
    if isinstance(source, Mapping):
        example = next(iter(source), "train")
        raise TypeError(
            f"source is a {kind} of {', '.join(map(str, list(source)[:10]))}. "
            f"Pass one of its datasets, as in source[{example!r}]."
        )
    if isinstance(source, DataLoader):
        raise TypeError("source is a DataLoader. Pass its dataset, as in loader.dataset.")
    if isinstance(source, IterableDataset) or _is_a(source, "datasets", "IterableDataset"):
        raise TypeError(
            f"source is a {kind}, whose items cannot be read again by position. Load it without "
            "streaming, or name its Parquet files or tars, which may be at a URL."
        )
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
        remedy = " Make a list of it, as with sorted()." * isinstance(source, Iterable)
        raise TypeError(
            "source must be a path, an array, a list, or a dataset with a length and items, "
            f"got {type(source)}.{remedy}"
        )
    if not len(source):
        raise PylatentError(f"the {kind} is empty. Give a source that has images.")


def _open_list(source: list[Any], labels: Any, options: Options) -> Dataset:
    numbers, classes = (None, []) if labels is None else given_labels(labels, len(source))
    if all(isinstance(x, str | os.PathLike) and not URL_PATTERN.match(str(x)) for x in source):
        options.refuse_unused("the list", "paths", ("pixel_range",))
        return open_paths(source, numbers, classes, options.pixel_range)
    options.refuse_unused("the list", "items", _ITEM_OPTIONS)
    if numbers is not None:
        source = list(zip(source, numbers.tolist(), strict=True))
    return open_items(IndexedItems(source, options, classes), options.pixel_range)


def _open_hugging_face(source: Any, options: Options) -> Dataset:
    from .hugging_face import TableItems

    features = source.features
    if source.format["type"] != "custom":
        table = TableItems(source, options)
        if not getattr(features[table.schema.images], "mode", None):  # which converts each image
            options.refuse_unused("the dataset", "a table", ("key", "label_key", "pixel_range"))
            return open_items(table, options.pixel_range)
        source = source.with_format(None)
    indexed = IndexedItems(source, options)
    indexed.classes = getattr(features.get(indexed.label), "names", ())
    return open_items(indexed, options.pixel_range)


def _folder_samples(source: Any) -> Sequence[tuple[str, int]]:
    """Return the files and classes of torchvision's ImageFolder, if it only loads them."""
    if type(source) is Subset:
        samples = _folder_samples(source.dataset)
        return samples and [samples[number] for number in np.asarray(source.indices).tolist()]
    folder = sys.modules.get("torchvision.datasets.folder")
    if not folder or type(source).__getitem__ is not folder.DatasetFolder.__getitem__:
        return []
    is_plain = source.loader in (folder.default_loader, folder.pil_loader)
    if not is_plain or source.transform is not None or source.target_transform is not None:
        return []
    return list(source.samples[: len(source)])


def _classes(source: Any) -> Sequence[str]:
    """Return the names that torchvision's datasets have for their labels."""
    if type(source) is Subset:
        return _classes(source.dataset)
    names = getattr(source, "classes", None)
    if not isinstance(names, list | tuple) or getattr(source, "target_transform", None):
        return ()
    return names if all(isinstance(name, str) for name in names) else ()
