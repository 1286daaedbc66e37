"""`preprocess` as torch's tracers see it."""

from typing import Any

import numpy as np
import torch

from ..common.tensors import Images, PerChannel, as_tensor
from . import checks
from .backends import resolve_backend, triton_problem
from .call import PerImage
from .direct import run_directly
from .memory import result_layout

_ARRAYS = torch.Tensor, np.ndarray, np.generic


def run_traced(
    images: Images,
    mean: PerChannel,
    std: PerChannel,
    max_value: float | None,
    fill: PerChannel | str,
    boxes: PerImage | None,
    shifts: PerImage | None,
    flips: PerImage | None,
    dtype: torch.dtype,
    channels_last: bool,
    backend: str,
    out: torch.Tensor | None,
) -> torch.Tensor:
    images = as_tensor(images).detach()
    checks.check_images(images, stated=max_value is not None)
    max_value = 255.0 if max_value is None else max_value
    colour = None if isinstance(fill, str) and fill == "mean" else fill
    per_image = [
        None if values is None else _moved(as_tensor(values), images.device)
        for values in (boxes, shifts, flips)
    ]
    # The Triton kernel takes its constants as arguments, so they must be known while compiling.
    known = not any(isinstance(values, _ARRAYS) for values in (mean, std, colour))
    visible = known and images.dtype == torch.uint8 and _runs_triton(backend, str(images.device))
    convert = _floats if visible else _float64
    constants = convert(mean), convert(std), max_value, None if colour is None else convert(colour)
    arguments = images, *constants, *per_image, dtype, channels_last
    result: torch.Tensor = (
        torch.ops.pylatent.preprocess_triton(*arguments)
        if visible
        else torch.ops.pylatent.preprocess(*arguments, backend)
    )
    if out is None:
        return result
    checks.check_out(out, images, dtype, images.device, channels_last)
    return out.copy_(result)


def _moved(tensor: torch.Tensor, device: torch.device) -> Any:
    if tensor.device.type == "cpu" and device.type == "cuda":
        return torch.ops.pylatent.upload(tensor, device)  # a compiled .to() makes the host wait
    return tensor.to(device)


def _runs_triton(backend: str, device_name: str) -> bool:
    device = torch.device(device_name)
    return (
        device.type == "cuda"
        and resolve_backend(backend, device) == "triton"
        and not triton_problem()
    )


# What torch.compiler.assume_constant_result does, without the seconds it takes to import dynamo.
_runs_triton._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _floats(values: Any) -> Any:
    return list(values) if isinstance(values, (list, tuple)) else [values]


def _float64(values: Any) -> Any:
    return torch.as_tensor(values, dtype=torch.float64, device="cpu").detach()


@torch.library.custom_op("pylatent::preprocess", mutates_args=())
def _operator(
    images: torch.Tensor,
    mean: torch.Tensor,
    std: torch.Tensor,
    max_value: float,
    fill: torch.Tensor | None,
    boxes: torch.Tensor | None,
    shifts: torch.Tensor | None,
    flips: torch.Tensor | None,
    dtype: torch.dtype,
    channels_last: bool,
    backend: str,
) -> torch.Tensor:
    checks.check_output_format(dtype)
    colour = "mean" if fill is None else fill
    return run_directly(
        images, mean, std, max_value, colour, boxes, shifts, flips, dtype, channels_last, backend
    )


@_operator.register_fake
def _operator_result(images: torch.Tensor, *arguments: Any) -> torch.Tensor:
    *_, dtype, channels_last, _backend = arguments
    return images.new_empty_strided(*result_layout(images, channels_last), dtype=dtype)


torch.library.custom_op("pylatent::upload", checks.upload, mutates_args=()).register_fake(
    lambda tensor, device: tensor.new_empty(tensor.shape, device=device)
)
