"""The operation in plain torch: the definition that every other backend equals, bit for bit."""

import numpy as np
import torch

from ...common.tensors import as_tensor
from ..call import Call


def run(call: Call, out: torch.Tensor) -> None:
    """Write the result into `out`, on any device."""
    if out.numel() == 0:
        return
    images = as_tensor(call.images).detach().to(out.device)
    if images.ndim == 3:
        images, out = images[None], out[None]
    count, height, width, _ = images.shape
    offset, gain, fill = np.frombuffer(call.constants, np.float32).reshape(3, -1).tolist()
    rows = torch.arange(height, device=out.device).view(1, height, 1)
    columns = torch.arange(width, device=out.device).view(1, 1, width)

    values = images.float()
    if call.shifts is not None:
        dy, dx = call.shifts.view(count, 2).clamp(-(2**31), 2**31).T[..., None, None]
        y, x = rows + dy, columns + dx
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        batch = torch.arange(count, device=out.device).view(count, 1, 1)
        cropped = values[batch, y.clamp(0, height - 1), x.clamp(0, width - 1)]
        values = torch.where(inside[..., None], cropped, _vector(fill, out.device))
    if call.flips is not None:
        values = torch.where(call.flips.view(count, 1, 1, 1), values.flip(2), values)
    if call.boxes is not None:
        top, left, bottom, right = call.boxes.view(count, 4).T[..., None, None]
        covered = (rows >= top) & (rows < bottom) & (columns >= left) & (columns < right)
        values = torch.where(covered[..., None], _vector(fill, out.device), values)
    scaled = (values - _vector(offset, out.device)) * _vector(gain, out.device)
    out.copy_(scaled.permute(0, 3, 1, 2))


def _vector(numbers: list[float], device: torch.device) -> torch.Tensor:
    """Make a float32 vector by fill kernels, which take their numbers as arguments.

    An upload would make the host wait, and a CUDA graph cannot capture it.
    """
    return torch.cat([torch.full((1,), x, dtype=torch.float32, device=device) for x in numbers])
