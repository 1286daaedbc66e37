"""Which rows of an existing store still stand."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ..datasets import Dataset
from ..errors import PylatentError, cause
from ..fingerprint import content_hash, stamp
from ..store.manifest import Manifest
from ..store.shard import Piece

_REMEDY = "Use another --out, or --overwrite to start it afresh."

# From (shard, piece as stored) to the piece with its input's present stamp.
Standing = dict[tuple[str, Piece], Piece]


def check_recipe(folder: Path, previous: Manifest, manifest: Manifest) -> None:
    if found := list(_differences(previous["recipe"], manifest["recipe"])):
        raise PylatentError(f"{folder}: was made with {'; '.join(found)}. {_REMEDY}")


def check_source(
    folder: Path, previous: Manifest, shards: Mapping[str, Sequence[Piece]], standing: Standing
) -> None:
    """A source at another path is the same one, moved, only if it holds all that is stored."""
    stored = {piece.path for pieces in shards.values() for piece in pieces}
    if lost := stored - {piece.path for piece in standing.values()}:
        raise PylatentError(
            f"{folder}: was made from another source, {previous['source']['path']} "
            f"({min(lost)} is missing or different here). {_REMEDY}"
        )


def _differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> Iterator[str]:
    for key in {**stored, **wanted}:
        old, new = stored.get(key), wanted.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _differences(old, new)
        elif old != new:
            yield f"{key} {old}, not {new}"


def standing_pieces(
    dataset: Dataset, shards: Mapping[str, Sequence[Piece]], trust_stamps: bool
) -> Standing:
    """The pieces whose input is unchanged, with no frame in two of them."""
    files = {one.path: one.file for one in dataset.inputs}
    stamp_of, hash_of = cache(stamp), cache(content_hash)
    standing: Standing = {}
    last: Piece | None = None
    stored = ((piece, shard) for shard, pieces in shards.items() for piece in pieces)
    for piece, shard in sorted(stored, key=lambda entry: (entry[0].path, entry[0].start)):
        file = files.get(piece.path)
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
