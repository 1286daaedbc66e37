"""`Loader`: batches gathered as bytes, and transformed in one call."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import repeat
from operator import index
from typing import Any, TypeVar

import numpy as np
import torch

from ...common.ranks import training_rank
from ...common.rows import Int64s
from ...common.tensors import CPU
from ...images.crops import Crops
from ...kernels import Preprocess
from ...kernels.checks import per_channel_mean
from ...kernels.memory import to_device
from ..dataset import Dataset
from .cropping import crop_area, crop_ids
from .ebm import EbmRecipe
from .fetching import InMemoryImages, prefetch, prefetch_to_gpu

# Larger data is read a batch at a time, unless `in_memory` says otherwise.
MEMORY_BYTES = 4 << 30

Module = TypeVar("Module", bound=torch.nn.Module)


class Loader:
    """An iterable of (images, labels), or of an `EbmRecipe`'s triples. Each pass is a new epoch.

    Args:
        batch_size: for each rank.
        transform: a `Preprocess` (by default, scaling to [0, 1]), an `EbmRecipe`, or a function
            of the unscaled NHWC batch.
        train: shuffle and augment.
        random_resized_crop: in training, crop each original image as torchvision's transform of
            that name does. It is True, or the range of the crop's area, by default (0.08, 1).
        drop_last: leave out the rows that do not fill a batch on every rank.
        seed: with the epoch, it decides the order, the random resized crops, and the draws of a
            transform that has no seed.
        labels: one of `data.columns`. By default the classes, with -1 where there is none.
        rank, world_size: by default those of torch.distributed, or else of torchrun or Slurm.
        in_memory: whether to read all images once, now. By default, if they take 4 GiB or less.
    """

    def __init__(
        self,
        data: Dataset,
        batch_size: int = 256,
        transform: Preprocess | EbmRecipe | Callable[[torch.Tensor], Any] | None = None,
        train: bool = False,
        *,
        random_resized_crop: bool | Sequence[float] = False,
        drop_last: bool = False,
        device: str | torch.device = "cpu",
        seed: int = 0,
        labels: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        in_memory: bool | None = None,
    ) -> None:
        if not isinstance(data, Dataset):
            raise TypeError(f"Loader: data must come from open_dataset, got {type(data).__name__}")
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise ValueError(f"Loader: batch_size must be a positive integer, got {batch_size!r}")
        if (rank is None) != (world_size is None):
            raise TypeError("Loader: give both rank and world_size, or neither")
        if labels is not None and labels not in data.label_columns:
            known = ", ".join(data.label_columns) or "none"
            raise ValueError(f"Loader: the data has no labels named {labels!r}; it has {known}")
        if labels is not None and data.label_columns[labels].dtype == "str":
            raise ValueError(f"Loader: labels must be numbers, but {labels!r} is text")
        self.data, self.batch_size, self.train = data, batch_size, train
        self.transform = Preprocess() if transform is None else transform
        self.device, self.seed = torch.device(device), index(seed)
        self.epoch = 0  # of the next pass
        self._given_rank = None if rank is None or world_size is None else (rank, world_size)
        column = data.labels if labels in (None, "labels") else data.columns[labels]
        self._labels = np.broadcast_to(-1, len(data)) if column is None else column
        self.drop_last, self._area = drop_last, crop_area(random_resized_crop)
        self._memory = self._crop_ids = None
        if self._area and train:
            self._crop_ids, in_memory = crop_ids(data, in_memory), False
        if len(data) and (data.nbytes <= MEMORY_BYTES if in_memory is None else in_memory):
            self._memory = InMemoryImages(data.in_memory().frames)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch, as when resuming."""
        self.epoch = epoch

    def __len__(self) -> int:
        step = self.batch_size * self._rank()[1]
        return len(self.data) // step if self.drop_last else -(-len(self.data) // step)

    def __iter__(self) -> Iterator[Any]:
        self.epoch += 1
        return self._transformed(self.epoch - 1)

    def raw_batches(self, epoch: int) -> Iterator[tuple[Int64s, torch.Tensor]]:
        """Yield each batch's row numbers, and its unscaled NHWC images on the device."""
        batches = self._rows(epoch)
        return zip(batches, self._images(batches, epoch), strict=True)

    def _transformed(self, epoch: int) -> Iterator[Any]:
        transform, batches = self.transform, self._rows(epoch)
        if isinstance(transform, torch.nn.Module):
            transform = bind_transform(transform, self.data, self.train, self.seed)
        labels = (torch.from_numpy(self._labels[rows]) for rows in batches)
        images = self._images(batches, epoch)
        results: Iterator[Any]
        if isinstance(transform, EbmRecipe):
            return map(transform, images, labels, batches, repeat(epoch))
        if type(transform) is Preprocess and self._memory and self._memory.dtype == np.uint8:
            results = transform.for_epoch(images, batches, epoch)  # a subclass keeps its `forward`
        elif isinstance(transform, Preprocess):
            results = map(transform, images, batches, repeat(epoch))
        else:
            results = map(transform, images)
        if self.device != CPU:
            labels = (to_device(batch, self.device) for batch in labels)
        return zip(results, labels, strict=True)

    def _rows(self, epoch: int) -> list[Int64s]:
        order = np.arange(len(self.data))
        if self.train:
            np.random.default_rng([self.seed % 2**64, epoch]).shuffle(order)
        if self.drop_last:
            order = order[: len(self) * self.batch_size * self._rank()[1]]
        return rank_batches(order, self.batch_size, *self._rank(), pad=self.train)

    def _images(self, batches: list[Int64s], epoch: int) -> Iterator[torch.Tensor]:
        images: Iterator[torch.Tensor]
        images = map(self._memory.read if self._memory else partial(self._read, epoch), batches)
        if self.device.type == "cuda":
            return prefetch_to_gpu(images, self.device)
        if not self._memory:  # from memory, a thread would only take a core from the kernel
            images = prefetch(images)
        return images if self.device == CPU else (batch.to(self.device) for batch in images)

    def _read(self, epoch: int, rows: Int64s) -> torch.Tensor:
        if self._area and self._crop_ids is not None:
            crops = Crops.random(self._crop_ids[rows], self.seed, epoch, self._area)
            frames = self.data.read_cropped(rows, crops)
        else:
            frames = self.data[rows]
        return torch.from_numpy(np.require(frames, None, ["C", "W"]))

    def _rank(self) -> tuple[int, int]:
        rank, world_size = self._given_rank or training_rank()
        if not 0 <= rank < world_size:
            raise ValueError(f"Loader: there is no rank {rank} in a world of {world_size}")
        return rank, world_size


def rank_batches(order: Int64s, batch_size: int, rank: int, ranks: int, pad: bool) -> list[Int64s]:
    """Split one rank's share of `order` into batches.

    Every rank gets equally many, or the others would wait for it in a collective for ever. A rank
    with fewer rows than steps ends with an empty batch, or with `pad` repeats a row.
    """
    share = order[rank::ranks].copy()
    starts = range(0, -(-len(order) // ranks), batch_size)
    batches = [share[start : start + batch_size] for start in starts]
    if batches and not len(batches[-1]):
        if len(share) >= len(batches):
            batches[-2:] = np.array_split(batches[-2], 2)
        elif pad:
            batches[-1] = order[[rank % len(order)]]
    return batches


def bind_transform(transform: Module, data: Dataset, train: bool, seed: int) -> Module:
    """Return a copy of `transform` with this mode, this seed and the data's pixel range."""
    transform = copy.deepcopy(transform).train(train)
    is_recipe = isinstance(transform, EbmRecipe)  # whose scaling is always from the data's range
    for part in transform.modules():
        if isinstance(part, Preprocess):
            part.seed = part.seed or seed
            if len(data) and not data.is_encoded:
                part.mean = per_channel_mean(data.frame_shape, part.mean)
            white = part.max_value or 255
            if is_recipe or white == 255:
                part.max_value = data.max_value
                if white != data.max_value and not isinstance(part.fill, str):
                    part.fill = (np.asarray(part.fill) * data.max_value / white).tolist()
    return transform
