"""Any nn.Module as a model."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from ...common.tensors import PerChannel
from ...errors import PylatentError
from ...images.fit import Size, parse_size
from ..base import InputSpec, Latents, Model
from ..inference.cache import encode_images


def wrap_module(
    module: nn.Module,
    size: Size,
    channels: int = 3,
    *,
    mean: PerChannel = 0.0,
    std: PerChannel = 1.0,
    fit: str = "squash",
    resize: str = "bilinear",
    crop_fraction: float = 1.0,
    channel_order: str = "rgb",
    fields: Sequence[str | None] | None = None,
    capturable: bool = False,
) -> Model:
    """Return a model that runs `module`, in eval mode, on (pixels / 255 - mean) / std as NCHW.

    The module is neither copied nor changed, so the model follows its training.

    Args:
        size, fit, resize, crop_fraction, channel_order: how images reach the module's size.
        fields: names for the tensors that it returns, with None for those to leave out; or the
            members of its dict to keep.
        capturable: whether a CUDA graph can replay it. It must never wait for the GPU.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"wrap_module: module must be an nn.Module, got {type(module).__name__}")
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise PylatentError("wrap_module: the module has lazy layers with no weights. Run it once.")
    height, width = parse_size(size)
    spec = InputSpec(
        height, width, channels, mean=cast(Any, mean), std=cast(Any, std),
        resize=resize, fit=fit, crop_fraction=crop_fraction, channel_order=channel_order,
    )  # fmt: skip
    model = WrappedModule(module, spec, fields)
    model.capturable = capturable
    if reason := model.size_problem(spec):
        raise PylatentError(
            f"wrap_module: the module fails on (N, {channels}, {height}, {width}) "
            f"({reason}). Check size, channels and fields."
        )
    _check_rows_are_independent(model)
    return model


def _check_rows_are_independent(model: "WrappedModule") -> None:
    frames = np.random.default_rng(0).integers(0, 256, (3, *model.input.shape), np.uint8)
    encode = partial(encode_images, model, max_value=255, batch_size=3, optimise=False)
    together = encode(frames)
    try:
        alone = encode(frames[:1])
    except (RuntimeError, ValueError, IndexError):
        alone = {}
    if not alone or any(alone[name].shape != x[:1].shape for name, x in together.items()):
        model.needs_pairs = True
        alone = encode(frames[:1])
    for name, values in together.items():
        wanted = values[:1].float()
        error = (alone[name].float() - wanted).norm()
        if error > 1e-3 * wanted.norm() and model.dtype.itemsize > 2:
            raise PylatentError(
                f"wrap_module: the module's output {name} is random, or depends on the rest of the "
                "batch, even in eval mode. Leave it out with `fields`, or change the module."
            )


class WrappedModule(Model):
    """A user's module, with names for its outputs."""

    needs_pairs = False  # where a `squeeze()` takes the batch axis off a single image

    def __init__(
        self, module: nn.Module, spec: InputSpec, fields: Sequence[str | None] | None
    ) -> None:
        super().__init__()
        self.module, self.input = module, spec
        self.fields = (fields,) if isinstance(fields, str) else tuple(fields or ())
        self.training = module.training

    def forward(self, x: torch.Tensor) -> Latents:
        """Run the module, and check that each output has a row for each image."""
        if self.needs_pairs and len(x) == 1:
            return {name: values[:1] for name, values in self.forward(torch.cat([x, x])).items()}
        # Contiguous, since a `view` in the module may rely on that.
        latents = self._named(self.module(x.contiguous()))
        if isinstance(x, torch.Tensor) and not torch.compiler.is_compiling():
            for name, values in latents.items():
                if not isinstance(values, torch.Tensor) or values.shape[:1] != x.shape[:1]:
                    raise ValueError(f"its output {name} is not a tensor with a row for each image")
        return latents

    def _named(self, output: Any) -> Latents:
        if hasattr(type(output), "_asdict") and not self.fields:
            output = output._asdict()
        if isinstance(output, Mapping):
            if missing := [name for name in self.fields if name not in output]:
                raise ValueError(f"it returns {', '.join(map(str, output))}, but not {missing[0]}")
            return {str(name): output[name] for name in self.fields or output}
        if not isinstance(output, tuple | list):
            output = (output,)
        numbered = [f"output{number}" for number in range(len(output))]
        names = self.fields or (["features"] if len(output) == 1 else numbered)
        kept = [name for name in names if name is not None]
        if len(output) != len(names) or not kept or len(set(kept)) < len(kept):
            raise ValueError(f"it returns {len(output)} values, which need a name or None each")
        return {name: x for name, x in zip(names, output, strict=True) if name is not None}

    def recipe(self) -> dict[str, Any]:
        """Add the module's class and the chosen fields."""
        return super().recipe() | {"class": type(self.module).__name__, "fields": list(self.fields)}
