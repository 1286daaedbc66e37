"""Changing a store. At every instant its folder is one that a rerun can finish."""

import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from pathlib import Path

import numpy as np

from ..common.paths import PathTable
from ..common.rows import Array, Arrays, Kind
from ..errors import PylatentError
from ..io.atomic import PARTIAL_FILES, open_atomic
from .files import (
    INDEX,
    LITTER,
    LOCK,
    MANIFEST,
    SHARDS,
    TURN,
    checksum,
    checksum_of,
    shard_file,
    shard_names,
)
from .index import build_index
from .manifest import Manifest, read_manifest, write_manifest
from .shard import (
    Destination,
    Part,
    Piece,
    Shard,
    as_pieces,
    join_columns,
    slice_columns,
    write_shard,
)
from .tensors import serialize

_CHECKING_THREADS = 8


def existing_manifest(folder: Path) -> Manifest | None:
    """Return a store's manifest, or None for a new one. Raise if the path holds something else."""
    if re.search("[\ud800-\udfff]", str(folder.absolute())):  # which safetensors cannot open
        raise PylatentError(f"{folder}: its path is not UTF-8. Give `out` another.")
    if folder.exists() and not folder.is_dir():
        raise PylatentError(f"{folder}: is a file. Give `out` a new or empty folder.")
    # Listed first, because another rank may start the store at any moment.
    names = {entry.name for entry in folder.glob("*") if not entry.match(PARTIAL_FILES)}
    if (folder / MANIFEST).is_file():
        return read_manifest(folder)
    # A run that is killed at its start leaves the locks, and a store may have lost its manifest.
    own = {LOCK, TURN, *((INDEX, SHARDS) if shard_names(folder) else ())}
    if others := names - own - LITTER:
        raise PylatentError(
            f"{folder}: is not a store and holds other files, such as {min(others)}. "
            "Give `out` a new or empty folder."
        )
    return None


class StoreWriter:
    """Changes a store: `begin`, add to `shards`, `retain`, then `finish`, all under the lock."""

    def __init__(self, folder: Path, recipe_hash: str) -> None:
        self.folder = folder
        self.recipe_hash = recipe_hash
        self.destination = Destination(folder.absolute(), {"recipe": recipe_hash})
        self.shards: set[str] = set()  # all other shard files get deleted
        self.has_other_recipes = False

    def read_shards(self, checksums: bool) -> None:
        """Find the valid shards of this recipe. A damaged one's rows are simply redone."""

        def is_valid(name: str) -> bool:
            try:
                shard = Shard(self.folder, name)
                if checksums:
                    shard.check()
                if shard.metadata.get("recipe") == self.recipe_hash:
                    return len(shard.pieces()["path"]) > 0
                self.has_other_recipes = True
            except PylatentError:
                pass
            return False

        names = shard_names(self.folder)
        with ThreadPoolExecutor(_CHECKING_THREADS) as pool:
            self.shards = set(compress(names, pool.map(is_valid, names)))

    def begin(self, manifest: Manifest) -> None:
        """Mark the store unfinished, and delete the files that are not among `shards`."""
        write_manifest(self.folder, manifest | {"complete": False})
        (self.folder / SHARDS).mkdir(exist_ok=True)
        self._delete_strays()

    def retain(
        self, revisions: Iterable[tuple[str, Array, Arrays]], relabel: Callable[[Piece], Arrays]
    ) -> None:
        """Rewrite shards. A revision is a shard, a mask of its pieces to keep, and new columns.

        `relabel` gives the new labels of a piece whose `labels_hash` that changes.
        """
        self._delete_strays()
        rewritten = set()  # one may equal a leftover copy that is yet to be looked at
        for name, is_kept, changes in revisions:
            if (is_kept.all() and not changes) or name in rewritten:
                continue
            if is_kept.any():
                part = Shard(self.folder, name).part(is_kept)
                part = _revised(part, slice_columns(changes, is_kept), relabel)
                successor, _ = write_shard(self.destination, [part])
                self.shards.add(successor)
                rewritten.add(successor)
            self.shards.remove(name)
            shard_file(self.folder, name).unlink()

    def finish(self, manifest: Manifest, inputs: PathTable) -> None:
        """Prove that the store holds `inputs`, except the failures, and mark it finished."""
        index = build_index(self.folder, self.shards, inputs, manifest["failures"])
        manifest["index_checksum"] = checksum_of(serialize(index, widen=True))
        if checksum(self.folder / INDEX) != manifest["index_checksum"]:
            write_manifest(self.folder, manifest | {"complete": False})
            with open_atomic(self.folder / INDEX) as file:
                file.writelines(serialize(index, widen=True))
        manifest["rows"] = int(index["piece_starts"][-1])
        manifest["inputs"] = len(index["input_kind"])
        manifest["episodes"] = int(np.sum(index["input_kind"] == Kind.EPISODE))
        manifest["complete"] = True
        write_manifest(self.folder, manifest)

    def _delete_strays(self) -> None:
        for name in set(shard_names(self.folder)) - self.shards:
            shard_file(self.folder, name).unlink()
        for folder in self.folder, self.folder / SHARDS:
            for file in folder.glob(PARTIAL_FILES):
                file.unlink(missing_ok=True)


def _revised(part: Part, changes: Arrays, relabel: Callable[[Piece], Arrays]) -> Part:
    pieces = part.pieces | changes
    if "labels_hash" not in changes:
        return part._replace(pieces=pieces)
    labels, start = [], 0
    for piece, old_hash in zip(as_pieces(pieces), part.pieces["labels_hash"].tolist(), strict=True):
        rows = slice(start, start := start + piece.rows)
        is_same = piece.labels_hash == old_hash
        labels.append(slice_columns(part.labels, rows) if is_same else relabel(piece))
    return part._replace(pieces=pieces, labels=join_columns(labels))
