"""The precisions that a model can run in, and torch's switches for them."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch


class Precision(NamedTuple):
    """One choice of the `precision` option."""

    dtype: torch.dtype
    float32_as: str  # torch's name for the arithmetic on float32 tensors
    tolerance: float  # the largest relative L2 error from float32 that extraction accepts
    device_types: tuple[str, ...]


PRECISIONS = {
    "fp32": Precision(torch.float32, "ieee", 1e-4, ("cpu", "cuda")),
    "tf32": Precision(torch.float32, "tf32", 1e-2, ("cuda",)),
    "fp16": Precision(torch.float16, "ieee", 1e-2, ("cuda",)),
    "bf16": Precision(torch.bfloat16, "ieee", 5e-2, ("cpu", "cuda")),
}

# The switches are global. GPU work is only queued under them, so threads can take turns cheaply.
_gpu_switches = threading.RLock()


@contextmanager
def precision_context(
    device: torch.device, float32_as: str = "ieee", tune: bool = False
) -> Iterator[None]:
    """Turn off gradients and autocast, and run float32 as stated, whatever the program has set.

    With `tune`, cuDNN times its algorithms on each new shape.
    """
    backends: Any = torch.backends
    with ExitStack() as restore, torch.no_grad(), torch.autocast(device.type, enabled=False):
        if device.type == "cuda":
            restore.enter_context(_gpu_switches)
            if tune:
                restore.callback(setattr, backends.cudnn, "benchmark", backends.cudnn.benchmark)
                backends.cudnn.benchmark = True
            switches = backends.cudnn.conv, backends.cuda.matmul
        else:
            switches = backends.mkldnn.conv, backends.mkldnn.matmul
        for switch in switches:
            before = switch.fp32_precision
            if before.replace("none", "ieee") != float32_as:
                switch.fp32_precision = float32_as
                restore.callback(_restore, switch, before)
        yield


def _restore(switch: Any, value: str) -> None:
    """Try inheriting first, since reading does not tell a set value from an inherited one."""
    switch.fp32_precision = "none"
    if switch.fp32_precision != value:
        switch.fp32_precision = value
