"""Which rows of an existing store are still valid."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ...common.accounting import MORE_FRAMES, some_of
from ...common.messages import counted
from ...common.rows import Kind, row_id
from ...datasets import Dataset, Input
from ...errors import PylatentError
from ...io.files import UNKNOWN
from ...models import Model
from ...store.index import Shards
from ...store.manifest import Manifest
from ...store.shard import Piece, Shard
from ...store.writer import StoreWriter
from ..job import LabelHasher, unread_text
from . import migration
from .recheck import changed_output

_REMEDY = "Use another `out`, or `overwrite=True` to start it afresh."

# From (shard, piece as stored) to the piece with its input's present stamp and labels.
ValidPieces = dict[tuple[str, Piece], Piece]


class OtherStore(PylatentError):
    """The store has another recipe or source, so only `overwrite` may replace it."""


def scan_store(
    writer: StoreWriter, previous: Manifest | None, wanted: Manifest, dataset: Dataset, model: Model
) -> ValidPieces:
    """Return the stored pieces that can stay. Raise if the store is not this job's."""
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
    valid = reusable_pieces(writer, dataset, trust_stamps=not moved)
    stored = stored_paths(writer.shards)
    lost = stored - {piece.path for piece in valid.values()}
    # At another path, only a source that holds all that is stored is the same one, moved.
    strict = moved and (previous or not valid)
    if strict:
        lost -= _with_same_content(dataset, writer.shards, lost)
    if lost and (strict or stored.isdisjoint(dataset.by_path)):
        raise OtherStore(
            f"{folder}: was made from another source{f', {before}' if before else ''} "
            f"({min(lost)} is missing or different here). {_REMEDY}"
        )
    if change := changed_output(writer, list(valid), dataset, model, wanted["recipe"]):
        raise OtherStore(
            f"{folder}: was made with another model of the same weights, or another image library: "
            f"{change}. {_REMEDY}"
        )
    return valid


def _with_same_content(dataset: Dataset, shards: Shards, paths: set[str]) -> set[str]:
    """Return those of `paths` that are the stored files, though their rows are read otherwise."""
    hashes = {piece.path: piece.content_hash for pieces in shards.values() for piece in pieces}
    same = set()
    inputs = dataset.by_path
    for path in filter(paths.__contains__, inputs):
        with suppress(OSError, PylatentError):
            if inputs[path].content_hash() != hashes[path]:
                break
            same.add(path)
    return same


def stored_paths(shards: Shards) -> set[str]:
    """Return the paths that have pieces."""
    return {piece.path for pieces in shards.values() for piece in pieces}


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> Iterator[str]:
    """Yield a phrase for each member in which two nested records differ."""
    for key in {**stored, **wanted}:
        old, new = stored.get(key), wanted.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from differences(old, new)
        elif old != new:
            old, new = (
                x.get("names", x) if isinstance(x, dict) else x for x in (old, new)
            )  # views
            yield f"{key} {old}, not {new}"


def reusable_pieces(writer: StoreWriter, dataset: Dataset, trust_stamps: bool) -> ValidPieces:
    """Return the valid pieces, except those of version 1 that are better encoded again."""
    shards: Shards = writer.shards
    if old := {p.path for some in shards.values() for p in some if p.ctime_inode == UNKNOWN}:
        inputs = dataset.by_path
        redone = {path for path in old if path in inputs and migration.may_be_misread(inputs[path])}
        shards = {
            name: [p for p in some if p.ctime_inode != UNKNOWN or p.path not in redone]
            for name, some in shards.items()
        }
    return valid_pieces(writer.folder, dataset, shards, trust_stamps)


def valid_pieces(folder: Path, dataset: Dataset, shards: Shards, trust_stamps: bool) -> ValidPieces:
    """Return the pieces whose input is unchanged, with no row in two of them."""
    inputs, hash_labels = dataset.by_path, LabelHasher(dataset)
    by_path: dict[str, list[tuple[str, Piece]]] = {}
    for shard, pieces in shards.items():
        for piece in pieces:
            by_path.setdefault(piece.path, []).append((shard, piece))
    opened = lru_cache(2)(partial(Shard, folder))
    valid: ValidPieces = {}
    for path, stored in by_path.items():
        if path in inputs:
            with suppress(OSError, PylatentError):  # reading it will fail too, and say why
                valid |= _unchanged(inputs[path], stored, hash_labels, trust_stamps, opened)
    return valid


def _unchanged(
    source: Input,
    stored: list[tuple[str, Piece]],
    hash_labels: LabelHasher,
    trust_stamps: bool,
    opened: Callable[[str], Shard],
) -> ValidPieces:
    stamp, first = source.stamp(), stored[0][1]
    # A stamp is trusted only for an input that was read to its end, where its own checksum is.
    is_trusted = (
        trust_stamps
        and sum(piece.rows for _, piece in stored) == first.input_rows
        and all((p.stamp, p.content_hash) == (stamp, first.content_hash) for _, p in stored)
    )
    content_hash = source.content_hash if len(stored) == 1 else cache(source.content_hash)
    present = {**stamp._asdict(), "labels_hash": hash_labels(source)}
    valid: ValidPieces = {}
    reached = -1
    for shard, piece in sorted(stored, key=lambda entry: (entry[1].start, -entry[1].stop)):
        # A kill in the middle of rewriting a shard leaves its pieces twice.
        if piece.start < reached or piece.size != stamp.size:
            continue
        if is_trusted or (source.kind == Kind.FILES and piece.content_hash == content_hash()):
            updated = piece._replace(**present)
        elif piece.content_hash == content_hash() and _has_same_rows(source, piece, opened(shard)):
            # Only decoding finds further frames, so what was found of those stays.
            frames = json.loads(piece.unread or "{}").get(MORE_FRAMES)
            unread = {} if valid else source.unread()
            text = unread_text(unread | ({MORE_FRAMES: frames} if frames else {}))
            updated = piece._replace(**present, layout=source.layout, unread=text)
        else:
            continue
        valid[shard, piece], reached = updated, max(piece.stop, 1)
    return valid


def _has_same_rows(source: Input, piece: Piece, shard: Shard) -> bool:
    """Options and the rest of the source decide which of an archive's members are its rows."""
    if (piece.input_rows, piece.kind) != (source.rows, source.kind):
        return False
    rows = np.arange(piece.start, piece.stop)
    return piece.kind != Kind.NAMED or shard.row_names(piece) == source.names(rows)


def refuse_to_drop_rows(folder: Path, dataset: Dataset, shards: Shards, valid: ValidPieces) -> None:
    """Raise if the store has rows of files or members that have gone, as after a failed mount."""
    kept = {piece.path for piece in valid.values()}
    doubtful: dict[str, list[tuple[str, Piece]]] = {}
    for shard, piece in ((shard, piece) for shard, some in shards.items() for piece in some):
        if piece.rows and piece.path not in kept:
            doubtful.setdefault(piece.path, []).append((shard, piece))
    inputs = dataset.by_path
    gone: dict[str, int] = {}
    for path, stored in sorted(doubtful.items()):
        if path in inputs and not inputs[path].file.is_missing:
            gone |= dict.fromkeys(_lost_members(folder, inputs[path], stored), 1)
        # A broken link to a folder is listed in the place of its files, and fails by name.
        elif inputs.keys().isdisjoint(map(str, PurePosixPath(path).parents)):
            gone[path] = sum(piece.rows for _, piece in stored)
    if gone:
        raise PylatentError(
            f"{folder}: holds {counted(sum(gone.values()), 'row')} of {counted(len(gone), 'file')} "
            f"that the source has lost or that this command leaves out ({some_of(list(gone))}). "
            "Nothing was changed. Restore the files, or drop their rows with `prune=True`."
        )


def _lost_members(folder: Path, source: Input, stored: list[tuple[str, Piece]]) -> list[str]:
    """Return the stored ids that an archive no longer has."""
    first = stored[0][1]
    with suppress(OSError, PylatentError):  # then it fails by name, and its rows stay
        if first.kind != Kind.NAMED:
            return []
        if first.ctime_inode == UNKNOWN and first.content_hash == source.content_hash():
            return []  # version 1 had other keys for the same members
        present = set(source.names(np.arange(source.rows)))
        names = (name for shard, piece in stored for name in Shard(folder, shard).row_names(piece))
        return [row_id(source.path, name) for name in names if name not in present]
    return []
