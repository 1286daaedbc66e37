"""Checking a call and running it on a backend."""

import torch

from ..common.tensors import CPU, Images, PerChannel
from . import checks
from .backends import BACKENDS, resolve_backend
from .call import PerImage
from .checks import check_channels_last
from .constants import channel_constants
from .memory import new_result


def run_directly(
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
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    checks.check_images(images, stated=max_value is not None)
    max_value = 255.0 if max_value is None else max_value
    if images.itemsize != 1:
        if backend not in ("auto", "reference"):
            raise TypeError(f"preprocess: the {backend} backend takes uint8, not {images.dtype}")
        backend = "reference"
    device = images.device if isinstance(images, torch.Tensor) else CPU
    shape = images.shape
    constants = channel_constants(mean, std, max_value, fill, shape)
    check_channels_last(shape, mean)
    job = checks.checked_job(images, constants, boxes, shifts, flips, channels_last, device)
    if out is None:
        out = new_result(images, dtype, device, channels_last)
    else:
        checks.check_out(out, images, dtype, device, channels_last)
        checks.check_disjoint(out, images)
        torch.autograd.graph.increment_version(out)
    BACKENDS[resolve_backend(backend, device)](job, out)
    return out
