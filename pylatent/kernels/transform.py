"""`Preprocess`: the fused operation and its draws as a module."""

from typing import Literal

import numpy as np
import torch

from ..common.tensors import Images, PerChannel
from .checks import check_images, check_output_format
from .constants import channel_constants, plain
from .draws import Augmentation, Draws, Ids, draw, id_numbers
from .operation import preprocess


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
        self.mean, self.std, self.fill = plain(mean), plain(std), plain(fill)
        self.max_value = max_value
        self.augmentation = Augmentation(cutout, cutout_prob, cutout_inside, crop_padding)
        self.mirror = mirror
        self.seed = seed
        self.dtype = dtype
        self.channels_last = memory_format == torch.channels_last
        self.backend = backend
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
        """With `ids` and `epoch` the draws depend on nothing else; without, on torch's seed."""
        if (ids is None) != (epoch is None):
            raise TypeError("Preprocess: give both ids and epoch, or neither")
        if not any(self.augments):
            return self._apply_draws(images, None, out)
        check_images(images, "Preprocess", stated=self.max_value is not None)
        count = images.shape[0] if images.ndim == 4 else 1
        numbers = torch.randint(2**62, (count,), device="cpu") if ids is None else id_numbers(ids)
        if numbers.numel() != count:
            raise ValueError(f"Preprocess: got {numbers.numel()} ids for {count} images")
        height, width = images.shape[-3:-1]
        draws = draw(numbers, height, width, epoch, self.seed, self.augmentation)
        return self._apply_draws(images, draws, out)

    @property
    def augments(self) -> tuple[bool, bool, bool]:
        """Whether boxes, shifts and flips apply."""
        cutout, _, _, crop_padding = self.augmentation
        return (cutout > 0, crop_padding > 0, self.mirror) if self.training else (False,) * 3

    def _apply_draws(
        self, images: Images, draws: Draws | None, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        boxes, shifts, flips = (None, None, None) if draws is None else draws
        return preprocess(
            images,
            self.mean,
            self.std,
            self.max_value,
            boxes if self.augmentation.cutout else None,
            self.fill,
            shifts if self.augmentation.crop_padding else None,
            flips if self.mirror else None,
            self.dtype,
            torch.channels_last if self.channels_last else torch.contiguous_format,
            out,
            self.backend,
        )

    def extra_repr(self) -> str:
        return f"mean={self.mean}, std={self.std}, mirror={self.mirror}, {self.augmentation}"
