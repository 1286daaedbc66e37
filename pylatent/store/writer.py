"""Changing a store. At every instant its folder is one that a rerun can finish."""

import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import xxhash

from ..common.rows import Arrays, Kind
from ..errors import PylatentError
from ..io.atomic import PARTIAL_FILES, write_atomic
from .files import INDEX, LITTER, LOCK, MANIFEST, SHARDS, TURN, checksum, shard_file, shard_names
from .index import build_index
from .manifest import Manifest, read_manifest, write_manifest
from .shard import Piece, Shard, write_shard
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
        self.shards: dict[str, list[Piece]] = {}  # all other shard files get deleted
        self.has_other_recipes = False

    def read_shards(self, checksums: bool) -> None:
        """Find the valid shards of this recipe. A damaged one's rows are simply redone."""

        def pieces_of(name: str) -> list[Piece]:
            try:
                shard = Shard(self.folder, name)
                if checksums:
                    shard.check()
                if shard.metadata.get("recipe") == self.recipe_hash:
                    return shard.pieces()
                self.has_other_recipes = True
            except PylatentError:
                pass
            return []

        names = shard_names(self.folder)
        with ThreadPoolExecutor(_CHECKING_THREADS) as pool:
            found = zip(names, pool.map(pieces_of, names), strict=True)
            self.shards = {name: pieces for name, pieces in found if pieces}

    def begin(self, manifest: Manifest) -> None:
        """Mark the store unfinished, and delete the files that are not among `shards`."""
        write_manifest(self.folder, manifest | {"complete": False})
        (self.folder / SHARDS).mkdir(exist_ok=True)
        self._delete_strays()

    def retain(
        self, update: Callable[[str, Piece], Piece | None], relabel: Callable[[Piece], Arrays]
    ) -> None:
        """Replace each shard's pieces by `update(shard, piece)`, dropping those that give None.

        `relabel` gives the new labels of a piece whose `labels_hash` that changes.
        """
        self._delete_strays()
        rewritten = set()  # one may equal a leftover copy that is yet to be looked at
        for name, pieces in list(self.shards.items()):
            updated = [update(name, piece) for piece in pieces]
            if updated == pieces or name in rewritten:
                continue
            kept = []
            for old, piece in zip(Shard(self.folder, name).parts(), updated, strict=True):
                if piece:
                    is_same = piece.labels_hash == old.pieces[0].labels_hash
                    labels = old.labels if is_same else relabel(piece)
                    kept.append(old._replace(pieces=[piece], labels=labels))
            if kept:
                successor = write_shard(self.folder, self.recipe_hash, kept)
                self.shards[successor] = list(filter(None, updated))
                rewritten.add(successor)
            del self.shards[name]
            shard_file(self.folder, name).unlink()

    def finish(self, manifest: Manifest, paths: Iterable[str]) -> None:
        """Prove that the store holds `paths`, except the failures, and mark it finished."""
        index = build_index(self.shards, paths, manifest["failures"])
        data = serialize(index)
        manifest["index_checksum"] = xxhash.xxh3_128_hexdigest(data)
        if checksum(self.folder / INDEX) != manifest["index_checksum"]:
            write_manifest(self.folder, manifest | {"complete": False})
            write_atomic(self.folder / INDEX, data)
        manifest["rows"] = int(index["piece_starts"][-1])
        manifest["inputs"] = len(index["input_kind"])
        manifest["episodes"] = int(np.sum(index["input_kind"] == Kind.EPISODE))
        manifest["complete"] = True
        write_manifest(self.folder, manifest)

    def _delete_strays(self) -> None:
        for name in set(shard_names(self.folder)) - self.shards.keys():
            shard_file(self.folder, name).unlink()
        for folder in self.folder, self.folder / SHARDS:
            for file in folder.glob(PARTIAL_FILES):
                file.unlink(missing_ok=True)
