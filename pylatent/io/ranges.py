"""Reading many ranges of a file at once."""

from collections.abc import Sequence
from typing import Any

from .. import _cpu
from ..common.rows import Int64s


class Ranges(Sequence[memoryview]):
    """Parts of one buffer. An object for each would hold the GIL for too long."""

    def __init__(self, data: bytes, extents: Int64s) -> None:
        self.data, self.extents = data, extents  # (N, 2): each part's offset and size

    def __len__(self) -> int:
        return len(self.extents)

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return Ranges(self.data, self.extents[position])
        start, size = self.extents[position].tolist()
        return memoryview(self.data)[start : start + size]


def read_ranges(descriptor: int, extents: Int64s) -> Ranges:
    """Read the ranges, each an offset and a size. One that the file ends in is shorter."""
    return Ranges(*_cpu.read_ranges(descriptor, extents))
