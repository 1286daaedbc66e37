"""Which rows of an existing store still stand."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import PurePosixPath
from typing import Any

from ..datasets import Dataset, Input
from ..errors import PylatentError, cause
from ..fingerprint import content_hash, stamp
from ..fitting import Fitting
from ..store.manifest import Manifest
from ..store.shard import Piece
from ..store.writer import StoreWriter

_REMEDY = "Use another --out, or --overwrite to start it afresh."

# From (shard, piece as stored) to the piece with its input's present stamp.
Standing = dict[tuple[str, Piece], Piece]


def survey(
    writer: StoreWriter, previous: Manifest | None, dataset: Dataset, allow_skips: bool
) -> tuple[Standing, int]:
    """What stands, and how many stored inputs are gone. Raises where a run would lose too much."""
    folder, manifest = writer.folder, writer.manifest
    if previous is None:
        return {}, 0
    if found := list(_differences(previous["recipe"], manifest["recipe"])):
        raise PylatentError(f"{folder}: was made with {'; '.join(found)}. {_REMEDY}")
    moved = previous["source"] != manifest["source"]
    standing = _standing_pieces(dataset, writer.shards, trust_stamps=not moved)
    stored = {piece.path for pieces in writer.shards.values() for piece in pieces}
    lost = stored - {piece.path for piece in standing.values()}
    gone = stored - {one.path for one in dataset.inputs}
    # At another path, only a source that holds all that is stored is the same one, moved.
    if lost and (moved or gone == stored):
        raise PylatentError(
            f"{folder}: was made from another source, {previous['source']['path']} "
            f"({min(lost)} is missing or different here). {_REMEDY}"
        )
    if not allow_skips:
        _check_readable(one for one in dataset.inputs if one.path in lost)
    return standing, len(gone)


def _check_readable(changed: Iterable[Input]) -> None:
    """A file that changed by being damaged must not take its good rows with it."""
    for one in changed:
        try:
            with one.open(Fitting()) as read:
                read(one.rows, one.rows)
            one.side_arrays()
        except PylatentError as error:
            raise PylatentError(
                f"{error} Its earlier rows are kept; --allow-skips drops them."
            ) from error


def _differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> Iterator[str]:
    for key in {**stored, **wanted}:
        old, new = stored.get(key), wanted.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _differences(old, new)
        elif old != new:
            yield f"{key} {old}, not {new}"


def _standing_pieces(
    dataset: Dataset, shards: Mapping[str, Sequence[Piece]], trust_stamps: bool
) -> Standing:
    """The pieces whose input is unchanged, with no frame in two of them."""
    files = {one.path: one.file for one in dataset.inputs}
    stamp_of, hash_of = cache(stamp), cache(content_hash)
    standing: Standing = {}
    last: Piece | None = None
    stored = ((piece, shard) for shard, pieces in shards.items() for piece in pieces)
    for piece, shard in sorted(stored, key=lambda entry: (entry[0].path, entry[0].start)):
        # A broken link to a folder is listed in the place of that folder's files.
        file = files.get(piece.path) or next(
            (files[str(up)] for up in PurePosixPath(piece.path).parents if str(up) in files), None
        )
        # A kill in the middle of rewriting a shard leaves its pieces twice.
        repeated = last and last.path == piece.path and piece.start < max(last.stop, 1)
        if file is None or repeated:
            continue
        try:
            size, mtime_ns = stamp_of(file)
            unchanged = size == piece.size and (
                (trust_stamps and mtime_ns == piece.mtime_ns) or hash_of(file) == piece.content_hash
            )
        except OSError as error:  # It may only be out of reach, so its rows must not go.
            raise PylatentError(
                f"{file}: is in the store but cannot be read now ({cause(error)}). "
                "Restore it, or remove it from the source to drop its rows."
            ) from error
        if unchanged:
            last = standing[shard, piece] = piece._replace(mtime_ns=mtime_ns)
    return standing
