"""index.safetensors: where each piece is, in source order."""

from collections.abc import Container, Iterable, Sequence

import numpy as np

from ..common.paths import PathTable
from ..common.rows import Array, Arrays, narrowed, row_id
from ..io.locations import Location
from .shard import Shard
from .tensors import MappedFile, text_arrays

_COVERAGE = ("start", "stop", "input_rows", "content_hash")


class NotExactlyOnce(RuntimeError):
    """A row is missing from the shards, or is in two of them."""


def build_index(
    folder: Location, shards: Iterable[str], inputs: PathTable, failures: Container[str]
) -> Arrays:
    """Return the index. Raise unless each row of `inputs` is stored once or is in `failures`.

    Its integers have the narrowest dtypes that hold them. In the file they are int64.
    """
    if repeated := inputs.repeated():
        raise NotExactlyOnce(f"{min(repeated)} is an input twice")
    names = sorted(shards)
    pieces, strangers = _in_source_order(folder, names, inputs)
    _check_coverage(pieces, inputs, failures)
    if strangers:
        raise NotExactlyOnce(f"{min(strangers)} is stored, but is not an input")

    owners, rows = pieces.pop("owner"), pieces.pop("stop") - pieces["start"]
    del pieces["input_rows"], pieces["content_hash"]
    is_first = _is_first(owners)
    piece_starts = narrowed(np.append(0, rows.cumsum(dtype=np.int64)))
    input_pieces = narrowed(np.flatnonzero(np.append(is_first, True)))
    index = {
        "piece_starts": piece_starts,
        "piece_input": narrowed(is_first.cumsum() - 1),
        "piece_row_in_input": pieces["start"],
        "piece_shard": pieces["shard"],
        "piece_number_in_shard": pieces["number"],
        "piece_row_in_shard": pieces["row"],
        "input_pieces": input_pieces,
        "input_starts": piece_starts[input_pieces],
        "input_kind": pieces["kind"][is_first],
    }
    index |= text_arrays("input_layout", pieces.pop("layout")[is_first])
    index["input_layout_offsets"] = narrowed(index["input_layout_offsets"])
    index |= text_arrays("input_path", inputs.paths[owners[is_first]])
    return index | text_arrays("shard_name", names)


def _in_source_order(
    folder: Location, names: list[str], inputs: PathTable
) -> tuple[Arrays, list[str]]:
    """Return the columns that the index needs, and some stored paths that are not inputs."""
    keys = "owner", "shard", "number", "row", "kind", "layout", *_COVERAGE
    parts = {key: [np.empty(0, np.int8)] for key in keys}
    strangers = []
    for position, name in enumerate(names):
        shard = Shard(folder, name)
        pieces = shard.pieces()
        owners = inputs.numbers(pieces["path"])
        strangers += sorted(pieces["path"][owners < 0])[:1]
        pieces |= {"owner": owners, "row": shard.piece_starts[:-1]}
        pieces |= {"shard": np.full_like(owners, position), "number": np.arange(len(owners))}
        for key, some in parts.items():
            values = pieces[key][owners >= 0]
            some.append(values if key == "layout" else narrowed(values))
    columns = {key: np.concatenate(parts.pop(key)) for key in keys}
    order = np.lexsort((columns["start"], columns["owner"]))
    return {key: columns.pop(key)[order] for key in keys}, strangers


def _is_first(values: Array) -> Array:
    """Return whether each value starts a run of equal ones."""
    return np.append(True, values[1:] != values[:-1])[: len(values)]


def _check_coverage(pieces: Arrays, inputs: PathTable, failures: Container[str]) -> None:
    """Check each input, except those that are one whole piece, as every image file is."""
    owners = pieces["owner"]
    is_plain = np.bincount(owners, minlength=len(inputs)) == 1
    is_plain[owners[(pieces["start"] != 0) | (pieces["stop"] != pieces["input_rows"])]] = False
    others = np.flatnonzero(~is_plain)
    bounds = owners.searchsorted(others), owners.searchsorted(others, "right")
    for path, first, stop in zip(inputs.paths[others], *bounds, strict=True):
        if first < stop:
            _check_input(path, failures, *(pieces[key][first:stop].tolist() for key in _COVERAGE))
        elif path not in failures and row_id(path, 0) not in failures:
            raise NotExactlyOnce(f"no row of {path} is stored")


def _check_input(
    path: str,
    failures: Container[str],
    starts: Sequence[int],
    stops: Sequence[int],
    input_rows: Sequence[int],
    content_hashes: Sequence[int],
) -> None:
    for stop, start in zip([0, *stops], [*starts, input_rows[0]], strict=True):
        if start < stop or (len(starts) > 1 and not input_rows[0]):
            raise NotExactlyOnce(f"row {start} of {path} is stored twice")
        for row in range(stop, start):
            if row_id(path, row) not in failures:
                raise NotExactlyOnce(f"row {row} of {path} is not stored")
    if len(set(content_hashes)) > 1:
        raise NotExactlyOnce(f"the rows of {path} are from two versions of it")


class Index(MappedFile):
    """A store's index. It is mapped, so opening it costs the same at any size."""

    def __init__(self, file: Location) -> None:
        super().__init__(file)
        self.piece_starts = self["piece_starts"]
        self.piece_input = self["piece_input"]
        self.piece_row_in_input = self["piece_row_in_input"]
        self.piece_shard = self["piece_shard"]
        self.piece_number_in_shard = self["piece_number_in_shard"]
        self.piece_row_in_shard = self["piece_row_in_shard"]
        self.input_pieces = self["input_pieces"]
        self.input_starts = self["input_starts"]
        self.input_kind = self["input_kind"]
        self.input_path = self.texts("input_path")
        self.input_layout = self.texts("input_layout")
        self.shard_name = self.texts("shard_name")
