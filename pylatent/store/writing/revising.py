"""New shards from old ones: without some pieces, with new labels, or several small ones as one."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ...common.rows import Array, Arrays, Kind
from ..manifest import CROP_COLUMNS
from ..shard import Part, Piece, Shard, as_pieces, count_rows, join_columns, slice_columns

Relabel = Callable[[Piece], Arrays]

# Merging rewrites rows, so it waits until this many shards are under a quarter full.
_MOST_SMALL = 8


class Revision(NamedTuple):
    """What is to become of a shard."""

    shard: str
    is_kept: Array  # for each piece
    changes: Arrays  # new columns of its pieces


class Size(NamedTuple):
    """How much a shard holds, or may hold."""

    rows: int
    bytes: int
    episodes: int

    @classmethod
    def of(cls, shard: Shard) -> "Size":
        """Return a shard's size."""
        pieces = shard.pieces()
        return cls(count_rows(pieces), shard.size, int(np.sum(pieces["kind"] == Kind.EPISODE)))


def revised(shard: Shard, revision: Revision, relabel: Relabel) -> Part:
    """Return a shard's kept pieces. `relabel` gives the labels of one with a new `labels_hash`."""
    part = shard.part(revision.is_kept)
    pieces = part.pieces | slice_columns(revision.changes, revision.is_kept)
    if "labels_hash" not in revision.changes:
        return part._replace(pieces=pieces)
    labels, start = [], 0
    for piece, old_hash in zip(as_pieces(pieces), part.pieces["labels_hash"].tolist(), strict=True):
        rows = slice(start, start := start + piece.rows)
        is_same = piece.labels_hash == old_hash
        old = slice_columns(part.labels, rows)
        crops = {name: values for name, values in old.items() if name in CROP_COLUMNS}
        labels.append(old if is_same else crops | relabel(piece))
    return part._replace(pieces=pieces, labels=join_columns(labels))


def groups_to_merge(sizes: Mapping[str, Size], full: Size) -> Iterator[list[str]]:
    """Yield groups of small shards that each fit into one, keeping the order of `sizes`."""
    small = [name for name, size in sizes.items() if np.less(4 * np.array(size), full).all()]
    group: list[str] = []
    total = np.zeros(len(full), np.int64)
    for name in small if len(small) >= _MOST_SMALL else ():
        if np.greater(total + sizes[name], full).any():
            yield group
            group, total = [], np.zeros_like(total)
        group.append(name)
        total += sizes[name]
    if len(group) > 1:
        yield group
