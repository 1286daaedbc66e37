"""What all models share: bytes in, named latents out."""

import math
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import numpy.typing as npt
import torch

from ..common.tensors import CPU, Images, as_tensor
from ..common.threads import serial_if_forked
from ..errors import PylatentError, cause
from ..images.fit import Fitting, Size
from ..kernels.checks import check_images
from .inference.cache import encode_batch
from .inference.copies import in_eval_mode, shallow_copy
from .inference.identity import weights_hash
from .inference.precision import precision_context
from .inference.prepare import Function, Latents
from .inputs import InputSpec

State = Mapping[str, torch.Tensor]


class Decoding(NamedTuple):
    """A decoder as an exporter needs it."""

    field: str  # the encoder's output that it takes
    function: Function
    network: torch.nn.Module  # which holds the function's weights


class Model(torch.nn.Module):
    """An encoder that states its input. `forward` takes scaled NCHW and returns named latents."""

    architecture: ClassVar[str] = "module"
    input: InputSpec
    file: Path | None = None  # the checkpoint, if it came from one
    member: str | None = None  # the network in that file, if its name chose one
    notes: tuple[str, ...] = ()  # for a summary: what was chosen in loading it, or is doubtful
    frozen: bool = False
    capturable: bool = True  # whether a CUDA graph can replay `forward`
    stock_layers: str | None = None  # its repr when built, where `architecture` says what they are

    @classmethod
    def sized_for(cls, state: State) -> Self:
        """A model with the sizes that `state` has. KeyError or IndexError if it shows none."""
        raise NotImplementedError

    def decoder_layers(self) -> list[torch.nn.Module]:
        """Those that `forward` never runs."""
        return []

    def graph_functions(self) -> tuple[Function, Decoding | None]:
        """The encoder and the decoder, free of anything that an exporter could not trace."""
        return self.__call__, None

    def latent_bounds(self, field: str) -> tuple[float, float]:
        """No image gives a value outside these."""
        return -math.inf, math.inf

    @property
    def device(self) -> torch.device:
        return next((x.device for x in chain(self.parameters(), self.buffers())), CPU)

    @property
    def dtype(self) -> torch.dtype:
        tensors = chain(self.parameters(), self.buffers())
        return next((x.dtype for x in tensors if x.is_floating_point()), torch.float32)

    def batch_size_on(self, device: torch.device) -> int:
        """Few enough frames for a CPU's cache to hold their activations; enough to fill a GPU."""
        return self._frames_in(1 << 18 if device.type == "cpu" else 1 << 22)

    def _frames_in(self, pixels: int) -> int:
        return min(max(pixels // (self.input.height * self.input.width), 1), 1024)

    def fitted(
        self, size: Size | None = None, fit: str | None = None, channel_order: str | None = None
    ) -> Self:
        """The same weights, with another rule for input. `size` is a side or (height, width)."""
        rule = self.input.fitting.overridden(size=size, fit=fit, channel_order=channel_order)
        return self.with_fitting(rule)

    def with_fitting(self, fitting: Fitting) -> Self:
        """Return a model of the same weights that fits its input by `fitting`."""
        twin = shallow_copy(self)
        twin.input = self.input.with_fitting(fitting)
        if twin.input.shape != self.input.shape and (reason := twin.size_problem()):
            raise PylatentError(
                f"`size='{twin.input.height}x{twin.input.width}'`: does not suit this "
                f"{self.architecture} model ({reason}). "
                f"Its own size is {self.input.height}x{self.input.width}."
            )
        return twin

    def size_problem(self) -> str | None:
        """Why the network cannot take the size that `input` states, if it cannot."""
        try:
            in_eval_mode(self).run_on_blanks()
        except Exception as error:  # a user's forward may raise anything
            return cause(error)
        return None

    def run_on_blanks(self) -> None:
        blank = torch.zeros((2, *self.input.shape), dtype=self.dtype, device=self.device)
        with serial_if_forked(), precision_context(self.device):
            self(blank.permute(0, 3, 1, 2).contiguous())

    def freeze(self) -> Self:
        """No gradients, and eval mode even when a parent module is put in training mode."""
        self.frozen = True
        return self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.frozen)

    def weights_hash(self) -> str:
        """Identifies the weights, whatever file or memory layout they came in."""
        return weights_hash(self)

    def recipe(self) -> dict[str, Any]:
        """Return what a store records of the model, besides `input`.

        Code is not part of it: a rerun notices other code by encoding stored rows again.
        """
        return {"architecture": self.architecture, "weights": self.weights_hash()}

    def encode(
        self, images: Images, *, max_value: float = 255.0, batch_size: int | None = None
    ) -> dict[str, torch.Tensor]:
        """Latents of uint8 (N, H, W, C) or (H, W, C) images, resized by the model's rule.

        No gradients are kept; to train, call the module on the result of `preprocess`.
        """
        return self._encode(images, max_value, batch_size, snapshot=True)

    def _encode(
        self, images: Images, max_value: float, batch_size: int | None, snapshot: bool
    ) -> Latents:
        check_images(images, "encode", max_value)
        if images.shape[-3:] != self.input.shape:
            self.input.fitting.check(images.shape)
        if batch_size is not None and batch_size < 1:
            raise ValueError(f"encode: batch_size must be at least 1, got {batch_size}")
        with serial_if_forked():
            if images.ndim == 4:
                return encode_batch(self, images, max_value, batch_size, snapshot)
            latents = encode_batch(self, images[None], max_value, batch_size, snapshot)
            return {name: values[0] for name, values in latents.items()}


class VAE(Model):
    """A model whose latents are `mu` and `logvar`, with a decoder."""

    latent_size: int

    def decoder_layers(self) -> list[torch.nn.Module]:
        return [layer for name, layer in self.named_children() if name in ("decoder", "h")]

    def batch_size_on(self, device: torch.device) -> int:
        return 96 if device.type == "cpu" else 1024  # the native encoder works in groups of 24

    def graph_functions(self) -> tuple[Function, Decoding | None]:
        return self.__call__, Decoding("mu", lambda z: {"images": self.logits(z).sigmoid()}, self)

    def size_problem(self) -> str | None:
        return "it takes one size only"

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
