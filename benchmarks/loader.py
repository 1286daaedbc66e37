"""`Loader` against its peers: a shuffled pass over CIFAR-shaped data in memory, with a padded crop,
a mirror, cutout and normalisation, to float32 NCHW. A slow peer's pass covers part of the data.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import pad
from torch.utils.data import DataLoader, Dataset, RandomSampler

import pylatent

from .harness.contest import (
    KORNIA,
    TORCHVISION,
    Contest,
    Scaled,
    contender_of,
    not_installed,
    tuned_contest,
)

MEAN, STD = [0.4914, 0.4822, 0.4465], [0.247, 0.243, 0.261]
OFFSET = torch.tensor(MEAN).view(3, 1, 1) * 255
GAIN = 1 / (torch.tensor(STD).view(3, 1, 1) * 255)
BATCH, SIDE, PADDING, CUTOUT = 256, 32, 4, 16
# As the peers' erasing states it. Their box always lies inside the image, so ours does too.
SQUARE: dict[str, Any] = {"p": 1.0, "scale": ((CUTOUT / SIDE) ** 2,) * 2, "ratio": (1.0, 1.0)}

# Images with their row numbers, which stand for labels.
Batches = Iterable[tuple[torch.Tensor, torch.Tensor]]


class PerSample(Dataset[tuple[torch.Tensor, int]]):
    """As torchvision's own CIFAR10 with its first transforms, or its second on tensors."""

    def __init__(self, images: torch.Tensor, with_pillow: bool) -> None:
        from torchvision import transforms
        from torchvision.transforms import v2

        self.images = images.numpy() if with_pillow else images.permute(0, 3, 1, 2).contiguous()
        api = transforms if with_pillow else v2
        erase = api.RandomErasing(**SQUARE, inplace=True)
        steps = [api.RandomCrop(SIDE, PADDING), api.RandomHorizontalFlip()]
        if with_pillow:
            steps = [Image.fromarray, *steps, api.ToTensor(), erase]
        else:
            steps += [erase, api.ToDtype(torch.float32, scale=True)]
        self.transform = api.Compose([*steps, api.Normalize(MEAN, STD, inplace=True)])

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        return self.transform(self.images[row]), row


def with_kornia(planes: torch.Tensor, count: int, crop: str) -> Batches:
    from kornia import augmentation

    steps = torch.nn.Sequential(
        augmentation.RandomCrop((SIDE, SIDE), PADDING, cropping_mode=crop, resample="nearest"),
        augmentation.RandomHorizontalFlip(),
        augmentation.RandomErasing(**SQUARE),
        augmentation.Normalize(OFFSET.flatten(), 1 / GAIN.flatten()),
    )
    for rows in torch.randperm(len(planes))[:count].split(BATCH):
        yield steps(planes.index_select(0, rows).float()), rows


def hand_batched(planes: torch.Tensor, count: int) -> Batches:
    """Augment bytes in plain torch. Each crop is one lookup in a view of all possible crops."""
    positions = torch.arange(SIDE)
    for rows in torch.randperm(len(planes))[:count].split(BATCH):
        size = len(rows)
        dy, dx = torch.randint(2 * PADDING + 1, (2, size))
        padded = pad(planes.index_select(0, rows), (PADDING,) * 4)
        x = padded.unfold(2, SIDE, 1).unfold(3, SIDE, 1)[torch.arange(size), :, dy, dx]
        flipped = (torch.rand(size) < 0.5).nonzero()[:, 0]
        x.index_copy_(0, flipped, x.index_select(0, flipped).flip(3))
        offsets = positions - torch.randint(SIDE - CUTOUT + 1, (2, size, 1, 1))
        down, across = ((offsets < 0) | (offsets >= CUTOUT)).to(torch.uint8)
        x.mul_(down[..., None] | across[:, :, None])
        yield x.float().sub_(OFFSET).mul_(GAIN), rows


def check(batches: Batches, images: torch.Tensor, count: int) -> None:
    """Find the crop, mirror and box that give each image, as random results cannot be compared."""
    passed = iter(batches)
    x, rows = next(passed)
    seen = torch.cat([rows, *(later for _, later in passed)])
    assert len(seen) == len(seen.unique()) == count
    assert (x.dtype, x.shape[1:], x.is_contiguous()) == (torch.float32, (3, SIDE, SIDE), True)
    found = set()
    for result, row in zip(x[:32], rows, strict=False):
        pixels = (result / GAIN + OFFSET).round()
        torch.testing.assert_close(result, (pixels - OFFSET) * GAIN, atol=1e-4, rtol=0)
        padded = pad(images[row].permute(2, 0, 1), (PADDING,) * 4)
        crops = padded.unfold(1, SIDE, 1).unfold(2, SIDE, 1).flatten(1, 2).transpose(0, 1)
        wrong = (torch.cat([crops, crops.flip(3)]) != pixels).any(1)
        best = int(wrong.sum((1, 2)).argmin())
        found.add(divmod(best, len(crops)))
        assert not pixels[:, wrong[best]].any()
        assert all(CUTOUT - PADDING <= wrong[best].any(axis).sum() <= CUTOUT for axis in (0, 1))
    assert {flip for flip, _ in found} == {0, 1}
    assert len(found) > 8


def epoch(rounds: int, quick: bool = False) -> Contest:
    total, part = (1024, 256) if quick else (50_000, 4096)
    images = torch.randint(1, 256, (total, SIDE, SIDE, 3), dtype=torch.uint8)
    planes = images.permute(0, 3, 1, 2).contiguous()
    transform = pylatent.Preprocess(MEAN, STD, CUTOUT, PADDING, True, cutout_inside=True)
    data = pylatent.open_dataset(images.numpy(), labels=np.arange(total))
    counts = {"pylatent": total, "eager torch": 4 * part, KORNIA: part, TORCHVISION: part}
    ways: dict[str, Callable[[], Batches]] = {
        "pylatent": pylatent.Loader(data, BATCH, transform, True, rank=0, world_size=1).__iter__,
        "eager torch": partial(hand_batched, planes, counts["eager torch"]),
    }
    absent = not_installed([KORNIA, TORCHVISION])
    if KORNIA not in absent:
        for crop in "slice", "resample":
            ways[f"{KORNIA}: {crop}"] = partial(with_kornia, planes, part, crop)
    if TORCHVISION not in absent:
        ways |= _data_loaders(images, part, [0] if quick else [0, torch.get_num_threads()])
    for name, way in ways.items():
        check(way(), images, counts[contender_of(name)])

    passes = {
        name: Scaled(partial(_run, way), total / counts[contender_of(name)])
        for name, way in ways.items()
    }
    return tuned_contest(passes, total, rounds, absent)


def _data_loaders(
    images: torch.Tensor, count: int, worker_counts: list[int]
) -> Iterator[tuple[str, Callable[[], Batches]]]:
    kinds = {"v1 on Pillow": PerSample(images, True), "tensors": PerSample(images, False)}
    for (kind, samples), workers in product(kinds.items(), worker_counts):
        sampler = RandomSampler(samples, num_samples=count)
        loader = DataLoader(
            samples, BATCH, sampler=sampler, num_workers=workers, persistent_workers=workers > 0
        )
        yield f"{TORCHVISION}: {kind}, {workers} workers", loader.__iter__


def _run(way: Callable[[], Batches]) -> None:
    deque(way(), maxlen=0)
