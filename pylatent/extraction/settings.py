"""A run's options, checked, with their defaults filled in."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..common.ranks import Rank, launcher_rank, local_rank, parse_rank
from ..errors import PylatentError
from ..kernels.backends.cuda import gpu_problem
from ..models.inference.precision import PRECISIONS

Devices = str | torch.device | Sequence[str | torch.device]

STORE_DTYPES = ("float32", "float16")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `extract` that are not the source's or the model's."""

    devices: tuple[str, ...]  # under Ray, the one kind that actors use
    ray: str | None
    share: Rank
    precision: str
    store_dtype: str
    batch_size: int | None
    threads: int
    overwrite: bool
    allow_skips: bool
    prune: bool
    action_order: str | None

    def __post_init__(self) -> None:
        _check_choice("precision", self.precision, list(PRECISIONS))
        _check_choice("store_dtype", self.store_dtype, STORE_DTYPES)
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
        raise PylatentError(f"`{option}={value!r}`: is unknown. Choose from: {', '.join(choices)}.")


def find_share(text: str | None) -> Rank:
    """Return the share that RANK/RANKS names, or without that the launcher's."""
    return launcher_rank() if text is None else parse_rank(text, f"`share={text!r}`")


def device_names(devices: Devices) -> list[str]:
    """Return each device's name."""
    text = str(devices) if isinstance(devices, str | torch.device) else ",".join(map(str, devices))
    names = [name.strip() for name in text.split(",")]
    if not all(re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", name) for name in names):
        raise PylatentError(
            f"`devices={text!r}`: is not a list of devices. Name cpu, cuda or cuda:N, with commas."
        )
    return names


def local_devices(devices: Devices | None, share: Rank) -> tuple[str, ...]:
    """Return the devices to use: by default all GPUs, or else the CPU. A rank takes one."""
    if share.world_size > 1 and str(devices) == "cuda" and not gpu_problem():
        devices = None
    if devices is None:
        devices = (
            "cpu" if gpu_problem() else [f"cuda:{n}" for n in range(torch.cuda.device_count())]
        )
    names = tuple(map(_checked, device_names(devices)))
    return names if share.world_size == 1 else (names[local_rank(share.rank) % len(names)],)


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
