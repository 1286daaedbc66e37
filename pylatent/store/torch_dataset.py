"""A store as a torch Dataset: its rows, or runs of frames within an episode."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from ..common.episodes import camera_field
from ..common.rows import Array, Arrays, Int64s, Rows, row_numbers
from ..errors import PylatentError
from .episodes import is_of_steps
from .scaling import Scaling
from .views import ViewPicker

Item = dict[str, Any]  # tensors, or for a column of text a string or a list of them
Readers = Mapping[str, Callable[[Rows], Array]]  # for each field, from rows to their values


@dataclass(frozen=True)
class Contents:
    """What an item holds."""

    latents: Readers
    labels: Readers
    sample: bool
    scaling: Scaling | None
    pick_view: ViewPicker | None
    cameras: Sequence[str]  # [""] unless there are several


class StoreRows(torch.utils.data.Dataset[Item]):
    """A Dataset whose item is a row's latents in float32, its labels, and if asked a fresh `z`."""

    def __init__(self, length: int, contents: Contents) -> None:
        self._length, self._contents, self.sample = length, contents, contents.sample

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, number: int) -> Item:
        """Read one item; or for a slice or list, a whole batch, which must be of one shape."""
        if self._differ_in_shape(columns := self._read(number)):
            _refuse_to_stack()
        return self._as_item(columns)

    def __getitems__(self, numbers: Sequence[int]) -> list[Item]:
        """Read the items of a DataLoader's batch in one go."""
        if self._differ_in_shape(read := self._read(numbers)):
            each = ({name: x[at, ...] for name, x in read.items()} for at in range(len(numbers)))
            return [_UnevenItem(self._as_item(columns)) for columns in each]
        batch = self._as_item(read)
        columns = (
            values.unbind() if torch.is_tensor(values) else values for values in batch.values()
        )
        return [dict(zip(batch, item, strict=True)) for item in zip(*columns, strict=True)]

    def _read(self, rows: Rows, /) -> Arrays:
        contents = self._contents
        columns = {name: read(rows) for name, read in contents.latents.items()}
        columns |= {name: read(rows) for name, read in contents.labels.items()}
        if contents.pick_view:
            return contents.pick_view(columns, row_numbers(rows, self._length))
        return columns

    def _differ_in_shape(self, columns: Arrays) -> bool:
        ragged = (columns[x] for x in self._contents.latents if columns[x].dtype.hasobject)
        return any(len({row.shape for row in values.flat}) > 1 for values in ragged)

    def _as_item(self, columns: Arrays) -> Item:
        item: Item = {}
        for name in self._contents.latents:
            if (values := columns[name]).dtype.hasobject:
                values = np.array(values.tolist())
            item[name] = torch.from_numpy(values).float()
        for camera in self._contents.cameras if self.sample or self._contents.scaling else ():
            z, logvar = item[camera_field(camera, "mu")], item.get(camera_field(camera, "logvar"))
            if self.sample and logvar is not None:
                # torch's generator, unlike NumPy's, differs by worker and by epoch.
                z = z + torch.randn_like(z) * (logvar / 2).exp()
            elif self.sample:
                z = z.clone()
            scaling = self._contents.scaling
            item[camera_field(camera, "z")] = scaling.apply(z) if scaling else z
        for name, values in columns.items():
            if name not in self._contents.latents:
                item[name] = values.tolist() if values.dtype.hasobject else torch.from_numpy(values)
        return item


class StoreWindows(StoreRows):
    """A Dataset whose item is `length` frames of one episode, and the step taken from each.

    In every layout, `actions[t]` leads from frame t to t + 1, earns `rewards[t]`, and ends the
    episode if `dones[t]`. With a `frame_skip` over 1, each of those has a further axis, for the
    steps between two frames. `starts` has each window's first row in the store.
    """

    def __init__(
        self, rows: StoreRows, length: int, frame_skip: int, starts: Int64s, arrays: Arrays
    ) -> None:
        super().__init__(len(starts), rows._contents)
        self.length, self.frame_skip, self.starts, self._arrays = length, frame_skip, starts, arrays

    def _read(self, windows: Rows, /) -> Arrays:
        starts, skip = self.starts[row_numbers(windows, len(self))], self.frame_skip
        rows = np.add.outer(starts, np.arange(self.length) * skip)
        steps = np.add.outer(rows, np.arange(skip)) if skip > 1 else rows
        return super()._read(rows) | {
            name: values[steps if is_of_steps(name) else rows]
            for name, values in self._arrays.items()
        }


class _UnevenItem(Item):
    """An item of a batch of several shapes, which only a user's own `collate_fn` can join."""


def _refuse_to_stack(*_: Any, **__: Any) -> NoReturn:
    raise PylatentError(
        "The rows of this batch differ in shape. Give the DataLoader a collate_fn of your own, or "
        "unless it reads windows, batch_sampler=store.batch_sampler(batch_size)."
    )


# In a worker, torch's own error would only say that a storage cannot be resized.
default_collate_fn_map[_UnevenItem] = _refuse_to_stack
