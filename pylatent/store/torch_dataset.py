"""A store as a torch Dataset: its rows, or runs of frames within an episode."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..common.rows import Array, Arrays, Int64s, Rows, row_numbers

Item = dict[str, Any]  # tensors, or for a column of text a string or a list of them
Readers = Mapping[str, Callable[[Rows], Array]]  # for each field, from rows to their values


class StoreRows(torch.utils.data.Dataset[Item]):
    """A Dataset whose item is a row's latents in float32, its labels, and if asked a fresh `z`."""

    def __init__(self, length: int, latents: Readers, labels: Readers, sample: bool) -> None:
        self._length, self._latents, self._labels, self.sample = length, latents, labels, sample

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, number: int) -> Item:
        """Read one item; or for a slice or list, a whole batch."""
        return self._read(number)

    def __getitems__(self, numbers: Sequence[int]) -> list[Item]:
        """Read the items of a DataLoader's batch in one go."""
        batch = self._read(numbers)
        columns = (
            values.unbind() if torch.is_tensor(values) else values for values in batch.values()
        )
        return [dict(zip(batch, item, strict=True)) for item in zip(*columns, strict=True)]

    def _read(self, rows: Rows, /) -> Item:
        item: Item = {}
        for name, read in self._latents.items():
            values = read(rows)
            if values.dtype.hasobject:
                values = np.array(values.tolist())
            item[name] = torch.from_numpy(values).float()
        if self.sample:  # torch's generator, unlike NumPy's, differs by worker and by epoch
            item["z"] = item["mu"] + torch.randn_like(item["mu"]) * (item["logvar"] / 2).exp()
        for name, read in self._labels.items():
            values = read(rows)
            item[name] = values.tolist() if values.dtype.hasobject else torch.from_numpy(values)
        return item


class StoreWindows(StoreRows):
    """A Dataset whose item is `length` frames of one episode, and the step taken from each.

    In every layout, `actions[t]` leads from frame t to t + 1, earns `rewards[t]`, and ends the
    episode if `dones[t]`. `starts` has each window's first row in the store.
    """

    def __init__(self, rows: StoreRows, length: int, starts: Int64s, steps: Arrays) -> None:
        super().__init__(len(starts), rows._latents, rows._labels, rows.sample)
        self.length, self.starts, self._steps = length, starts, steps

    def _read(self, windows: Rows, /) -> Item:
        rows = np.add.outer(self.starts[row_numbers(windows, len(self))], np.arange(self.length))
        steps = {name: torch.from_numpy(values[rows]) for name, values in self._steps.items()}
        return super()._read(rows) | steps
