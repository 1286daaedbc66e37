"""New shards from old ones: without some pieces, with new labels, or several small ones as one."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ...common.rows import Array, Arrays, Kind
from ...common.widening import (
    MISSING,
    TEXT,
    column_kind,
    common_dtype,
    join_widened,
    narrowest_kinds,
    widened,
)
from ..manifest import CROP_COLUMNS, Columns
from ..shard import Part, Pieces, Shard, count_rows, slice_columns

Relabel = Callable[[Pieces], Arrays]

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
    """Return a shard's kept pieces. `relabel` gives the labels of those that are out of date."""
    part = shard.part(revision.is_kept)
    pieces = part.pieces | slice_columns(revision.changes, revision.is_kept)
    # What an archive leaves unread shows which of its members are captions.
    is_stale = np.any([pieces[key] != part.pieces[key] for key in ("labels_hash", "unread")], 0)
    if not is_stale.any():
        return part._replace(pieces=pieces)
    rows = is_stale.repeat(pieces["stop"] - pieces["start"])
    crops = {name: values for name, values in part.labels.items() if name in CROP_COLUMNS}
    new = relabel(slice_columns(pieces, is_stale)) | slice_columns(crops, rows)
    labels = join_widened([new, slice_columns(part.labels, ~rows)], [rows.sum(), np.sum(~rows)])
    order = np.argsort(~rows, kind="stable").argsort()
    return part._replace(pieces=pieces, labels=slice_columns(labels, order))


def common_columns(
    declared: Columns, kinds: Mapping[str, Mapping[str, str]], open_shard: Callable[[str], Shard]
) -> Columns:
    """Return the labels that hold the values of all shards, given each one's `label_kinds`."""
    columns = Columns()
    for name in [*declared, *sorted({x for own in kinds.values() for x in own} - declared.keys())]:
        found = {own.get(name, MISSING) for own in kinds.values()}
        if name not in declared and found == {MISSING}:
            continue
        found |= {declared[name]["dtype"]} if name in declared else set()
        if "int64" in found and common_dtype(found) == "float64":
            shards = (open_shard(shard) for shard, own in kinds.items() if own.get(name) == "int64")
            found.update(column_kind(shard[f"labels/{name}"]) for shard in shards)
        columns[name] = declared.get(name, {"shape": []}) | {"dtype": common_dtype(found)}
    return columns


def may_be_narrower(name: str, declared: Columns, dtype: str, shards: Iterable[Shard]) -> bool:
    """Return whether no stored value shows that a column needs its dtype, or is needed at all."""
    kinds = {declared[name]["dtype"]} if name in declared else set()
    if dtype in kinds or dtype not in (TEXT, "float64"):
        return False
    for shard in shards:
        kinds |= narrowest_kinds(shard.labels()[name])
        if common_dtype(kinds) == dtype and kinds != {MISSING}:
            return False
    return True


def relabelled(shard: Shard, relabel: Relabel) -> Part | None:
    """Return a shard with the source's own labels, unless those have the stored dtypes."""
    part = shard.whole()
    crops = {name: values for name, values in part.labels.items() if name in CROP_COLUMNS}
    labels = relabel(part.pieces) | crops
    is_same = {k: x.dtype for k, x in labels.items()} == {
        k: x.dtype for k, x in part.labels.items()
    }
    return None if is_same else part._replace(labels=labels)


def with_columns(shard: Shard, columns: Columns) -> Part:
    """Return a shard's pieces with just these labels."""
    part = shard.whole()
    rows = count_rows(part.pieces)
    labels = {name: widened(part.labels.get(name), x["dtype"], rows) for name, x in columns.items()}
    return part._replace(labels=labels)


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
