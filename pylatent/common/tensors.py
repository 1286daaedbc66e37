"""Types and conversions for arguments that may be tensors or arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

Images = torch.Tensor | npt.NDArray[np.uint8] | npt.NDArray[np.float32]
PerChannel = float | Sequence[float] | torch.Tensor | npt.NDArray[Any]

CPU = torch.device("cpu")


def is_traced() -> bool:
    """Return whether a tracer is recording torch operations, and would miss a direct kernel."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
    )


def as_tensor(values: Any) -> torch.Tensor:
    """Convert as torch.as_tensor does, but take read-only arrays and negative strides too."""
    if isinstance(values, torch.Tensor):
        return values
    if isinstance(values, np.ndarray) and not torch.compiler.is_compiling():
        return torch.from_numpy(np.array(values, order="C"))
    return torch.as_tensor(values)
