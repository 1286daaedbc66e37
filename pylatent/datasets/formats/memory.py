"""An array or tensor in memory."""

import copy
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from ...common.rows import Array, Arrays
from ...images.fit import Fitting, Frames
from ...images.pixels import as_nhwc
from ...io.files import File, Stamp
from ..arrays.input import ArrayInput
from ..arrays.storage import HeldArray, StoredArray
from ..cache import Cache
from ..dataset import Dataset
from ..format import Options
from ..gather import InputTable, decode_chunk
from ..input import Chunk

NAME = "array"  # of the format, and in place of a path in ids and errors


def open_array(images: Any, labels: Any, options: Options) -> Dataset:
    """Return an array or tensor as a dataset, without copying it."""
    held = _Held(_as_numpy(images), None if labels is None else _as_numpy(labels), options)
    dataset = _Held.infer_dataset(None, [held])
    held.columns(np.arange(0))  # a wrong number of labels is best reported now
    return replace(_HeldDataset(**vars(dataset)), format=NAME)


def _as_numpy(values: Any) -> Array:
    if isinstance(values, torch.Tensor):
        values = values.float() if values.dtype == torch.bfloat16 else values
        return values.numpy(force=True)  # type: ignore[no-any-return]
    return np.asarray(values)


class _NoFile(File):
    is_missing = False

    def pinned(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return self.wrap_errors()


class _Held(ArrayInput):
    def __init__(self, images: Array, labels: Array | None, options: Options) -> None:
        super().__init__(_NoFile(Path(NAME)), NAME, options)
        self._images, self._given_labels = images, labels

    def find_frames(self) -> StoredArray:
        return HeldArray(self._images)

    def find_labels(self) -> Arrays:
        return {} if self._given_labels is None else {"labels": self._given_labels}

    @property
    def values(self) -> Array:
        return as_nhwc(self._images, self.header.axes)

    def _random_access(self, cache: Cache) -> Frames:
        return self.values

    def stamp(self) -> Stamp:
        return Stamp(self._images.nbytes, self.content_hash() % 2**63, ctime_inode=1)

    def content_hash(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        values, step = self.values, self._chunk_rows
        digest = xxhash.xxh3_64(f"{values.dtype} {values.shape}".encode())
        for start in range(0, self.rows, step):
            digest.update(np.ascontiguousarray(values[start : start + step]).data)
        for labels in self._labels.values():
            digest.update(labels.tobytes())
        return int.from_bytes(digest.digest(), signed=True)


class _HeldDataset(Dataset):
    def in_memory(self) -> Dataset:
        """Return it with `frames`, which is a view of the user's array if nothing is converted."""
        (held,) = self.table.inputs
        if self.selection is not None or self.memory is not None or not isinstance(held, _Held):
            return super().in_memory()
        with held.file.wrap_errors():
            pixels = held.header.pixels.convert(held.values)
        whole = Chunk(np.arange(held.rows), pixels, self.max_value)
        return replace(self, memory=decode_chunk(held, whole, self.fitting).frames)

    def fitted_to(self, rule: Fitting) -> Dataset:
        """Return it fitted, and to be hashed again: the user may have changed the array."""
        held = copy.copy(self.table.inputs[0])
        vars(held).pop("_hash", None)
        return replace(super().fitted_to(rule), table=InputTable([held]))
