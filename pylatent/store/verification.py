"""What can be proved of a store from its own files."""

from collections.abc import Iterator

import numpy as np

from ..common.rows import Kind
from ..errors import PylatentError
from .files import INDEX, damaged
from .index import Index, NotExactlyOnce, build_index
from .manifest import json_hash
from .reader import Store
from .shard import Piece, Shard


def store_problems(store: Store, shards: dict[str, list[Piece]]) -> Iterator[str]:
    """Yield what is wrong with a store's files, and put the valid shards' pieces in `shards`."""
    store.check_index()
    index = Index(store.path)
    names = list(index.shard_name)
    for name in names:
        try:
            shards[name] = _checked_pieces(store, name)
        except PylatentError as error:
            yield str(error)
    if len(shards) < len(names):
        return
    try:
        rebuilt = build_index(shards, index.input_path, store.manifest["failures"])
    except NotExactlyOnce as error:
        yield str(damaged(store.path / INDEX, str(error)))
        return
    if wrong := [name for name, x in rebuilt.items() if not np.array_equal(x, index[name])]:
        yield str(damaged(store.path / INDEX, f"its {wrong[0]} disagrees with the shards"))
    counts = int(rebuilt["piece_starts"][-1]), len(rebuilt["input_kind"])
    if counts != (store.manifest["rows"], store.manifest["inputs"]):
        yield (
            f"{store.path}: holds {counts[0]:,} rows of {counts[1]:,} inputs, which is not what "
            "its manifest says. Run the extraction again."
        )


def _checked_pieces(store: Store, name: str) -> list[Piece]:
    shard, manifest = Shard(store.path, name), store.manifest
    shard.check()
    if shard.metadata.get("recipe") != json_hash(manifest["recipe"]):
        raise damaged(shard.file, "it is not of the manifest's recipe")
    pieces = shard.pieces()
    rows = sum(piece.rows for piece in pieces)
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
    for piece in pieces:
        if piece.kind == Kind.NAMED and len(set(shard.row_names(piece))) < piece.rows:
            raise PylatentError(
                f"{store.path}: two rows of {piece.path} have the same id. "
                "Give its samples distinct names, and extract again."
            )
    return pieces
