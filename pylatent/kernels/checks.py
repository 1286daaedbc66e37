"""Argument checks. The kernels take raw addresses, so nothing unchecked may reach them."""

from collections.abc import Sequence

import numpy as np
import torch

from ..common.tensors import CPU, Images, PerChannel, as_tensor
from .call import OUTPUT_DTYPES, Call, Geometry, PerImage, Scaling, memory_layout
from .constants import channel_constants, hashable
from .memory import result_layout, upload

# The kernels count rows, and positions in a row, in 32 bits.
MAX_EXTENT = 2**30


def check_images(
    images: Images, caller: str = "preprocess", max_value: float = 255.0, allow_float: bool = False
) -> None:
    """Raise unless `images` is uint8 NHWC or HWC, or float32 with `allow_float` or a max of 1."""
    if isinstance(images, torch.Tensor):
        is_bytes = images.dtype is torch.uint8
        if images.layout is not torch.strided or images.is_nested:
            raise TypeError(f"{caller}: images must be a dense tensor, not a sparse or nested one")
    elif isinstance(images, np.ndarray):
        is_bytes = images.dtype == np.uint8
    else:
        raise TypeError(
            f"{caller}: images must be a torch tensor or a NumPy array, got {type(images).__name__}"
        )
    allow_float = allow_float or max_value == 1  # or scaled pixels would be divided by 255 again
    if not (is_bytes or (allow_float and images.dtype in (torch.float32, np.float32))):
        raise TypeError(
            f"{caller}: images must be uint8 (unscaled pixels), got {images.dtype}; "
            "for float32 in [0, 1], pass max_value=1"
        )
    shape = images.shape
    if len(shape) not in (3, 4) or shape[-1] == 0:
        raise ValueError(
            f"{caller}: images must have shape (N, H, W, C) or (H, W, C), got {tuple(shape)}"
        )
    if shape[-3] > MAX_EXTENT or shape[-2] * shape[-1] > MAX_EXTENT:
        raise ValueError(f"{caller}: H and W * C may be at most 2**30, got shape {tuple(shape)}")


def check_output_format(
    dtype: torch.dtype, memory_format: torch.memory_format = torch.contiguous_format
) -> None:
    """Raise unless the kernels can write this dtype and memory format."""
    if dtype not in OUTPUT_DTYPES:
        raise TypeError(f"preprocess: dtype must be one of {OUTPUT_DTYPES}, got {dtype!r}")
    if memory_format not in (torch.contiguous_format, torch.channels_last):
        raise ValueError(
            "preprocess: memory_format must be torch.contiguous_format or torch.channels_last, "
            f"got {memory_format!r}"
        )


def checked_call(images: Images, scaling: Scaling, geometry: Geometry, channels_last: bool) -> Call:
    """Check the remaining arguments against images that have passed `check_images`."""
    mean, std, max_value, fill = scaling
    boxes, shifts, flips = geometry
    shape, device = images.shape, images.device if isinstance(images, torch.Tensor) else CPU
    constants = channel_constants(mean, std, max_value, fill, shape)
    if _looks_channels_first(shape) and np.size(hashable(mean)) != shape[-1]:
        raise ValueError(
            f"preprocess: images of shape {tuple(shape)} look channels-first, but the layout must "
            "be (N, H, W, C) or (H, W, C). Pass images.movedim(-3, -1), or np.moveaxis(images, "
            f"-3, -1). If they do have {shape[-1]} channels, give one mean for each"
        )
    boxes = None if boxes is None else _per_image("boxes", boxes, images, (4,), device)
    shifts = None if shifts is None else _per_image("shifts", shifts, images, (2,), device)
    flips = None if flips is None else _per_image("flips", flips, images, (), device)
    return Call(images, device, constants, boxes, shifts, flips, channels_last)


def _per_image(
    name: str, values: PerImage, images: Images, width: Sequence[int], device: torch.device
) -> torch.Tensor:
    """Return one int64 row of shape `width` per image or, with no width, one bool."""
    tensor = as_tensor(values)
    if (tensor.is_floating_point() or tensor.is_complex()) and tensor.numel():
        raise TypeError(f"preprocess: {name} must be integers or booleans, got {tensor.dtype}")
    single = images.ndim == 3
    wanted = (1 if single else images.shape[0], *width)
    if tensor.shape != wanted and not (single and tensor.shape == width):
        raise ValueError(
            f"preprocess: {name} must have shape {wanted} for images of shape "
            f"{tuple(images.shape)}, got {tuple(tensor.shape)}"
        )
    dtype = torch.int64 if width else torch.bool
    if device != CPU and tensor.is_cpu and device.type == "cuda":
        return upload(tensor.to(dtype), device)
    if tensor.dtype is not dtype or tensor.device != device:
        tensor = tensor.to(device, dtype)
    return tensor.contiguous()


def check_out(
    out: torch.Tensor, images: Images, dtype: torch.dtype, device: torch.device, channels_last: bool
) -> None:
    """Raise unless `out` has the result's dtype, shape, device and memory format."""
    if not isinstance(out, torch.Tensor) or out.layout is not torch.strided:
        raise TypeError(f"preprocess: out must be a dense torch tensor, got {type(out).__name__}")
    if out.dtype is not dtype:
        raise TypeError(f"preprocess: out is {out.dtype}, but dtype is {dtype}; make them agree")
    shape, _ = result_layout(images, channels_last)
    if out.shape != shape:
        raise ValueError(f"preprocess: out must have shape {shape}, got {tuple(out.shape)}")
    if out.device != device:
        raise ValueError(f"preprocess: out is on {out.device}, but the images are on {device}")
    if not (out.movedim(-3, -1) if channels_last else out).is_contiguous():
        raise ValueError(
            f"preprocess: out has strides {out.stride()}, but memory_format asks for "
            f"{'channels_last' if channels_last else 'contiguous'} memory; make them agree"
        )
    if out.requires_grad:
        raise ValueError("preprocess: out must not require grad")


def check_disjoint(out: torch.Tensor, images: Images) -> None:
    """Raise if the memory of `out` overlaps that of the images."""
    address, shape, strides = memory_layout(images)
    unit = images.itemsize if isinstance(images, torch.Tensor) else 1  # NumPy's strides are bytes
    reaches = [(size - 1) * stride * unit for size, stride in zip(shape, strides, strict=True)]
    first = address + sum(reach for reach in reaches if reach < 0)
    last = address + sum(reach for reach in reaches if reach > 0) + images.itemsize - 1
    if out.nbytes and out.data_ptr() <= last and first < out.data_ptr() + out.nbytes:
        raise ValueError("preprocess: out shares memory with the images; give it its own")


def _looks_channels_first(shape: Sequence[int]) -> bool:
    """Return whether the last three axes are plainly a few channels, a height and a width."""
    if shape[-1] < 8:
        return False
    channels, side = shape[-3], min(shape[-2], shape[-1])
    # More than 4 channels are a stack of frames, as in (12, 84, 84).
    return (0 < channels <= 4 and side >= 8) or (0 < channels <= 16 and side >= 64)


def per_channel_mean(shape: Sequence[int], mean: PerChannel) -> PerChannel:
    """Return `mean` in a form that `preprocess` accepts even if this HWC shape looks like CHW."""
    if _looks_channels_first(shape) and np.size(hashable(mean)) == 1:
        return (float(np.ravel(hashable(mean))[0]),) * shape[-1]
    return mean
