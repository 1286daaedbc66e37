"""Whether an existing store is this job's, and whether its rows may be dropped."""

from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from ...common.accounting import some_of
from ...common.messages import counted
from ...common.rows import Kind, row_id
from ...datasets import Dataset, Input
from ...datasets.objects import items
from ...datasets.objects import opening as objects
from ...errors import PylatentError
from ...io.files import UNKNOWN
from ...models.inference.reference import Reference
from ...store.manifest import Manifest
from ...store.writing.writer import StoreWriter
from . import migration
from .recheck import changed_output
from .valid import StoredPiece, ValidPieces, valid_pieces

_REMEDY = "Use another `out`, or `overwrite=True` to start it afresh."


class OtherStore(PylatentError):
    """The store has another recipe or source, so only `overwrite` may replace it."""


def scan_store(
    writer: StoreWriter,
    previous: Manifest | None,
    wanted: Manifest,
    dataset: Dataset,
    reference: Reference,
) -> ValidPieces:
    """Return the stored pieces that can stay. Raise if the store is not this job's."""
    folder = writer.folder
    if previous:
        recipes = (
            migration.comparable(m["recipe"], dataset.is_encoded) for m in (previous, wanted)
        )
        if found := list(differences(*recipes)):
            raise OtherStore(f"{folder}: was made with {'; '.join(found)}. {_REMEDY}")
    writer.read_shards()
    if not previous and writer.has_other_recipes:
        raise OtherStore(f"{folder}: was made with another model or other options. {_REMEDY}")
    before = previous["source"]["path"] if previous else ""
    moved = not (previous and _is_same_place(previous["source"], wanted["source"], dataset))
    valid = valid_pieces(folder, dataset, writer.shards, writer.open, not moved, migrate=True)
    states = valid.shards.values()
    # At another path, only a source that holds all that is stored is the same one, moved.
    strict = moved and bool(previous or not any(state.is_valid.any() for state in states))
    is_unrelated = all((state.owners < 0).all() for state in states)
    if dataset.format == items.FORMAT and not strict:
        is_unrelated = not _has_a_stored_image(valid)
    if (strict or is_unrelated) and (lost := _lost_paths(valid)):
        raise OtherStore(
            f"{folder}: was made from another source{f', {before}' if before else ''} "
            f"({min(lost)} is missing or different here). {_REMEDY}"
        )
    if change := changed_output(valid, dataset, reference, wanted["recipe"]):
        raise OtherStore(
            f"{folder}: was made with another model of the same weights, or another image library: "
            f"{change}. {_REMEDY}"
        )
    return valid


def _is_same_place(stored: Mapping[str, Any], wanted: Mapping[str, Any], dataset: Dataset) -> bool:
    """Tell whether the source is where it was. A pattern may have been narrowed to one file."""
    if stored["path"] == wanted["path"]:
        # A list or a dataset in Python has no place, and is known by its rows alone.
        return bool(stored["path"]) or stored["format"] == wanted["format"] in objects.FORMATS
    folder, _, name = wanted["path"].rpartition("/")
    had_pattern = "pattern" in (stored.get("options") or {})
    is_one_file = len(dataset.by_path) == 1 and name in dataset.by_path
    return had_pattern and is_one_file and folder == stored["path"]


def _has_a_stored_image(valid: ValidPieces) -> bool:
    """Tell items that were changed or reordered from others that only have the same positions."""
    if any(state.is_valid.any() for state in valid.shards.values()):
        return True
    stored = {piece.content_hash for *_, piece in valid.read_lost()}
    present = (valid.inputs.at(number).content_hash() for number in range(len(valid.inputs)))
    return bool(stored) and not stored.isdisjoint(present)


def _lost_paths(valid: ValidPieces) -> set[str]:
    """Return the paths with no valid piece, except the same files whose rows are read otherwise."""
    hashes = {piece.path: piece.content_hash for *_, piece in valid.read_lost()}
    lost = set(hashes)
    for path in filter(hashes.__contains__, valid.inputs) if lost else ():
        with suppress(OSError, PylatentError):
            if valid.inputs[path].content_hash() != hashes[path]:
                break
            lost.remove(path)
    return lost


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


def refuse_to_drop_rows(valid: ValidPieces) -> None:
    """Raise if the store has rows of files or members that have gone, as after a failed mount."""
    if gone := gone_rows(valid, valid.shards):
        raise PylatentError(
            f"{valid.folder}: holds {counted(sum(gone.values()), 'row')} of "
            f"{counted(len(gone), 'file')} that the source has lost or that this command leaves "
            f"out ({some_of(list(gone))}). Nothing was changed. Restore the files, or drop their "
            "rows with `prune=True`."
        )


def gone_rows(valid: ValidPieces, shards: Container[str]) -> dict[str, int]:
    """Return how many rows those shards have of each file or member that has gone."""
    inputs = valid.inputs
    doubtful: dict[str, list[StoredPiece]] = {}
    for entry in valid.read_lost():
        if entry.piece.rows and entry.shard in shards:
            doubtful.setdefault(entry.piece.path, []).append(entry)
    gone: dict[str, int] = {}
    for path, stored in sorted(doubtful.items()):
        if path in inputs and not inputs[path].file.is_missing:
            gone |= dict.fromkeys(_lost_members(valid, inputs[path], stored), 1)
        # A broken link to a folder is listed in the place of its files, and fails by name.
        elif inputs.keys().isdisjoint(map(str, PurePosixPath(path).parents)):
            gone[path] = sum(piece.rows for *_, piece in stored)
    return gone


def _lost_members(valid: ValidPieces, source: Input, stored: list[StoredPiece]) -> list[str]:
    """Return the stored ids that an archive no longer has."""
    first = stored[0].piece
    with suppress(OSError, PylatentError):  # then it fails by name, and its rows stay
        if first.kind != Kind.NAMED:
            return []
        if first.ctime_inode == UNKNOWN and first.content_hash == source.content_hash():
            return []  # version 1 had other keys for the same members
        present = set(source.names(np.arange(source.rows)))
        names = (name for shard, at, _ in stored for name in valid.open(shard).row_names(at))
        return [row_id(source.path, name) for name in names if name not in present]
    return []
