"""Which rows of an existing store still stand."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from ..datasets import Dataset, Input
from ..errors import PylatentError
from ..store.index import Shards
from ..store.manifest import Manifest
from ..store.shard import Piece
from ..store.writer import StoreWriter
from .job import Labelling

_REMEDY = "Use another --out, or --overwrite to start it afresh."

# From (shard, piece as stored) to the piece with its input's present stamp and labels.
Standing = dict[tuple[str, Piece], Piece]


class OtherStore(PylatentError):
    """Only --overwrite replaces a store of another recipe or source."""


def survey(
    writer: StoreWriter, previous: Manifest | None, wanted: Manifest, dataset: Dataset
) -> Standing:
    folder = writer.folder
    if previous and (found := list(differences(previous["recipe"], wanted["recipe"]))):
        raise OtherStore(f"{folder}: was made with {'; '.join(found)}. {_REMEDY}")
    if not previous and writer.has_other_recipes:
        raise OtherStore(f"{folder}: was made with another model or other options. {_REMEDY}")
    before = previous["source"]["path"] if previous else ""
    moved = not before or before != wanted["source"]["path"]
    standing = standing_pieces(dataset, writer.shards, trust_stamps=not moved)
    stored = stored_paths(writer.shards)
    lost = stored - {piece.path for piece in standing.values()}
    # At another path, only a source that holds all that is stored is the same one, moved.
    strict = moved and (previous or not standing)
    if lost and (strict or stored.isdisjoint(one.path for one in dataset.inputs)):
        raise OtherStore(
            f"{folder}: was made from another source{f', {before}' if before else ''} "
            f"({min(lost)} is missing or different here). {_REMEDY}"
        )
    return standing


def stored_paths(shards: Shards) -> set[str]:
    return {piece.path for pieces in shards.values() for piece in pieces}


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> Iterator[str]:
    for key in {**stored, **wanted}:
        old, new = stored.get(key), wanted.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from differences(old, new)
        elif old != new:
            yield f"{key} {old}, not {new}"


def standing_pieces(dataset: Dataset, shards: Shards, trust_stamps: bool) -> Standing:
    """The pieces whose input is unchanged, with no row in two of them."""
    inputs, labelling = {one.path: one for one in dataset.inputs}, Labelling(dataset)
    by_path: dict[str, list[tuple[str, Piece]]] = {}
    for shard, pieces in shards.items():
        for piece in pieces:
            by_path.setdefault(piece.path, []).append((shard, piece))
    standing: Standing = {}
    for path, stored in by_path.items():
        if path in inputs:
            with suppress(OSError, PylatentError):  # reading it will fail too, and say why
                standing |= _unchanged(inputs[path], stored, labelling, trust_stamps)
    return standing


def _unchanged(
    one: Input, stored: list[tuple[str, Piece]], labelling: Labelling, trust_stamps: bool
) -> Standing:
    size, mtime_ns = one.stamp()
    first = stored[0][1]
    # A stamp vouches only for an input that was read to its end, where its own checksum is.
    vouched = (
        trust_stamps
        and sum(piece.rows for _, piece in stored) == first.input_rows
        and all((p.mtime_ns, p.content_hash) == (mtime_ns, first.content_hash) for _, p in stored)
    )
    content_hash = one.content_hash if len(stored) == 1 else cache(one.content_hash)
    labels_hash = labelling.hash_of(one)
    standing: Standing = {}
    reached = -1
    for shard, piece in sorted(stored, key=lambda entry: (entry[1].start, -entry[1].stop)):
        # A kill in the middle of rewriting a shard leaves its pieces twice.
        if piece.start < reached or piece.size != size:
            continue
        if vouched or piece.content_hash == content_hash():
            reached = max(piece.stop, 1)
            standing[shard, piece] = piece._replace(mtime_ns=mtime_ns, labels_hash=labels_hash)
    return standing
