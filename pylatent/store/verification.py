"""What can be proved of a store from its own files."""

from collections.abc import Iterator

import numpy as np

from ..common.paths import PathTable
from ..common.rows import Kind
from ..errors import PylatentError
from .files import INDEX, damaged
from .index import Index, NotExactlyOnce, build_index
from .manifest import json_hash
from .reader import Store
from .shard import Shard, count_rows


def store_problems(store: Store) -> Iterator[str]:
    """Yield what is wrong with a store's files."""
    store.check_index()
    # The index is mapped anew for each use, so that what was read of it does not stay in memory.
    names, are_valid = list(Index(store.path).shard_name), True
    for name in names:
        try:
            _check_shard(store, name)
        except PylatentError as error:
            are_valid = False
            yield str(error)
    if not are_valid:
        return
    inputs = PathTable(Index(store.path).input_path)
    try:
        rebuilt = build_index(store.path, names, inputs, store.manifest["failures"])
    except NotExactlyOnce as error:
        yield str(damaged(store.path / INDEX, str(error)))
        return
    del inputs
    if wrong := [
        key for key, x in rebuilt.items() if not np.array_equal(x, Index(store.path)[key])
    ]:
        yield str(damaged(store.path / INDEX, f"its {wrong[0]} disagrees with the shards"))
    counts = int(rebuilt["piece_starts"][-1]), len(rebuilt["input_kind"])
    if counts != (store.manifest["rows"], store.manifest["inputs"]):
        yield (
            f"{store.path}: holds {counts[0]:,} rows of {counts[1]:,} inputs, which is not what "
            "its manifest says. Run the extraction again."
        )


def _check_shard(store: Store, name: str) -> None:
    shard, manifest = Shard(store.path, name), store.manifest
    shard.check()
    if shard.metadata.get("recipe") != json_hash(manifest["recipe"]):
        raise damaged(shard.file, "it is not of the manifest's recipe")
    pieces = shard.pieces()
    rows = count_rows(pieces)
    for arrays, columns in (
        (shard.latents(), manifest["fields"]),
        (shard.labels(), manifest["label_fields"]),
    ):
        wanted = {
            name: (np.dtype(c["dtype"].replace("str", "object")), (rows, *c["shape"]))
            for name, c in columns.items()
        }
        if {name: (values.dtype, values.shape) for name, values in arrays.items()} != wanted:
            raise damaged(shard.file, "its fields are not those of the manifest")
    if not all(np.isfinite(values).all() for values in shard.latents().values()):
        raise damaged(shard.file, "it holds NaN or infinity")
    for number in np.flatnonzero(pieces["kind"] == Kind.NAMED).tolist():
        if len(set(names := shard.row_names(number))) < len(names):
            raise PylatentError(
                f"{store.path}: two rows of {pieces['path'][number]} have the same id. "
                "Give its samples distinct names, and extract again."
            )
