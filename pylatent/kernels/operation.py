"""`preprocess`: check once, then run a backend, directly or as a torch operator."""

from typing import Any, Literal, cast

import torch

from . import checks
from .backends import choose_backend
from .constants import channel_constants
from .job import Images, Job, PerChannel, PerImage, as_tensor
from .memory import new_result, result_layout

_CPU = torch.device("cpu")


def preprocess(
    images: Images,
    mean: PerChannel = 0.0,
    std: PerChannel = 1.0,
    max_value: float = 255.0,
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
        images: torch or NumPy, with any strides.
        mean, std: a number or one a channel. The result is (v / max_value - mean) / std.
        boxes: integer (N, 4) top, left, bottom, right; half-open and clipped. Set to `fill`.
        fill: a pixel value or colour, before normalising; "mean" gives zeros.
        shifts: integer (N, 2). Pixel (y, x) comes from (y + dy, x + dx), or is `fill` off the edge.
        flips: (N,) flags that mirror left to right. The order is shift, flip, box.
        out: a tensor to write into, of the result's shape, `dtype` and `memory_format`.
        backend: "auto", or the one to run: "reference", "cpu", or "cpu:avx2" and its like.
    """
    checks.check_output_format(dtype, memory_format)
    channels_last = memory_format == torch.channels_last
    # The operator's dispatch costs more than a small frame does, so only tracers go through it.
    if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):  # type: ignore[attr-defined, no-untyped-call]
        return _run(
            images, mean, std, max_value, fill, boxes, shifts, flips,
            dtype, channels_last, backend, out,
        )  # fmt: skip

    images = as_tensor(images)
    checks.check_images(images)
    result = _operator(
        images,
        _float64(mean),
        _float64(std),
        max_value,
        None if isinstance(fill, str) and fill == "mean" else _float64(fill),
        None if boxes is None else as_tensor(boxes),
        None if shifts is None else as_tensor(shifts),
        None if flips is None else as_tensor(flips),
        dtype,
        channels_last,
        backend,
    )
    if out is None:
        return cast(torch.Tensor, result)
    checks.check_out(out, images, dtype, images.device, channels_last)
    return out.copy_(result)


def _run(
    images: Images,
    mean: PerChannel,
    std: PerChannel,
    max_value: float,
    fill: PerChannel | str,
    boxes: PerImage | None,
    shifts: PerImage | None,
    flips: PerImage | None,
    dtype: torch.dtype,
    channels_last: bool,
    backend: str,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    checks.check_images(images)
    device = images.device if isinstance(images, torch.Tensor) else _CPU
    job = Job(
        images,
        channel_constants(mean, std, max_value, fill, images.shape),
        None if boxes is None else checks.per_image("boxes", boxes, images, (4,), device),
        None if shifts is None else checks.per_image("shifts", shifts, images, (2,), device),
        None if flips is None else checks.per_image("flips", flips, images, (), device),
        channels_last,
    )
    if out is None:
        out = new_result(images, dtype, device, channels_last)
    else:
        checks.check_out(out, images, dtype, device, channels_last)
        checks.check_disjoint(out, images)
        torch.autograd.graph.increment_version(out)
    choose_backend(backend, out)(job, out)
    return out


def _float64(values: object) -> torch.Tensor:
    return torch.as_tensor(values, dtype=torch.float64).detach()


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
    return _run(
        images, mean, std, max_value, colour, boxes, shifts, flips, dtype, channels_last, backend
    )


@_operator.register_fake
def _operator_result(images: torch.Tensor, *arguments: Any) -> torch.Tensor:
    *_, dtype, channels_last, _backend = arguments
    return images.new_empty_strided(*result_layout(images, channels_last), dtype=dtype)
