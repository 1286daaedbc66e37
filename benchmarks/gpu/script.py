"""The peer of `extract` on a GPU: a DataLoader script, as a careful user would write it."""

import copy
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from pylatent.models.base import InputSpec, Latents, Model

_TIMED_BATCHES = 2


class Jpegs(Dataset[torch.Tensor]):
    """Files as uint8 HWC, by the Pillow calls of torchvision's Resize and CenterCrop."""

    def __init__(self, files: Sequence[Path], spec: InputSpec) -> None:
        self.files, self.spec = files, spec

    def __getitem__(self, index: int) -> torch.Tensor:
        side = self.spec.height
        with Image.open(self.files[index]) as image:
            short = int(side / self.spec.crop_fraction)
            width, height = (int(short * length / min(image.size)) for length in image.size)
            resized = image.resize((width, height), Image.Resampling[self.spec.resize.upper()])
        left, top = round((width - side) / 2), round((height - side) / 2)
        return torch.from_numpy(np.array(resized.crop((left, top, left + side, top + side))))


class Network:
    """A model on the device, in one type and memory format, that takes batches of bytes."""

    def __init__(
        self, model: Model, device: torch.device, dtype: torch.dtype, channels_last: bool
    ) -> None:
        self.device, self.dtype, self.spec = device, dtype, model.input
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        module: Any = copy.deepcopy(model)
        self._module = module.to(device, dtype, memory_format=self.layout)
        self._mean, self._std = (
            torch.tensor(values, device=device).view(-1, 1, 1) * 255
            for values in (self.spec.mean, self.spec.std)
        )

    def __call__(self, pixels: torch.Tensor) -> Latents:
        x = (pixels.permute(0, 3, 1, 2) - self._mean).div_(self._std)
        latents: Latents = self._module(x.to(self.dtype).contiguous(memory_format=self.layout))
        return latents

    def noise(self, count: int) -> torch.Tensor:
        return torch.randint(256, (count, *self.spec.shape), dtype=torch.uint8, device=self.device)


class Tuned(NamedTuple):
    """The network in its faster memory format."""

    network: Network
    batch_size: int
    seconds: dict[str, float]  # that each memory format took on a batch


def tune(model: Model, device: torch.device, dtype: torch.dtype, batch_size: int) -> Tuned:
    """Time both memory formats, each after a batch in which cuDNN chooses its algorithms."""
    seconds, synchronize = {}, torch.get_device_module(device).synchronize
    for channels_last in False, True:
        network = Network(model, device, dtype, channels_last)
        pixels = network.noise(batch_size)
        network(pixels)
        synchronize(device)
        start = time.perf_counter()
        for _ in range(_TIMED_BATCHES):
            network(pixels)
        synchronize(device)
        seconds[network] = (time.perf_counter() - start) / _TIMED_BATCHES
    fastest = min(seconds, key=seconds.__getitem__)
    return Tuned(fastest, batch_size, {str(x.layout): spent for x, spent in seconds.items()})


class Script:
    """Building it is the set-up: the workers start, and memory for the latents is pinned."""

    def __init__(self, tuned: Tuned, files: Sequence[Path]) -> None:
        self._network, is_gpu = tuned.network, tuned.network.device.type == "cuda"
        self._streams = torch.get_device_module(tuned.network.device)
        self._uploads = self._streams.Stream()
        order = list(range(tuned.batch_size))  # one batch, until the workers have started
        self._loader = DataLoader(
            Jpegs(files, tuned.network.spec),
            tuned.batch_size,
            sampler=order,
            num_workers=torch.get_num_threads(),
            pin_memory=is_gpu,
            persistent_workers=True,
            multiprocessing_context="fork",
        )
        self._latents = {
            name: torch.empty(len(files), *values.shape[1:], pin_memory=is_gpu)
            for name, values in self._network(self._network.noise(tuned.batch_size)).items()
        }
        self._encode()
        order[:] = range(len(files))

    def run(self, out: Path) -> None:
        """Encode every file, and write an .npy for each field into the folder `out`."""
        self._encode()
        for name, values in self._latents.items():
            np.save(out / name, values.numpy())

    def _encode(self) -> None:
        """Upload on a stream of its own, and wait for the device only at the end."""
        device, streams, done = self._network.device, self._streams, 0
        uploads, compute = self._uploads, streams.current_stream()
        for batch in self._loader:
            with streams.stream(uploads):
                pixels = batch.to(device, non_blocking=True)
            compute.wait_stream(uploads)
            if pixels.is_cuda:
                pixels.record_stream(compute)
            for name, values in self._network(pixels).items():
                rows = self._latents[name][done : done + len(batch)]
                rows.copy_(values.float().contiguous(), non_blocking=True)
            done += len(batch)
        streams.synchronize(device)
