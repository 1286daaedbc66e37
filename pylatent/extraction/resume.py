"""Which rows of an existing store still stand."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from ..common.accounting import MORE_FRAMES
from ..datasets import Dataset, Input
from ..errors import PylatentError
from ..io.files import UNKNOWN
from ..models import Model
from ..store.index import Shards
from ..store.manifest import Manifest
from ..store.shard import Kind, Piece, Shard
from ..store.writer import StoreWriter
from . import migration
from .job import Labelling, kind_of, unread_text
from .recheck import changed_output

_REMEDY = "Use another `out`, or `overwrite=True` to start it afresh."

# From (shard, piece as stored) to the piece with its input's present stamp and labels.
Standing = dict[tuple[str, Piece], Piece]


class OtherStore(PylatentError):
    """Only `overwrite=True` replaces a store of another recipe or source."""


def survey(
    writer: StoreWriter, previous: Manifest | None, wanted: Manifest, dataset: Dataset, model: Model
) -> Standing:
    """Return the stored pieces that can stay. Raises if the store is not this job's."""
    folder = writer.folder
    if previous:
        recipes = (
            migration.comparable(m["recipe"], dataset.is_encoded) for m in (previous, wanted)
        )
        if found := list(differences(*recipes)):
            raise OtherStore(f"{folder}: was made with {'; '.join(found)}. {_REMEDY}")
    elif writer.has_other_recipes:
        raise OtherStore(f"{folder}: was made with another model or other options. {_REMEDY}")
    before = previous["source"]["path"] if previous else ""
    moved = not before or before != wanted["source"]["path"]
    standing = reusable_pieces(writer, dataset, trust_stamps=not moved)
    stored = stored_paths(writer.shards)
    lost = stored - {piece.path for piece in standing.values()}
    # At another path, only a source that holds all that is stored is the same one, moved.
    strict = moved and (previous or not standing)
    if strict:
        lost -= _with_same_content(dataset, writer.shards, lost)
    if lost and (strict or stored.isdisjoint(one.path for one in dataset.inputs)):
        raise OtherStore(
            f"{folder}: was made from another source{f', {before}' if before else ''} "
            f"({min(lost)} is missing or different here). {_REMEDY}"
        )
    if change := changed_output(writer, list(standing), dataset, model, wanted["recipe"]):
        raise OtherStore(
            f"{folder}: was made with another model of the same weights, or another image library: "
            f"{change}. {_REMEDY}"
        )
    return standing


def _with_same_content(dataset: Dataset, shards: Shards, paths: set[str]) -> set[str]:
    """Return those of `paths` that are the stored files, though their rows are read otherwise."""
    hashes = {piece.path: piece.content_hash for pieces in shards.values() for piece in pieces}
    same = set()
    for one in (one for one in dataset.inputs if one.path in paths):
        with suppress(OSError, PylatentError):
            if one.content_hash() != hashes[one.path]:
                break
            same.add(one.path)
    return same


def stored_paths(shards: Shards) -> set[str]:
    return {piece.path for pieces in shards.values() for piece in pieces}


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> Iterator[str]:
    for key in {**stored, **wanted}:
        old, new = stored.get(key), wanted.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from differences(old, new)
        elif old != new:
            yield f"{key} {old}, not {new}"


def reusable_pieces(writer: StoreWriter, dataset: Dataset, trust_stamps: bool) -> Standing:
    """Return the standing pieces, but for those of version 1 that are better encoded again."""
    old = {p.path for some in writer.shards.values() for p in some if p.ctime_inode == UNKNOWN}
    redone = {
        one.path for one in dataset.inputs if one.path in old and migration.may_be_misread(one)
    }
    shards = {
        name: [p for p in some if p.ctime_inode != UNKNOWN or p.path not in redone]
        for name, some in writer.shards.items()
    }
    return standing_pieces(writer.folder, dataset, shards, trust_stamps)


def standing_pieces(folder: Path, dataset: Dataset, shards: Shards, trust_stamps: bool) -> Standing:
    """The pieces whose input is unchanged, with no row in two of them."""
    inputs, labelling = {one.path: one for one in dataset.inputs}, Labelling(dataset)
    by_path: dict[str, list[tuple[str, Piece]]] = {}
    for shard, pieces in shards.items():
        for piece in pieces:
            by_path.setdefault(piece.path, []).append((shard, piece))
    opened = lru_cache(2)(partial(Shard, folder))
    standing: Standing = {}
    for path, stored in by_path.items():
        if path in inputs:
            with suppress(OSError, PylatentError):  # reading it will fail too, and say why
                standing |= _unchanged(inputs[path], stored, labelling, trust_stamps, opened)
    return standing


def _unchanged(
    one: Input,
    stored: list[tuple[str, Piece]],
    labelling: Labelling,
    trust_stamps: bool,
    opened: Callable[[str], Shard],
) -> Standing:
    stamp, first = one.stamp(), stored[0][1]
    # A stamp vouches only for an input that was read to its end, where its own checksum is.
    vouched = (
        trust_stamps
        and sum(piece.rows for _, piece in stored) == first.input_rows
        and all((p.stamp, p.content_hash) == (stamp, first.content_hash) for _, p in stored)
    )
    content_hash = one.content_hash if len(stored) == 1 else cache(one.content_hash)
    present = {**stamp._asdict(), "labels_hash": labelling.hash_of(one)}
    standing: Standing = {}
    reached = -1
    for shard, piece in sorted(stored, key=lambda entry: (entry[1].start, -entry[1].stop)):
        # A kill in the middle of rewriting a shard leaves its pieces twice.
        if piece.start < reached or piece.size != stamp.size:
            continue
        if vouched or (one.is_single and piece.content_hash == content_hash()):
            updated = piece._replace(**present)
        elif piece.content_hash == content_hash() and _has_same_rows(one, piece, opened(shard)):
            # Only decoding finds further frames, so what was found of those stays.
            frames = json.loads(piece.unread or "{}").get(MORE_FRAMES)
            unread = {} if standing else one.unread()
            text = unread_text(unread | ({MORE_FRAMES: frames} if frames else {}))
            updated = piece._replace(**present, layout=one.layout, unread=text)
        else:
            continue
        standing[shard, piece], reached = updated, max(piece.stop, 1)
    return standing


def _has_same_rows(one: Input, piece: Piece, shard: Shard) -> bool:
    """Options and the rest of the source decide which of an archive's members are its rows."""
    if piece.input_rows != one.rows:
        return False
    names = one.row_names(piece.start, piece.stop)
    stored = shard.row_names(piece) if piece.kind == Kind.NAMED else None
    return (piece.kind, stored) == (kind_of(one, names), names)
