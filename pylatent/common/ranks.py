"""Which of several processes this one is, under torchrun, Slurm or torch.distributed."""

import os
import re
from typing import NamedTuple

import torch

from ..errors import PylatentError


class Rank(NamedTuple):
    """A process's number, counted from 0, and how many processes there are."""

    rank: int = 0
    world_size: int = 1

    def __str__(self) -> str:
        return f"{self.rank}/{self.world_size}"


def parse_rank(text: str, origin: str) -> Rank:
    """Parse RANK/RANKS. `origin` says in an error where the text came from."""
    numbers = re.fullmatch(r"\s*([0-9]+)\s*/\s*([0-9]+)\s*", text)
    if not numbers or int(numbers[1]) >= int(numbers[2]):
        raise PylatentError(
            f"{origin}: is not a share. Give RANK/RANKS, counted from 0, as in 3/8."
        )
    return Rank(int(numbers[1]), int(numbers[2]))


def launcher_rank() -> Rank:
    """Return the rank that torchrun's or Slurm's variables give, or else 0 of 1."""
    pairs = [("RANK", "WORLD_SIZE")]
    # Under `srun --pty` only one task has the terminal, and the others end at once.
    if "SLURM_PTY_PORT" not in os.environ:
        pairs.append(("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"))
        # sbatch gives its script these two as well, though that runs only once.
        if os.environ.get("ENVIRONMENT") != "BATCH":
            pairs.append(("SLURM_PROCID", "SLURM_NTASKS"))
    for rank, world_size in pairs:
        if os.environ.get(rank) and os.environ.get(world_size):
            text = f"{os.environ[rank]}/{os.environ[world_size]}"
            return parse_rank(text, f"{rank}/{world_size} {text}")
    return Rank()


def training_rank() -> Rank:
    """Return the rank in torch.distributed's group if there is one, or else the launcher's."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return Rank(torch.distributed.get_rank(), torch.distributed.get_world_size())
    return launcher_rank()


def local_rank(default: int) -> int:
    """Return this process's number among those on its machine, if a launcher gives that."""
    number = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or ""
    return int(number) if number.isdecimal() else default
