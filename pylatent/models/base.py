"""What all models share: bytes in, named latents out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import numpy.typing as npt
import torch
import xxhash

from ..kernels import preprocess
from ..kernels.checks import check_images
from ..kernels.job import Images, as_tensor
from ..kernels.threads import serial_if_forked
from .inputs import InputSpec
from .precision import arithmetic

State = Mapping[str, torch.Tensor]


class Model(torch.nn.Module):
    """An encoder that states its input. `forward` takes scaled NCHW and returns named latents."""

    architecture: ClassVar[str]
    input: InputSpec
    file: Path | None = None  # the checkpoint, if it came from one
    frozen: bool = False

    @classmethod
    def sized_for(cls, state: State) -> Self:
        """A model with the sizes that `state` has. KeyError or IndexError if it shows none."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def batch_size_on(self, device: torch.device) -> int:
        """Few enough frames for a CPU's cache to hold their activations; enough to fill a GPU."""
        return 64 if device.type == "cpu" else 1024

    def freeze(self) -> Self:
        """No gradients, and eval mode even when a parent module is put in training mode."""
        self.frozen = True
        return self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.frozen)

    def weights_hash(self) -> str:
        """Identifies the weights, whatever file or memory layout they came in."""
        digest = xxhash.xxh3_128()
        for key, tensor in sorted(self.state_dict().items()):
            digest.update(f"{key} {tensor.dtype} {tuple(tensor.shape)}".encode())
            digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy())
        return digest.hexdigest()

    def recipe(self) -> dict[str, Any]:
        """For a store: all but `input` that decides the latents, and what their user must know."""
        return {"architecture": self.architecture, "weights": self.weights_hash()}

    def encode(
        self, images: Images, *, max_value: float = 255.0, batch_size: int | None = None
    ) -> dict[str, torch.Tensor]:
        """Latents of uint8 (N, H, W, C) or (H, W, C) images, resized by the model's rule.

        No gradients are kept; to train, call the module on the result of `preprocess`.
        """
        check_images(images, "encode", max_value)
        self.input.fitting.check(images.shape)
        if images.ndim == 3:
            latents = self.encode(images[None], max_value=max_value)
            return {name: values[0] for name, values in latents.items()}
        step = self.batch_size_on(self.device) if batch_size is None else batch_size
        if step < 1:
            raise ValueError(f"encode: batch_size must be at least 1, got {batch_size}")
        with serial_if_forked(), arithmetic(self.device):
            parts = [
                self(self._scaled(images[start : start + step], max_value))
                for start in range(0, max(len(images), 1), step)
            ]
            return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def _scaled(self, images: Images, max_value: float) -> torch.Tensor:
        weight = next(self.parameters())
        if images.shape[1:] != self.input.shape or self.input.channel_order != "rgb":
            on_cpu = images.cpu() if torch.is_tensor(images) else images
            images = self.input.fitting.apply(np.asarray(on_cpu))
        if torch.is_tensor(images) or not weight.is_cpu:
            images = as_tensor(images).to(weight.device)
        spec = self.input
        return preprocess(
            images, spec.mean, spec.std, max_value, memory_format=torch.channels_last
        ).to(weight.dtype)


class VAE(Model):
    """A model whose latents are `mu` and `logvar`, with a decoder."""

    latent_size: int

    @serial_if_forked()
    def decode(self, z: torch.Tensor | npt.NDArray[np.floating]) -> torch.Tensor:
        """Images in [0, 1], (N, C, H, W) or (C, H, W), from (N, latent_size) or (latent_size,)."""
        z = as_tensor(z).to(next(self.parameters()))
        if z.ndim not in (1, 2) or z.shape[-1] != self.latent_size:
            raise ValueError(
                f"decode: z must have shape (N, {self.latent_size}), got {tuple(z.shape)}"
            )
        return self.logits(z).sigmoid() if z.ndim == 2 else self.decode(z[None])[0]

    def logits(self, z: torch.Tensor) -> torch.Tensor:
        """The decoder's output before its sigmoid."""
        raise NotImplementedError

    def reconstruct(self, images: Images, *, max_value: float = 255.0) -> torch.Tensor:
        """Decode the images' `mu`. Nothing is sampled."""
        return self.decode(self.encode(images, max_value=max_value)["mu"])
