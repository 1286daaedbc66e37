"""Stored rows whose files have gone, which only `prune` may drop."""

from contextlib import suppress
from pathlib import Path, PurePosixPath

import numpy as np

from ...common.accounting import some_of
from ...common.messages import counted
from ...common.rows import Kind, row_id
from ...datasets import Dataset, Input
from ...datasets.input import InputsByPath
from ...errors import PylatentError
from ...io.files import UNKNOWN
from ...store.index import Shards
from ...store.shard import Piece, Shard
from .scan import ValidPieces


def refuse_to_drop_rows(folder: Path, dataset: Dataset, shards: Shards, valid: ValidPieces) -> None:
    """Raise if the store has rows of files or members that have gone, as after a failed mount."""
    kept = {piece.path for piece in valid.values()}
    doubtful: dict[str, list[tuple[str, Piece]]] = {}
    for shard, piece in ((shard, piece) for shard, some in shards.items() for piece in some):
        if piece.rows and piece.path not in kept:
            doubtful.setdefault(piece.path, []).append((shard, piece))
    inputs = InputsByPath(dataset.inputs if doubtful else ())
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
