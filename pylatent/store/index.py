"""index.safetensors: where each piece lies, in source order. The shards alone determine it."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from pathlib import Path

import numpy as np

from ..atomic import publish
from ..rows import natural_order
from .files import INDEX
from .shard import Piece
from .tensors import MappedFile, serialize, text_arrays


def write_index(folder: Path, shards: Mapping[str, Sequence[Piece]]) -> tuple[int, int]:
    """Return the numbers of rows and of inputs. Raises unless each input is there exactly once."""
    placed = []
    for shard, pieces in enumerate(shards.values()):
        row = 0
        for number, piece in enumerate(pieces):
            placed.append((piece, (shard, number, row)))
            row += piece.rows
    placed.sort(key=lambda entry: (natural_order(entry[0].path), entry[0].start))
    ordered = [piece for piece, _ in placed]
    _check_coverage(ordered)

    shard_of, number_of, row_of = np.array([at for _, at in placed], np.int64).reshape(-1, 3).T
    piece_starts = np.cumsum([0, *(piece.rows for piece in ordered)], dtype=np.int64)
    firsts = [position for position, piece in enumerate(ordered) if piece.start == 0]
    input_pieces = np.array([*firsts, len(ordered)], np.int64)
    arrays = {
        "piece_starts": piece_starts,
        "piece_shard": shard_of,
        "piece_number_in_shard": number_of,
        "piece_row_in_shard": row_of,
        "input_pieces": input_pieces,
        "input_starts": piece_starts[input_pieces],
        **text_arrays("input_path", (ordered[first].path for first in firsts)),
        **text_arrays("input_layout", (ordered[first].layout for first in firsts)),
        **text_arrays("shard_name", shards),
    }
    publish(folder / INDEX, serialize(arrays))
    return int(piece_starts[-1]), len(firsts)


def _check_coverage(ordered: Sequence[Piece]) -> None:
    for path, group in groupby(ordered, attrgetter("path")):
        pieces = list(group)
        if [0, *(p.stop for p in pieces)] != [*(p.start for p in pieces), pieces[0].input_rows]:
            raise RuntimeError(f"the pieces of {path} do not cover it exactly once: {pieces}")


class Index:
    """Mapped, so opening it costs the same at any size."""

    def __init__(self, folder: Path) -> None:
        file = MappedFile(folder / INDEX)
        self.piece_starts = file["piece_starts"]
        self.piece_shard = file["piece_shard"]
        self.piece_number_in_shard = file["piece_number_in_shard"]
        self.piece_row_in_shard = file["piece_row_in_shard"]
        self.input_pieces = file["input_pieces"]
        self.input_starts = file["input_starts"]
        self.input_path = file.texts("input_path")
        self.input_layout = file.texts("input_layout")
        self.shard_name = file.texts("shard_name")
