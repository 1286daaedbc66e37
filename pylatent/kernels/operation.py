"""`preprocess`: run directly on a backend, or as a torch operator when it is being traced."""

from typing import Any, Literal

import numpy as np
import torch

from ..common.tensors import Images, PerChannel, as_tensor, is_traced
from .backends import BACKENDS, resolve_backend, triton_problem
from .backends.cpu import is_small_frame, run_on_frame
from .call import Call, Geometry, PerImage, Scaling
from .checks import check_disjoint, check_images, check_out, check_output_format, checked_call
from .memory import new_result, result_layout, upload

_ARRAYS = torch.Tensor, np.ndarray, np.generic


def preprocess(
    images: Images,
    mean: PerChannel = 0.0,
    std: PerChannel = 1.0,
    max_value: float | None = None,
    boxes: PerImage | None = None,
    fill: PerChannel | Literal["mean"] = 0,
    shifts: PerImage | None = None,
    flips: PerImage | None = None,
    dtype: torch.dtype = torch.float32,
    memory_format: torch.memory_format = torch.contiguous_format,
    out: torch.Tensor | None = None,
    backend: str = "auto",
) -> torch.Tensor:
    """Turn uint8 (N, H, W, C) or (H, W, C) into normalised (N, C, H, W) or (C, H, W), in one pass.

    Args:
        images: torch or NumPy, with any strides. A shape that looks channels-first raises,
            unless there is one mean for each channel.
        mean, std: a number, or one per channel. The result is (v / max_value - mean) / std.
        max_value: 255 unless given. With it given, float32 images are taken too.
        boxes: integer (N, 4) top, left, bottom, right; half-open and clipped. Set to `fill`.
        fill: a pixel value or colour, before normalising; "mean" gives zeros.
        shifts: integer (N, 2). Pixel (y, x) comes from (y + dy, x + dx), or is `fill` off the edge.
        flips: (N,) flags that mirror left to right. The order is shift, flip, box.
        out: a tensor to write into, of the result's shape, `dtype` and `memory_format`.
        backend: "auto", or the one to run: "reference", "cpu", "cuda" or "triton".
    """
    check_output_format(dtype, memory_format)
    channels_last, geometry = memory_format == torch.channels_last, (boxes, shifts, flips)
    scaling = mean, std, 255.0 if max_value is None else max_value, fill
    # An operator's dispatch costs more than a small frame does, so only tracers go through one.
    if not is_traced():
        is_plain = boxes is None and shifts is None and flips is None and out is None
        if is_plain and backend == "auto" and is_small_frame(images):
            return run_on_frame(images, scaling, dtype, channels_last)
        check_images(images, allow_float=max_value is not None)
        return _run(checked_call(images, scaling, geometry, channels_last), dtype, backend, out)
    images = as_tensor(images).detach()
    check_images(images, allow_float=max_value is not None)
    result = _run_operator(images, scaling, geometry, dtype, channels_last, backend)
    if out is None:
        return result
    check_out(out, images, dtype, images.device, channels_last)
    return out.copy_(result)


def _run(call: Call, dtype: torch.dtype, backend: str, out: torch.Tensor | None) -> torch.Tensor:
    images, device = call.images, call.device
    if images.itemsize != 1:
        if backend not in ("auto", "reference"):
            raise TypeError(f"preprocess: the {backend} backend takes uint8, not {images.dtype}")
        backend = "reference"
    if out is None:
        out = new_result(images, dtype, device, call.channels_last)
    else:
        check_out(out, images, dtype, device, call.channels_last)
        check_disjoint(out, images)
        torch.autograd.graph.increment_version(out)
    BACKENDS[resolve_backend(backend, device)](call, out)
    return out


def _run_operator(
    images: torch.Tensor,
    scaling: Scaling,
    geometry: Geometry,
    dtype: torch.dtype,
    channels_last: bool,
    backend: str,
) -> torch.Tensor:
    mean, std, max_value, fill = scaling
    colour = None if isinstance(fill, str) and fill == "mean" else fill
    moved = [None if part is None else _moved(as_tensor(part), images.device) for part in geometry]
    # The Triton kernel takes its constants as arguments, so they must be known while compiling.
    known = not any(isinstance(values, _ARRAYS) for values in (mean, std, colour))
    triton = known and images.dtype == torch.uint8 and _runs_triton(backend, str(images.device))
    convert = _floats if triton else _float64
    constants = convert(mean), convert(std), max_value, None if colour is None else convert(colour)
    arguments = images, *constants, *moved, dtype, channels_last
    result: torch.Tensor = (
        torch.ops.pylatent.preprocess_triton(*arguments)
        if triton
        else torch.ops.pylatent.preprocess(*arguments, backend)
    )
    return result


def _moved(tensor: torch.Tensor, device: torch.device) -> Any:
    if tensor.device.type == "cpu" and device.type == "cuda":
        return torch.ops.pylatent.upload(tensor, device)  # a compiled .to() makes the host wait
    return tensor.to(device)


def _runs_triton(backend: str, device_name: str) -> bool:
    device = torch.device(device_name)
    chosen = device.type == "cuda" and resolve_backend(backend, device) == "triton"
    return chosen and not triton_problem()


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
    check_output_format(dtype)
    check_images(images, allow_float=True)
    scaling = mean, std, max_value, "mean" if fill is None else fill
    call = checked_call(images, scaling, (boxes, shifts, flips), channels_last)
    return _run(call, dtype, backend, None)


@_operator.register_fake
def _operator_result(images: torch.Tensor, *arguments: Any) -> torch.Tensor:
    *_, dtype, channels_last, _backend = arguments
    return images.new_empty_strided(*result_layout(images, channels_last), dtype=dtype)


torch.library.custom_op("pylatent::upload", upload, mutates_args=()).register_fake(
    lambda tensor, device: tensor.new_empty(tensor.shape, device=device)
)
