"""Which rows each rank takes at each step."""

import os

import numpy as np
import torch

from ...common.rows import Int64s


def place_among_ranks() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def step_count(rows: int, batch_size: int, ranks: int) -> int:
    return -(-rows // (batch_size * ranks))


def rank_batches(order: Int64s, batch_size: int, rank: int, ranks: int, pad: bool) -> list[Int64s]:
    """Every rank gets as many batches, or the others would wait for it in a collective for ever.

    A rank with fewer rows than steps ends with an empty batch, or with `pad` repeats a row.
    """
    steps = step_count(len(order), batch_size, ranks)
    share = order[rank::ranks].copy()
    batches = [share[step * batch_size : (step + 1) * batch_size] for step in range(steps)]
    if batches and not len(batches[-1]):
        if len(share) >= steps:
            batches[-2:] = np.array_split(batches[-2], 2)
        elif pad:
            batches[-1] = order[[rank % len(order)]]
    return batches
