"""A run's options, checked, with their defaults filled in."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..errors import PylatentError
from ..kernels.cuda import gpu_problem
from ..models.precision import PRECISIONS

Devices = str | torch.device | Sequence[str | torch.device]


@dataclass(frozen=True)
class Settings:
    device: str
    precision: str
    batch_size: int
    threads: int
    overwrite: bool
    allow_skips: bool


def choose_device(devices: Devices | None, precision: str) -> torch.device:
    """With no `devices`, the current GPU if there is one."""
    if precision not in PRECISIONS:
        raise PylatentError(
            f"--precision {precision}: is unknown. Choose from: {', '.join(PRECISIONS)}."
        )
    if devices is None:
        devices = "cpu" if gpu_problem() else "cuda"
    name = str(devices) if isinstance(devices, str | torch.device) else ",".join(map(str, devices))
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise PylatentError(f"--devices {name}: is not one device. Name one: cpu, cuda or cuda:N.")
    device = torch.device(name)
    if device.type == "cuda":
        if reason := gpu_problem():
            raise PylatentError(f"--devices {name}: {reason}. Use cpu, or see `pylatent info`.")
        if device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        if device.index >= (count := torch.cuda.device_count()):
            raise PylatentError(
                f"--devices {name}: there is no such GPU. Name one below cuda:{count}."
            )
    if device.type not in PRECISIONS[precision].device_types:
        raise PylatentError(f"--precision {precision}: needs a GPU. On the CPU, use fp32 or bf16.")
    return device


def checked_batch_size(batch_size: int) -> int:
    if batch_size < 1:
        raise PylatentError(f"--batch-size {batch_size}: is too small. It must be at least 1.")
    return operator.index(batch_size)
