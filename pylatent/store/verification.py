"""What can be proved of a store from its own files."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from ..common.paths import PathTable
from ..common.ragged import are_finite
from ..common.rows import Array, Kind
from ..errors import PylatentError
from ..io.concurrency import concurrently, most_in_flight
from .files import INDEX, MANIFEST, checksum, damaged
from .index import Index, NotExactlyOnce, build_index
from .manifest import json_hash, same_store
from .reader import Store
from .shard import Shard, count_rows
from .versions import intact_manifest, newest_number
from .writing.checks import report_damage


def store_problems(store: Store) -> Iterator[str]:
    """Yield what is wrong with a store's files."""
    folder, file = store.path, store.version.index.file
    # The index is mapped anew for each use, so that what was read of it does not stay in memory.
    store.version._replace(index=Index(file)).check(folder)
    yield from _problems_of_copies(store)
    names = list(Index(file).shard_name)
    found = concurrently(partial(_shard_problem, store), names, most_in_flight(folder))
    if problems := [*filter(None, found)]:
        yield from problems
        return
    inputs = PathTable(Index(file).input_path)
    try:
        rebuilt = build_index(folder, names, inputs, store.manifest["failures"])
    except NotExactlyOnce as error:
        yield str(damaged(file, str(error)))
        return
    del inputs
    if wrong := [key for key, x in rebuilt.items() if not np.array_equal(x, Index(file)[key])]:
        yield str(damaged(file, f"its {wrong[0]} disagrees with the shards"))
    counts = int(rebuilt["piece_starts"][-1]), len(rebuilt["input_kind"])
    if counts != (store.manifest["rows"], store.manifest["inputs"]):
        yield (
            f"{folder}: holds {counts[0]:,} rows of {counts[1]:,} inputs, which is not what "
            "its manifest says. Run the extraction again."
        )


def _problems_of_copies(store: Store) -> list[str]:
    """Other programs read the copies at the top of the folder."""
    folder, manifest = store.path, intact_manifest(store.path, MANIFEST)
    is_right = {
        MANIFEST: manifest and same_store(manifest, store.manifest),
        INDEX: checksum(folder / INDEX) == store.manifest["index_checksum"],
    }
    if newest_number(folder) > store.version.number:  # they are a later version's
        return []
    reason = "it fails its checksum, or is out of date"
    return [str(damaged(folder / name, reason)) for name, is_so in is_right.items() if not is_so]


def _shard_problem(store: Store, name: str) -> str | None:
    try:
        _check_shard(store, name)
    except PylatentError as error:
        report_damage(store.path, name)
        return str(error)
    return None


def _check_shard(store: Store, name: str) -> None:
    shard, manifest = Shard(store.path, name), store.manifest
    shard.check()
    if shard.metadata.get("recipe") != json_hash(manifest["recipe"]):
        raise damaged(shard.file, "it is not of the manifest's recipe")
    pieces = shard.pieces()
    rows = count_rows(pieces)
    for arrays, columns in (
        (latents := shard.latents(), manifest["fields"]),
        (shard.labels(), manifest["label_fields"]),
    ):
        if arrays.keys() != columns.keys() or not all(
            len(values) == rows and _is_like(values, columns[name])
            for name, values in arrays.items()
        ):
            raise damaged(shard.file, "its fields are not those of the manifest")
    if not all(are_finite(values).all() for values in latents.values()):
        raise damaged(shard.file, "it holds NaN or infinity")
    for number in np.flatnonzero(pieces["kind"] == Kind.NAMED).tolist():
        if len(set(names := shard.row_names(number))) < len(names):
            raise PylatentError(
                f"{store.path}: two rows of {pieces['path'][number]} have the same id. "
                "Give its samples distinct names, and extract again."
            )


def _is_like(values: Array, column: Mapping[str, Any]) -> bool:
    """Tell whether each row has the column's dtype and shape, in which None is any length."""
    dtype, shape = column["dtype"].replace("str", "object"), column["shape"]
    if None not in shape:
        return bool(values.dtype == dtype and values.shape[1:] == tuple(shape))
    return values.dtype.hasobject and all(
        (row.dtype, row.ndim) == (dtype, len(shape))
        and all(wanted in (None, side) for wanted, side in zip(shape, row.shape, strict=True))
        for row in values
    )
