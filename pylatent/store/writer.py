"""Changing a store. At every instant its folder is one that a rerun can finish."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import xxhash

from ..atomic import PARTIAL_FILES
from ..errors import PylatentError
from .files import LITTER, LOCK, MANIFEST, SHARD_FILE, SHARDS, shard_file
from .index import write_index
from .manifest import Manifest, read_manifest, write_manifest
from .shard import Part, Piece, Shard, write_shard

# A run that is killed at its start leaves these.
_HARMLESS = {LOCK, *LITTER}


def existing_manifest(folder: Path) -> Manifest | None:
    """None where a store can be started. Raises where the path is in use for something else."""
    if (folder / MANIFEST).is_file():
        return read_manifest(folder)
    if folder.exists() and not folder.is_dir():
        raise PylatentError(f"{folder}: is a file. Give --out a new or empty folder.")
    if folder.exists() and (
        others := {entry.name for entry in folder.iterdir() if not entry.match(PARTIAL_FILES)}
        - _HARMLESS
    ):
        raise PylatentError(
            f"{folder}: is not a store and holds other files, such as {min(others)}. "
            "Give --out a new or empty folder."
        )
    return None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Held through the kernel, so it ends with the process however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / LOCK).acquire(timeout=0)
    except filelock.Timeout:
        raise PylatentError(
            f"{folder}: another extraction is writing to it. Wait for that one, or stop it."
        ) from None
    with held:
        yield


def recipe_hash(manifest: Manifest) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(manifest["recipe"], sort_keys=True).encode())


class StoreWriter:
    """Call `begin`, then `retain` and `add`, then `finish`, all under the lock."""

    def __init__(self, folder: Path, manifest: Manifest, reuse: bool) -> None:
        self.folder = folder
        self.manifest = manifest
        self._recipe_hash = recipe_hash(manifest)
        self.shards: dict[str, list[Piece]] = {}  # the sound ones of this recipe
        for file in self._shard_files() if reuse else ():
            with suppress(PylatentError):  # a damaged shard's rows are simply redone
                shard = Shard(folder, file.stem)
                shard.check()
                if shard.metadata.get("recipe") == self._recipe_hash:
                    self.shards[file.stem] = shard.pieces()

    def begin(self) -> None:
        self.manifest["complete"] = False
        write_manifest(self.folder, self.manifest)
        (self.folder / SHARDS).mkdir(exist_ok=True)
        for file in self._shard_files():
            if file.stem not in self.shards:
                file.unlink()
        for file in self.folder.rglob(PARTIAL_FILES):
            file.unlink()

    def retain(self, update: Callable[[str, Piece], Piece | None]) -> None:
        """Replace each shard's pieces by `update(shard, piece)`, dropping those that give None."""
        rewritten = set()  # one may equal a leftover copy that is yet to be looked at
        for name, pieces in list(self.shards.items()):
            updated = [update(name, piece) for piece in pieces]
            if updated == pieces or name in rewritten:
                continue
            parts = zip(Shard(self.folder, name).parts(), updated, strict=True)
            if kept := [part._replace(piece=piece) for part, piece in parts if piece]:
                rewritten.add(self.add(kept))
            del self.shards[name]
            shard_file(self.folder, name).unlink()

    def add(self, parts: Sequence[Part]) -> str:
        name = write_shard(self.folder, self._recipe_hash, parts)
        self.shards[name] = [part.piece for part in parts]
        return name

    def finish(self, inputs: set[str], complete: bool) -> None:
        """`inputs` are the paths that the store must now hold."""
        stored = {piece.path for pieces in self.shards.values() for piece in pieces}
        if stored != inputs:
            raise RuntimeError(f"{self.folder} disagrees with its source on {min(stored ^ inputs)}")
        self.manifest["rows"], self.manifest["episodes"] = write_index(self.folder, self.shards)
        self.manifest["complete"] = complete
        write_manifest(self.folder, self.manifest)

    def _shard_files(self) -> list[Path]:
        files = (self.folder / SHARDS).glob("*")
        return sorted(file for file in files if SHARD_FILE.fullmatch(file.name))
