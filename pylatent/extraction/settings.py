"""A run's options, checked, with their defaults filled in."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..errors import PylatentError
from ..kernels.backends.cuda import gpu_problem
from ..models.inference.precision import PRECISIONS
from .distributed.shares import Share, rank_on_this_machine

Devices = str | torch.device | Sequence[str | torch.device]

STORE_DTYPES = ("float32", "float16")


@dataclass(frozen=True)
class Settings:
    devices: tuple[str, ...]  # under Ray, the one kind that actors use
    ray: str | None
    share: Share
    precision: str
    store_dtype: str
    batch_size: int | None
    threads: int
    overwrite: bool
    allow_skips: bool
    prune: bool = False
    action_order: str | None = None

    def __post_init__(self) -> None:
        _check_choice("`precision`", self.precision, list(PRECISIONS))
        _check_choice("`store_dtype`", self.store_dtype, STORE_DTYPES)
        if self.batch_size is not None and operator.index(self.batch_size) < 1:
            raise PylatentError(
                f"`batch_size={self.batch_size!r}`: is too small. It must be at least 1."
            )
        if "cpu" in self.devices and "cpu" not in PRECISIONS[self.precision].device_types:
            raise PylatentError(
                f"`precision={self.precision!r}`: needs a GPU. On the CPU, use fp32 or bf16."
            )


def _check_choice(option: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise PylatentError(f"{option} {value}: is unknown. Choose from: {', '.join(choices)}.")


def device_names(devices: Devices) -> list[str]:
    text = str(devices) if isinstance(devices, str | torch.device) else ",".join(map(str, devices))
    names = [name.strip() for name in text.split(",")]
    if not all(re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", name) for name in names):
        raise PylatentError(
            f"`devices={text!r}`: is not a list of devices. Name cpu, cuda or cuda:N, with commas."
        )
    return names


def local_devices(devices: Devices | None, share: Share) -> tuple[str, ...]:
    """With no `devices`, all visible GPUs or else the CPU. A rank takes one of them."""
    if share.ranks > 1 and str(devices) == "cuda" and not gpu_problem():
        devices = None
    if devices is None:
        devices = (
            "cpu" if gpu_problem() else [f"cuda:{n}" for n in range(torch.cuda.device_count())]
        )
    names = tuple(map(_checked, device_names(devices)))
    return names if share.ranks == 1 else (names[rank_on_this_machine(share) % len(names)],)


def _checked(name: str) -> str:
    if name == "cpu":
        return name
    if reason := gpu_problem():
        raise PylatentError(f"`devices={name!r}`: {reason}. Use cpu, or see `pylatent info`.")
    if name == "cuda":
        return f"cuda:{torch.cuda.current_device()}"
    if torch.device(name).index >= (count := torch.cuda.device_count()):
        raise PylatentError(
            f"`devices={name!r}`: there is no such GPU. Name one below cuda:{count}."
        )
    return name
