"""Which of several processes this one is, under torchrun, Slurm or torch.distributed."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import torch

from ..errors import PylatentError

_KUBEFLOW = "PET_NODE_RANK", "PET_NNODES"


class Rank(NamedTuple):
    """A process's number, counted from 0, and how many processes there are."""

    rank: int = 0
    world_size: int = 1

    def __str__(self) -> str:
        return f"{self.rank}/{self.world_size}"


class Share(NamedTuple):
    """A process's rank, and the option or the variables that set it."""

    rank: Rank
    origin: str


def parse_rank(text: str, origin: str) -> Rank:
    """Parse RANK/RANKS. `origin` says in an error where the text came from."""
    numbers = re.fullmatch(r"\s*([0-9]+)\s*/\s*([0-9]+)\s*", text)
    if not numbers or int(numbers[1]) >= int(numbers[2]):
        raise PylatentError(
            f"{origin}: is not a share. Give RANK/RANKS, counted from 0, as in 3/8."
        )
    return Rank(int(numbers[1]), int(numbers[2]))


def launcher_share() -> Share:
    """Return the rank that a launcher's variables give, or else 0 of 1."""
    pairs = [("RANK", "WORLD_SIZE")]
    # Kubeflow counts a process for each GPU in WORLD_SIZE, but only torchrun starts that many.
    if "RANK" in os.environ and "LOCAL_RANK" not in os.environ:
        pairs.insert(0, _KUBEFLOW)
    if not _is_interactive():
        pairs.append(("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"))
        if not _is_batch_script():
            pairs.append(("SLURM_PROCID", "SLURM_NTASKS"))
    for rank, world_size in pairs:
        if os.environ.get(rank) and os.environ.get(world_size):
            text = f"{os.environ[rank]}/{os.environ[world_size]}"
            return Share(
                parse_rank(text, f"{rank}/{world_size} {text}"), f"{rank} and {world_size}"
            )
    return Share(Rank(), "")


def _is_interactive() -> bool:
    """Under `srun --pty` only one task has the terminal, and the others end at once.

    All that the shell starts inherits its variable: a script for sbatch, which also runs once, and
    the tasks of an srun, which are known by having no terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        status = Path(f"/proc/{_number('SLURM_TASK_PID')}/stat").read_bytes()
    except OSError:
        return True
    has_terminal = status.rpartition(b")")[2].split()[4] != b"0"
    return has_terminal or "ENVIRONMENT" in os.environ


def _is_batch_script() -> bool:
    """sbatch gives its script a task's variables, though it runs only once. It has no step."""
    in_job = "SLURM_JOB_ID" in os.environ or "ENVIRONMENT" in os.environ
    return in_job and "SLURM_STEP_ID" not in os.environ and not _number("SLURM_PROCID")


def ignored_slurm_tasks() -> int:
    """Return the number of tasks in the step of an interactive shell, if that is several."""
    tasks = _number("SLURM_STEP_NUM_TASKS") or 0
    return tasks if tasks > 1 and _is_interactive() else 0


def training_rank() -> Rank:
    """Return the rank in torch.distributed's group if there is one, or else the launcher's."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return Rank(torch.distributed.get_rank(), torch.distributed.get_world_size())
    return launcher_share().rank


def local_place(gpus: int) -> Rank | None:
    """Return this rank's number among those that see the same GPUs, if the launcher gives one.

    Their count is 0 if it is not known.
    """
    if (number := _number("LOCAL_RANK")) is not None:
        return Rank(number, _number("LOCAL_WORLD_SIZE") or 0)
    if launcher_share().origin.startswith(_KUBEFLOW[0]):
        return Rank()
    if (number := _number("SLURM_LOCALID")) is None:
        return None
    tasks, per_task = _slurm_tasks_on_node(), os.environ.get("SLURM_GPUS_PER_TASK", "")
    is_bound = per_task.rpartition(":")[2] == str(gpus)  # as in "a100:2"
    if is_bound or 0 < gpus * tasks <= (_number("SLURM_GPUS_ON_NODE") or 0):
        return Rank()  # Slurm shows each task only its own
    return Rank(number, tasks)


def _slurm_tasks_on_node() -> int:
    """Read this node's count from a list such as "2(x3),1". Return 0 if there is none."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    node = _number("SLURM_NODEID") or 0
    return counts[node] if node < len(counts) else 0


def is_under_torchrun_on_nodes() -> bool:
    """Tell whether torchrun has started this job on several nodes."""
    return (_number("GROUP_WORLD_SIZE") or 0) > 1


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None
