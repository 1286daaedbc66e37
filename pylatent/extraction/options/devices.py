"""Which share of a job is this process's, and which devices."""

import re
from collections.abc import Sequence

import torch

from ...common import gpus
from ...common.messages import counted, log
from ...common.ranks import Share, ignored_slurm_tasks, launcher_share, local_place, parse_rank
from ...errors import PylatentError
from ...kernels.backends.cuda import gpu_problem

Devices = str | torch.device | Sequence[str | torch.device]


def find_share(text: str | None) -> Share:
    """Return the share that RANK/RANKS names, or without that the launcher's."""
    if text is None:
        return launcher_share()
    return Share(parse_rank(text, f"`share={text!r}`"), "`share`")


def announce(share: Share) -> None:
    """Say what the launcher's variables mean for this process. Nothing else shows that."""
    if share.rank.world_size > 1:
        log.warning(
            "This process encodes only share %s, as set by %s. "
            "If no others run the same command, pass `share='0/1'`.", *share,
        )  # fmt: skip
    elif tasks := ignored_slurm_tasks():
        log.warning(
            "This process encodes everything, since SLURM_PTY_PORT shows an interactive shell. "
            "If all %s tasks of its step run this command, unset that variable.", tasks,
        )  # fmt: skip


def device_names(devices: Devices) -> list[str]:
    """Return each device's name."""
    text = str(devices) if isinstance(devices, str | torch.device) else ",".join(map(str, devices))
    names = [name.strip() for name in text.split(",")]
    if not all(re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", name) for name in names):
        raise PylatentError(
            f"`devices={text!r}`: is not a list of devices. Name cpu, cuda or cuda:N, with commas."
        )
    return names


def local_devices(devices: Devices | None, share: Share) -> tuple[str, ...]:
    """Return the devices to use: by default all of this rank's GPUs, or else the CPU."""
    is_rank = share.rank.world_size > 1
    is_default = devices is None or (is_rank and str(devices) == "cuda" and not gpu_problem())
    if devices is not None and not is_default:
        names = tuple(map(_checked, device_names(devices)))
    elif gpu_problem():
        return ("cpu",)
    else:
        names = tuple(f"cuda:{number}" for number in range(torch.cuda.device_count()))
    if is_rank and len(names) > 1:
        names = _own(names, share, is_default)
    # Workers try their own cards, since one may take only one process at a time.
    if len(names) == 1 and names[0] != "cpu":
        gpus.open_gpu(names[0])
    return names


def _own(names: tuple[str, ...], share: Share, is_default: bool) -> tuple[str, ...]:
    """Deal the devices out among the ranks of this machine."""
    place = local_place(torch.cuda.device_count()) if launcher_share().rank == share.rank else None
    if place and place.world_size:
        own = _dealt(names, *place)
        if not is_default and own != names:
            log.warning(
                "Share %s takes %s of `devices`, and this machine's other ranks take the rest.",
                share.rank, ",".join(own),
            )  # fmt: skip
        return own
    if not is_default:
        return names
    # Nothing says how many ranks are on this machine, so there may be as many as there can be.
    own = _dealt(names, (place or share.rank).rank, share.rank.world_size)
    log.warning(
        "Share %s uses %s of %s, in case other shares run on this machine. "
        "To use more, name them in `devices`.",
        share.rank, ",".join(own), counted(len(names), "visible GPU"),
    )  # fmt: skip
    return own


def _dealt(names: tuple[str, ...], number: int, ranks: int) -> tuple[str, ...]:
    return names[number % len(names) :: ranks]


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
