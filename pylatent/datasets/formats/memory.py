"""An array or tensor in memory."""

import copy
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from ...common.rows import Array, Arrays
from ...images.fit import Fitting
from ...images.pixels import as_nhwc
from ...io.files import Stamp
from ..arrays.input import ArrayInput, settle
from ..arrays.storage import HeldArray, StoredArray
from ..dataset import Dataset
from ..gather import Cache
from ..input import ReadRows
from ..options import Options
from ..views import InMemory


def open_array(images: Any, labels: Any, options: Options) -> Dataset:
    one = _Held(_as_numpy(images), None if labels is None else _as_numpy(labels), options)
    dataset = _HeldDataset(None, one.format, [one])
    vars(dataset).update(vars(settle(None, [one])))
    one.labels(0, 0)  # a wrong count is best told now
    return dataset


def _as_numpy(values: Any) -> Array:
    if isinstance(values, torch.Tensor):
        values = values.float() if values.dtype == torch.bfloat16 else values
        return values.numpy(force=True)  # type: ignore[no-any-return]
    return np.asarray(values)


class _Held(ArrayInput):
    format = "array"

    def __init__(self, images: Array, labels: Array | None, options: Options) -> None:
        super().__init__(Path(self.format), self.format, options)
        self._images, self._given_labels = images, labels

    def find_frames(self) -> StoredArray:
        return HeldArray(self._images)

    def find_labels(self) -> Arrays:
        return {} if self._given_labels is None else {"labels": self._given_labels}

    @property
    def values(self) -> Array:
        return as_nhwc(self._images, self._header.layout)

    def at_random(self, fitting: Fitting, cache: Cache) -> ReadRows:
        self.check(fitting)
        return lambda rows, _: self._frames(self.values[rows], fitting)

    @property
    def is_missing(self) -> bool:
        return False

    def watch(self) -> None:
        pass

    def stamp(self) -> Stamp:
        return Stamp(self._images.nbytes, self.content_hash() % 2**63, ctime_inode=1)

    def content_hash(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        values, step = self.values, self.frames_per_read
        digest = xxhash.xxh3_64(f"{values.dtype} {values.shape}".encode())
        for start in range(0, self.rows, step):
            digest.update(np.ascontiguousarray(values[start : start + step]).data)
        for labels in self._labels.values():
            digest.update(labels.tobytes())
        return int.from_bytes(digest.digest(), signed=True)


class _HeldDataset(Dataset):
    inputs: list[_Held]

    def in_memory(self) -> InMemory:
        one = self.inputs[0]
        one.check(self.fitting)
        return InMemory(self, one._frames(one.values, self.fitting))

    def fitted_to(self, wanted: Fitting) -> Dataset:
        """The array may have been changed since it was last hashed."""
        fitted, one = super().fitted_to(wanted), copy.copy(self.inputs[0])
        vars(one).pop("_hash", None)
        fitted.inputs = [one]
        return fitted
