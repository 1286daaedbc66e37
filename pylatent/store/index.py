"""index.safetensors: where each piece is, in source order."""

from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from ..common.rows import Arrays, row_id
from .files import INDEX
from .shard import Piece
from .tensors import MappedFile, text_arrays

Shards = Mapping[str, Sequence[Piece]]


class NotExactlyOnce(RuntimeError):
    """A row is missing from the shards, or is in two of them."""


def build_index(shards: Shards, paths: Iterable[str], failures: Container[str]) -> Arrays:
    """Return the index. Raise unless each row of `paths` is stored once or is in `failures`."""
    names = sorted(shards)
    by_path: dict[str, list[tuple[Piece, int, int, int]]] = {}
    for shard, name in enumerate(names):
        row = 0
        for number, piece in enumerate(shards[name]):
            by_path.setdefault(piece.path, []).append((piece, shard, number, row))
            row += piece.rows
    table: list[tuple[int, ...]] = []
    firsts: list[Piece] = []
    for path in paths:
        if placed := sorted(by_path.pop(path, ()), key=lambda entry: entry[0].start):
            _check_coverage([entry[0] for entry in placed], failures)
            table += [(piece.rows, len(firsts), piece.start, *at) for piece, *at in placed]
            firsts.append(placed[0][0])
        elif path not in failures and row_id(path, 0) not in failures:
            raise NotExactlyOnce(f"no row of {path} is stored")
    if by_path:
        raise NotExactlyOnce(f"{min(by_path)} is stored, but is not an input")

    rows, inputs, starts, shard_of, number_of, row_of = np.array(table, np.int64).reshape(-1, 6).T
    piece_starts = np.append(0, np.cumsum(rows))
    input_pieces = np.searchsorted(inputs, np.arange(len(firsts) + 1))
    return {
        "piece_starts": piece_starts,
        "piece_input": inputs,
        "piece_row_in_input": starts,
        "piece_shard": shard_of,
        "piece_number_in_shard": number_of,
        "piece_row_in_shard": row_of,
        "input_pieces": input_pieces,
        "input_starts": piece_starts[input_pieces],
        "input_kind": np.array([piece.kind for piece in firsts], np.int64),
        **text_arrays("input_path", (piece.path for piece in firsts)),
        **text_arrays("input_layout", (piece.layout for piece in firsts)),
        **text_arrays("shard_name", names),
    }


def _check_coverage(pieces: Sequence[Piece], failures: Container[str]) -> None:
    first = pieces[0]
    stops, starts = [0, *(p.stop for p in pieces)], [*(p.start for p in pieces), first.input_rows]
    for stop, start in zip(stops, starts, strict=True):
        if start < stop or (len(pieces) > 1 and not first.input_rows):
            raise NotExactlyOnce(f"row {start} of {first.path} is stored twice")
        for row in range(stop, start):
            if row_id(first.path, row) not in failures:
                raise NotExactlyOnce(f"row {row} of {first.path} is not stored")
    if any(piece.content_hash != first.content_hash for piece in pieces):
        raise NotExactlyOnce(f"the rows of {first.path} are from two versions of it")


class Index(MappedFile):
    """A store's index. It is mapped, so opening it costs the same at any size."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / INDEX)
        self.piece_starts = self["piece_starts"]
        self.piece_input = self["piece_input"]
        self.piece_row_in_input = self["piece_row_in_input"]
        self.piece_shard = self["piece_shard"]
        self.piece_number_in_shard = self["piece_number_in_shard"]
        self.piece_row_in_shard = self["piece_row_in_shard"]
        self.input_pieces = self["input_pieces"]
        self.input_starts = self["input_starts"]
        self.input_kind = self["input_kind"]
        self.input_path = self.texts("input_path")
        self.input_layout = self.texts("input_layout")
        self.shard_name = self.texts("shard_name")
