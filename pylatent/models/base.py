"""The base classes of all models: bytes in, named latents out."""

import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import numpy.typing as npt
import torch

from ..common.tensors import as_tensor
from ..common.threads import serial_if_forked
from ..errors import PylatentError, cause
from ..images.buckets import usual_step
from ..images.fit import Fitting, Size
from ..images.items import Item
from .inference.cache import encode_images, encode_items
from .inference.copies import in_eval_mode, shallow_copy
from .inference.encodable import Encodable, Function, Latents, NativeLayers, State
from .inference.identity import LIBRARIES, weights_hash
from .inputs import InputSpec
from .outputs import Fields, Outputs, chosen_fields

# With the classes below, these are all that the file of an architecture or a hub needs.
__all__ = ["LIBRARIES", "Function", "InputSpec", "Latents", "NativeLayers", "State"]

Floats = torch.Tensor | npt.NDArray[np.floating]
Device = str | torch.device


class Decoding(NamedTuple):
    """A decoder as an exporter needs it."""

    field: str  # the encoder's output that it takes
    function: Function
    network: torch.nn.Module  # which holds the function's weights


class Model(Encodable):
    """An encoder that states its input. `forward` takes scaled NCHW and returns named latents."""

    architecture: ClassVar[str] = "module"
    # Attributes that change the latents but not the weights. Stores and folders record them.
    option_names: ClassVar[tuple[str, ...]] = ()
    optional_fields: ClassVar[tuple[str, ...]] = ()  # which `forward` gives if `outputs` has them
    # Where most of its keys are another network's too, those that only its checkpoints have.
    telltale_keys: ClassVar[tuple[str, ...]] = ()
    # For a folder that disvae wrote or will read: its `model_type`, and its filter by `dataset`.
    disvae_type: ClassVar[str | None] = None
    disvae_filters: ClassVar[Mapping[str, str]] = {}

    file: Path | None = None  # the checkpoint, if it came from one
    member: str | None = None  # the network in that file, if its name chose one
    notes: tuple[str, ...] = ()  # for a summary: what was chosen in loading it, or is doubtful
    frozen: bool = False
    size_step: int = 1  # the side of its patches, if it has any
    records_crops: ClassVar[bool] = False  # whether a store keeps each row's size and crop
    capturable: bool = True  # whether to try replaying `forward` as a CUDA graph
    force_upcast: bool = False  # it is known to overflow in float16, so runs in float32 instead

    def encode(
        self,
        images: Item | Iterable[Item],
        *,
        max_value: float = 255.0,
        batch_size: int | None = None,
    ) -> Latents:
        """Return the latents of one image or of several, fitted by the model's rule.

        A batch is uint8 (N, H, W, C), or a list of images of any sizes. An image is a path, a
        file's bytes, a Pillow image or uint8 (H, W, C). No gradients are kept; to train, call the
        module on the result of `preprocess`.
        """
        if torch.is_tensor(images) or (
            isinstance(images, np.ndarray) and images.dtype.kind not in "UO"
        ):
            return encode_images(self, images, max_value, batch_size, optimise=True)
        return encode_items(self, images, max_value, batch_size)

    def fitted(
        self,
        size: Size | None = None,
        fit: str | None = None,
        channel_order: str | None = None,
        **options: Any,
    ) -> Self:
        """Return a model of the same weights with another rule. `size` is a side or (H, W).

        `options` are `open_dataset`'s others for fitting, such as `resize` or `bucket_step`.
        """
        options |= {"size": size, "fit": fit, "channel_order": channel_order}
        if fit == "buckets" and self.size_step > 1 and options.get("bucket_step") is None:
            options["bucket_step"] = self.input.bucket_step or usual_step(self.size_step)
        return self.with_fitting(self.input.fitting.overridden(**options))

    def with_fitting(self, fitting: Fitting) -> Self:
        """Return a model of the same weights that fits its input by `fitting`."""
        twin = shallow_copy(self)
        twin.input = spec = self.input.with_fitting(fitting)
        if spec.shape != self.input.shape and (reason := self.size_problem(spec)):
            raise PylatentError(
                f"`size='{spec.height}x{spec.width}'`: does not suit this {self.architecture} "
                f"model ({reason}). Its own size is {self.input.height}x{self.input.width}."
            )
        is_new = spec.fitting.buckets != self.input.fitting.buckets
        if is_new and (small := spec.small_bucket()) and (reason := self.size_problem(small)):
            raise PylatentError(
                f"`fit='buckets'`: gives sizes such as {small.height}x{small.width}, which do not "
                f"suit this {self.architecture} model ({reason}). Change `bucket_step` or `fit`."
            )
        return twin

    def with_outputs(self, fields: Fields | None = None, normalize: bool | None = None) -> Self:
        """Return a model of the same weights that gives only `fields`. None changes nothing.

        `normalize` scales each row to unit length, or each token of a row that has two axes.
        """
        kept, is_normalized = self.outputs
        twin = shallow_copy(self)
        if fields is not None:
            twin.outputs = Outputs()
            usual = tuple(twin.field_names())
            chosen = chosen_fields(fields, usual + self.optional_fields)
            kept = None if chosen == usual else chosen
        if normalize and isinstance(self, Autoencoder):
            raise PylatentError(
                f"`normalize`: is for embeddings, and this {self.architecture} model's latents "
                "could no longer be decoded. Leave it out."
            )
        if (
            outputs := Outputs(kept, is_normalized if normalize is None else bool(normalize))
        ) == self.outputs:
            return self
        twin.outputs = outputs
        return twin

    def field_names(self) -> list[str]:
        """Return the names of the latents that it usually gives."""
        return list(in_eval_mode(self).run_on_blanks(self.input))

    def size_problem(self, spec: InputSpec) -> str | None:
        """Say why the network cannot take input of that size, or return None if it can."""
        try:
            in_eval_mode(self).run_on_blanks(spec)
        except Exception as error:  # a user's forward may raise anything
            return cause(error)
        return None

    def freeze(self) -> Self:
        """Turn off gradients, and stay in eval mode even when a parent module is trained."""
        self.frozen = True
        return self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        """Set training mode, unless the model is frozen."""
        return super().train(mode and not self.frozen)

    def weights_hash(self) -> str:
        """Hash the weights, whatever file or memory layout they came in."""
        return weights_hash(self)

    def options(self) -> dict[str, Any]:
        """Return the attributes of `option_names`."""
        return {name: getattr(self, name) for name in self.option_names}

    def recipe(self) -> dict[str, Any]:
        """Return what a store records of the model, besides `input`.

        Code is not part of it: a rerun notices other code by encoding stored rows again.
        """
        identity = {"architecture": self.architecture, "weights": self.weights_hash()}
        return identity | self.options() | self.outputs.recipe()

    def export_functions(self) -> tuple[Function, Decoding | None]:
        """Return the encoder and the decoder, free of anything that an exporter cannot trace."""
        return self.__call__, None

    def latent_bounds(self, field: str) -> tuple[float, float]:
        """Return bounds on a field's values that hold for every image."""
        return -math.inf, math.inf

    @classmethod
    def completed(cls, state: State) -> State:
        """Add the weights that this architecture's checkpoints may leave out."""
        return state

    @classmethod
    def mistaken_file(cls, state: State) -> str | None:
        """Say what `state` is, if it is something that users mistake for this model."""
        return None

    def after_loading(self, file: Path) -> None:
        """Do what depends on the checkpoint that was just loaded, such as adding `notes`."""


class Autoencoder(Model):
    """A model whose `mu` decodes back to its input."""

    latent_shape: tuple[int | str, ...]  # of one image's `mu`; a name stands for any size

    def images_from(self, z: torch.Tensor) -> torch.Tensor:
        """Run the decoder on a batch, and give NCHW in [0, 1]."""
        raise NotImplementedError

    def decode(self, z: Floats) -> torch.Tensor:
        """Return images in [0, 1], NCHW or CHW, from a batch of unscaled latents or from one."""
        z, step = as_tensor(z).to(self.device, self.dtype), self.batch_size_on(self.device)
        return decode_in_batches(self.images_from, z, "z", self.latent_shape, step)

    def reconstruct(
        self, images: Item | Iterable[Item], *, max_value: float = 255.0
    ) -> torch.Tensor:
        """Decode the images' `mu`. Nothing is sampled."""
        model = self if "mu" in (self.outputs.fields or ["mu"]) else self.with_outputs("mu")
        return self.decode(model.encode(images, max_value=max_value)["mu"])

    def export_functions(self) -> tuple[Function, Decoding | None]:
        """Return `forward`, and a decoder from `mu` to `images`."""
        return self.__call__, Decoding("mu", lambda z: {"images": self.images_from(z)}, self)


class VAE(Autoencoder):
    """A VAE of square images, whose `mu` and `logvar` are vectors."""

    decoder_names: ClassVar[tuple[str, ...]] = ("decoder",)
    sizes: ClassVar[tuple[int, ...]] = (64,)  # the sides that it can be built for, ascending
    can_train: ClassVar[bool] = True  # whether `train` offers it as an `arch`

    def __init__(self, latent_size: int, channels: int, size: int) -> None:
        super().__init__()
        if size not in self.sizes:
            sizes = " or ".join(map(str, self.sizes))
            raise ValueError(f"{type(self).__name__}: size must be {sizes}, got {size}")
        self.input = InputSpec(size, size, channels)
        self.latent_size, self.latent_shape = latent_size, (latent_size,)

    def logits(self, z: torch.Tensor) -> torch.Tensor:
        """Run the decoder up to its sigmoid."""
        raise NotImplementedError

    def images_from(self, z: torch.Tensor) -> torch.Tensor:
        """Apply the sigmoid to `logits`."""
        return self.logits(z).sigmoid()

    def batch_size_on(self, device: torch.device) -> int:
        """Return the default batch size. On a CPU, `extract` doubles it for the native encoder."""
        return 192 if device.type == "cpu" else 1024

    def size_problem(self, spec: InputSpec) -> str | None:
        """Refuse every other size."""
        return "it takes one size only"


@serial_if_forked()
def decode_in_batches(
    decode: Callable[[torch.Tensor], torch.Tensor],
    z: torch.Tensor,
    name: str,
    shape: tuple[int | str, ...],
    batch_size: int,
) -> torch.Tensor:
    """Check that the argument `name` is one latent of `shape` or a batch of them, and decode it."""
    batch = z[None] if z.ndim == len(shape) else z
    if batch.ndim != len(shape) + 1 or any(
        isinstance(wanted, int) and found != wanted
        for found, wanted in zip(batch.shape[1:], shape, strict=True)
    ):
        sizes = ", ".join(map(str, shape))
        raise ValueError(f"decode: {name} must have shape (N, {sizes}), got {tuple(z.shape)}")
    decoded = torch.cat([decode(part) for part in batch.split(batch_size)])
    return decoded if batch is z else decoded[0]
