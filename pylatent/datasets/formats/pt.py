"""Tensors that torch.save wrote: Sprites' pair of images and labels, one tensor, or a dict."""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import torch

from ...errors import Ambiguous
from ...io.pickles import to_array
from ...io.remote import AnyPath
from ...io.torch_file import TensorLocation, locate_tensors
from ..arrays.container import CONTAINER_OPTIONS, Container
from ..arrays.storage import FileArray, HeldArray, StoredArray
from ..dataset import Dataset
from ..format import Format, Options
from ..listing.files import Listing
from ..listing.splits import select_splits, split_in_name

# Sprites is one file, split by position.
_SPLITS = {"train": range(45_000), "val": range(45_000, 50_000), "test": range(50_000, 55_000)}
_MAX_LOOKS = 32


def _find(listing: Listing, options: Options) -> list[str]:
    """Return the .pt files but for checkpoints. Among very many, those fail when read instead."""
    paths = listing.with_suffix(".pt", ".pth")
    if len(paths) > _MAX_LOOKS:
        return paths
    return [path for path in paths if not _is_checkpoint(listing.root / path)]


def _is_checkpoint(file: AnyPath) -> bool:
    def has_layers(saved: object) -> bool:
        items = saved.items() if isinstance(saved, dict) else ()
        return any(str(key).endswith(".weight") or has_layers(value) for key, value in items)

    with suppress(Exception):  # a damaged file fails when it is read
        return file.is_file() and has_layers(locate_tensors(file, is_glance=True)[0])
    return False


def _open(listing: Listing, paths: list[str], options: Options) -> Dataset:
    if len(paths) > 1 or split_in_name(paths[0]):
        return _TorchFile.open_all(listing, paths, options)
    whole = _TorchFile.open_all(listing, paths, dataclasses.replace(options, split=None))
    is_sprites = whole.stored_shape == (32, 32, 3) and len(whole) >= _SPLITS["test"].stop
    splits = {name: list(rows) for name, rows in _SPLITS.items() if is_sprites}
    whole.splits = list(splits)
    rows = select_splits(listing.source, [], splits, options.split)
    return whole.subset(rows) if rows else whole


class _TorchFile(Container):
    def find_arrays(self) -> Mapping[str, StoredArray]:
        saved, offsets = locate_tensors(self.file.path)
        if isinstance(saved, list | tuple) and not isinstance(saved, TensorLocation):
            saved = dict(
                zip(("images", "labels"), saved, strict=True)
                if len(saved) == 2
                else enumerate(saved)
            )
        elif not isinstance(saved, dict):
            saved = {"images": saved}
        arrays: dict[str, StoredArray] = {}
        for name, value in saved.items():
            if isinstance(value, TensorLocation):
                if value.dtype == torch.bfloat16:
                    raise Ambiguous(f"{name} is bfloat16, which has rounded it. Save float32.")
                dtype = np.dtype(str(value.dtype).removeprefix("torch."))
                offset = offsets[value.key] + value.start * dtype.itemsize
                strides = [step * dtype.itemsize for step in value.strides]
                arrays[str(name)] = FileArray(self.file.path, offset, value.shape, dtype, strides)
            elif isinstance(array := _plain_or_opaque(value), np.ndarray):
                arrays[str(name)] = HeldArray(array)
        return arrays


def _plain_or_opaque(value: object) -> object:
    """Return `to_array(value)`. A list of boxes, say, fails only if it is taken for the labels."""
    try:
        return to_array(value)
    except ValueError:
        return np.array(None)


PT = Format("pt", ".pt tensors", _find, _open, CONTAINER_OPTIONS)
