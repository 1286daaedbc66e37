"""Which rows fall to this process, when a launcher starts several on one job."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from ...errors import PylatentError

_BLOCK_ROWS = 8192
_INPUTS_TO_EVEN_OUT = 4  # a rank; with fewer, long inputs are dealt in blocks


class Share(NamedTuple):
    rank: int = 0
    ranks: int = 1

    def __str__(self) -> str:
        return f"{self.rank}/{self.ranks}"

    def may_own(self, position: int, inputs: int, is_single: bool) -> bool:
        """False for the inputs whose headers this rank need not read."""
        whole = is_single or self._deals_whole(inputs)
        return not whole or position % self.ranks == self.rank

    def _deals_whole(self, inputs: int) -> bool:
        return self.ranks == 1 or inputs >= _INPUTS_TO_EVEN_OUT * self.ranks

    def blocks(self, position: int, inputs: int, rows: int) -> Iterator[range]:
        """This rank's rows of the input at `position`.

        They depend on the source alone, so ranks agree however late one starts.
        """
        size = rows if self._deals_whole(inputs) else _BLOCK_ROWS
        if inputs < self.ranks:
            size = min(size, -(-rows // self.ranks))
        size = max(size, 1)
        first = (self.rank - position) % self.ranks
        for start in range(first * size, max(rows, 1), self.ranks * size):
            yield range(start, min(start + size, rows))


def find_share(text: str | None) -> Share:
    """`text` is RANK/RANKS. Without it, torchrun's or Slurm's variables decide."""
    origin = "`share`"
    if text is None:
        origin, text = _from_launcher()
    numbers = re.fullmatch(r"\s*([0-9]+)\s*/\s*([0-9]+)\s*", text)
    if not numbers or int(numbers[1]) >= int(numbers[2]):
        raise PylatentError(
            f"{origin} {text}: is not a share. Give `share` RANK/RANKS, counted from 0, as in 3/8."
        )
    return Share(int(numbers[1]), int(numbers[2]))


def _from_launcher() -> tuple[str, str]:
    pairs = [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")]
    # sbatch gives its script these two as well, though that runs only once.
    if os.environ.get("ENVIRONMENT") != "BATCH":
        pairs.append(("SLURM_PROCID", "SLURM_NTASKS"))
    for rank, ranks in pairs:
        if os.environ.get(rank) and os.environ.get(ranks):
            return f"{rank}/{ranks}", f"{os.environ[rank]}/{os.environ[ranks]}"
    return "", "0/1"


def rank_on_this_machine(share: Share) -> int:
    number = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or ""
    return int(number) if number.isdecimal() else share.rank
