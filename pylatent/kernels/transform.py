"""`Preprocess`: the fused operation and its draws as a module."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Literal

import numpy as np
import torch

from ..common.rows import Int64s
from ..common.tensors import Images, PerChannel
from .backends import BACKENDS, resolve_backend
from .call import Call
from .checks import check_images, check_output_format, checked_call
from .constants import channel_constants, hashable
from .draws import Augmentation, Ids, draw, id_numbers
from .memory import new_result, to_device
from .operation import preprocess

# In a loop, malloc hands even results of this size back to the system every few batches.
_RECYCLE_FROM = 1 << 20


class Preprocess(torch.nn.Module):
    """Normalise uint8 NHWC images and, in training mode, crop, mirror and cut out each one.

    `cutout` is the square's side and `crop_padding` the largest shift, in pixels. The other
    arguments are those of `preprocess` and `cutout_boxes`.
    """

    def __init__(
        self,
        mean: PerChannel = 0.0,
        std: PerChannel = 1.0,
        cutout: int = 0,
        crop_padding: int = 0,
        mirror: bool = False,
        *,
        cutout_prob: float = 1.0,
        cutout_inside: bool = False,
        fill: PerChannel | Literal["mean"] = 0,
        max_value: float | None = None,
        seed: int = 0,
        dtype: torch.dtype = torch.float32,
        memory_format: torch.memory_format = torch.contiguous_format,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        # Not buffers: .half() would round them, and every result with them.
        self.mean, self.std, self.fill = hashable(mean), hashable(std), hashable(fill)
        self.max_value = max_value
        self.augmentation = Augmentation(cutout, cutout_prob, cutout_inside, crop_padding)
        self.mirror, self.seed, self.dtype, self.backend = mirror, seed, dtype, backend
        self.channels_last = memory_format == torch.channels_last
        self.augmentation.check()
        check_output_format(dtype, memory_format)
        channels = max(np.size(values) for values in (self.mean, self.std, self.fill))
        channel_constants(
            mean, std, 255.0 if max_value is None else max_value, fill, (1, 1, channels)
        )

    def forward(
        self,
        images: Images,
        ids: Ids | None = None,
        epoch: int | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Transform a batch. The draws follow `ids` and `epoch` if given, or else torch's seed."""
        if (ids is None) != (epoch is None):
            raise TypeError("Preprocess: give both ids and epoch, or neither")
        boxes = shifts = flips = None
        if any(self._augments()):
            check_images(images, "Preprocess", allow_float=self.max_value is not None)
            count = images.shape[0] if images.ndim == 4 else 1
            keys = torch.randint(2**62, (count,), device="cpu") if ids is None else id_numbers(ids)
            if keys.numel() != count:
                raise ValueError(f"Preprocess: got {keys.numel()} ids for {count} images")
            boxes, shifts, flips = self._draw(keys, images.shape, epoch)
        memory_format = torch.channels_last if self.channels_last else torch.contiguous_format
        return preprocess(
            images, self.mean, self.std, self.max_value, boxes, self.fill, shifts, flips,
            self.dtype, memory_format, out, self.backend,
        )  # fmt: skip

    def for_epoch(
        self, batches: Iterable[torch.Tensor], ids: Sequence[Int64s], epoch: int
    ) -> Iterator[torch.Tensor]:
        """Yield `forward` of each batch and its ids, with the constants and draws made once.

        The batches must be uint8 (N, H, W, C) tensors of one image size, on one device.
        """
        batches, sizes = iter(batches), list(map(len, ids))
        if (first := next(batches, None)) is None:
            return
        check_images(first, "Preprocess")
        scaling = self.mean, self.std, self.max_value or 255.0, self.fill
        constants = checked_call(first, scaling, (None, None, None), False).constants
        frame_shape, device, channels_last = first.shape[-3:], first.device, self.channels_last
        run = BACKENDS[resolve_backend(self.backend, device)]
        draws = [
            [None] * len(ids) if values is None else to_device(values, device).split(sizes)
            for values in self._draw(id_numbers(np.concatenate(ids)), frame_shape, epoch)
        ]
        # Each batch empties the core's cache, so the Python between two is slow. Keep it short.
        steps = zip(chain([first], batches), sizes, *draws, strict=True)
        for images, size, boxes, shifts, flips in steps:
            expected = torch.uint8, (size, *frame_shape), device
            if (found := (images.dtype, images.shape, images.device)) != expected:
                raise ValueError(f"Preprocess: expected a batch of {expected}, got {found}")
            out = new_result(images, self.dtype, device, channels_last, _RECYCLE_FROM)
            run(Call(images, device, constants, boxes, shifts, flips, channels_last), out)
            yield out

    def _augments(self) -> tuple[bool, bool, bool]:
        """Return whether boxes, shifts and flips apply."""
        cutout, _, _, crop_padding = self.augmentation
        return (cutout > 0, crop_padding > 0, self.mirror) if self.training else (False,) * 3

    def _draw(
        self, ids: torch.Tensor, shape: Sequence[int], epoch: int | None
    ) -> list[torch.Tensor | None]:
        """Return boxes, shifts and flips, each None if it does not apply."""
        if not any(augments := self._augments()):
            return [None, None, None]
        draws = draw(ids, shape[-3], shape[-2], epoch, self.seed, self.augmentation)
        return [values if used else None for values, used in zip(draws, augments, strict=True)]

    def extra_repr(self) -> str:
        """Describe the settings, for `repr`."""
        return f"mean={self.mean}, std={self.std}, mirror={self.mirror}, {self.augmentation}"
