"""SVHN's MATLAB files."""

import math
import re
from functools import partial

import numpy as np

from ...common.rows import Array, Arrays
from ...images.pixels import BYTES
from ...io.files import File
from ...io.remote import AnyPath
from ..arrays.input import ArrayInput
from ..arrays.storage import MAX_DEFLATE_RATIO, LoadedArray, StoredArray
from ..dataset import Dataset
from ..format import Format, Options
from ..gather import InputTable
from ..input import CLASS_COLUMN
from ..listing.files import Listing
from ..listing.splits import by_split, select_splits


def _find(listing: Listing, options: Options) -> list[str]:
    return [
        path for path in listing.with_suffix(".mat") if re.search(r"_32x32[^/]*$", path.lower())
    ]


def _open(listing: Listing, paths: list[str], options: Options) -> Dataset:
    splits = by_split(paths)
    chosen = select_splits(listing.source, paths, splits, options.split)
    table = InputTable([_Digits(File(listing.root / path), path, options) for path in chosen])
    return Dataset(listing.source, table, splits=list(splits), label_columns=CLASS_COLUMN)


def _load(file: AnyPath, name: str, shape: tuple[int, ...] | None = None) -> Array:
    from scipy.io import loadmat  # slow to import

    with file.open("rb") as opened:
        array: Array = loadmat(opened, variable_names=[name])[name]
    return array.reshape(shape or array.shape)


class _Digits(ArrayInput):
    axes, pixel_range, label_columns = "HWCN", BYTES, CLASS_COLUMN

    def find_frames(self) -> StoredArray:
        from scipy.io import whosmat

        with self.file.path.open("rb") as opened:
            shapes = {name: shape for name, shape, _ in whosmat(opened)}
        if not {"X", "y"} <= shapes.keys():
            raise ValueError("it lacks X or y")
        shape = (*shapes["X"], 1)[:4]  # MATLAB drops a last axis of one
        array = LoadedArray(shape, np.uint8, partial(_load, self.file.path, "X", shape))
        if max(map(math.prod, shapes.values())) > self.file.path.stat().st_size * MAX_DEFLATE_RATIO:
            raise array.unfilled()
        return array

    def find_labels(self) -> Arrays:
        digits = _load(self.file.path, "y").ravel()
        return {"labels": np.where(digits == 10, 0, digits)}


SVHN = Format("svhn", "SVHN's *_32x32.mat", _find, _open, is_distinct=True)
