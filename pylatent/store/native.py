"""Reading rows from local shards in one call of the extension."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..common.rows import Array
from .index import Index
from .tensors import entry_text

# Returns None for whatever is unusual, such as a slice, a row out of range or a missing shard.
Take = Callable[[Any], Array | None]
_INDEX_ARRAYS = (
    "piece_starts", "piece_shard", "piece_row_in_shard", "shard_name_bytes", "shard_name_offsets",
)  # fmt: skip


class NativeReader:
    """The shards of an index, each in the first of `folders` that has it."""

    def __init__(self, folders: Sequence[Path], index: Index) -> None:
        from .. import _cpu  # only now, since it may need the OpenMP library that torch brings

        self._new_column = _cpu.StoreColumn
        arrays = (index[name] for name in _INDEX_ARRAYS)
        self._files = _cpu.StoreFiles([os.fsencode(folder) for folder in folders], *arrays)

    def column(
        self,
        tensor: str,
        dtype: np.dtype[Any],
        row_shape: Sequence[int],
        item_dtype: np.dtype[Any] | None,
    ) -> Take:
        """Return the function that reads rows of a column, which is as in `access.Column`."""
        if dtype.hasobject:
            offsets = entry_text(f"{tensor}_offsets", np.dtype(np.int64), ())
            name = f"{tensor}_bytes" if item_dtype is None else f"{tensor}_values"
            items = entry_text(name, np.dtype(np.uint8 if item_dtype is None else item_dtype), ())
            return self._new_column(self._files, dtype, (), offsets, 8, items, item_dtype).take
        entry, size = entry_text(tensor, dtype, row_shape), dtype.itemsize * math.prod(row_shape)
        return self._new_column(self._files, dtype, row_shape, entry, size, None, None).take
