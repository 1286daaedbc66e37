"""index.safetensors: where each piece is, in source order."""

from collections.abc import Container, Iterable, Iterator, Sequence

import numpy as np

from ..common.paths import PathTable
from ..common.rows import Array, Arrays, Int64s, narrowed, row_id
from ..io.concurrency import IN_FLIGHT, concurrently
from ..io.locations import Location
from ..io.urls import Url
from .files import damaged
from .remote.ranges import PinnedFile
from .shard import NOT_COUNTED, Shard
from .tensors import MappedFile, TextColumn, text_arrays

_COVERAGE = ("start", "stop", "input_rows", "content_hash")
_ARRAYS = (
    "piece_starts", "piece_input", "piece_row_in_input", "piece_shard", "piece_number_in_shard",
    "piece_row_in_shard", "input_pieces", "input_starts", "input_kind", "input_path_bytes",
    "input_path_offsets", "input_layout_bytes", "input_layout_offsets", "shard_name_bytes",
    "shard_name_offsets",
)  # fmt: skip
_GUESSES = 6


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
    for position, shard in enumerate(_opened(folder, names)):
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


def _opened(folder: Location, names: list[str]) -> Iterator[Shard]:
    """Yield the shards. The pieces of remote ones are downloaded side by side."""

    def with_pieces(name: str) -> Shard:
        (shard := Shard(folder, name))["pieces/kind"]
        return shard

    step = IN_FLIGHT if isinstance(folder, Url) else 1
    for start in range(0, len(names), step):
        yield from concurrently(with_pieces, names[start : start + step])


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
    if (total := max(input_rows)) == NOT_COUNTED:
        raise NotExactlyOnce(f"the end of {path} is not stored")
    for stop, start in zip([0, *stops], [*starts, total], strict=True):
        if start < stop or (len(starts) > 1 and not total):
            raise NotExactlyOnce(f"row {start} of {path} is stored twice")
        for row in range(stop, start):
            if row_id(path, row) not in failures:
                raise NotExactlyOnce(f"row {row} of {path} is not stored")
    if len(set(content_hashes)) > 1:
        raise NotExactlyOnce(f"the rows of {path} are from two versions of it")


class Index(MappedFile):
    """A store's index. Opening it costs the same at any size.

    Its properties are whole columns. Of a remote index, its methods read only what they need.
    """

    def __init__(self, file: Location) -> None:
        super().__init__(file, PinnedFile(file) if isinstance(file, Url) else None)
        for name in _ARRAYS:
            if len(self.layout(name).shape) != 1:
                raise damaged(file, f"it has no valid {name}")

    @property
    def piece_starts(self) -> Int64s:
        """Each piece's first row, then the number of rows."""
        return self["piece_starts"]

    @property
    def piece_row_in_input(self) -> Int64s:
        """Each piece's first row in its input."""
        return self["piece_row_in_input"]

    @property
    def input_starts(self) -> Int64s:
        """Each input's first row, then the number of rows."""
        return self["input_starts"]

    @property
    def input_path(self) -> TextColumn:
        """Each input's path."""
        return self.texts("input_path")

    @property
    def shard_name(self) -> TextColumn:
        """Each shard's name."""
        return self.texts("shard_name")

    @property
    def rows(self) -> int:
        """The number of rows."""
        return int(self.take("piece_starts", np.array([self._pieces]))[0])

    @property
    def _pieces(self) -> int:
        return self.layout("piece_starts").shape[0] - 1

    def places(self, rows: Int64s) -> tuple[Int64s, Int64s]:
        """Return each row's shard, and its number there."""
        pieces, offsets = self.pieces_of(rows)
        return self.take("piece_shard", pieces), self.take("piece_row_in_shard", pieces) + offsets

    def pieces_of(self, rows: Int64s) -> tuple[Int64s, Int64s]:
        """Return each row's piece, and its number there."""
        if isinstance(self.file, Url) and len(rows) < self._pieces:
            pieces = self._search(rows)
        else:
            pieces = np.searchsorted(self.piece_starts, rows, "right") - 1
        return pieces, rows - self.take("piece_starts", pieces)

    def _search(self, rows: Int64s) -> Int64s:
        """Search by interpolation, since each step costs a request and pieces are of like size."""
        # Each row is in the pieces [low, high), which hold the rows [start, stop).
        low, high = np.zeros_like(rows), np.full_like(rows, self._pieces)
        start, stop = np.zeros_like(rows), np.full_like(rows, self.rows)
        steps = 0
        while len(left := np.flatnonzero(high - low > 1)):
            steps += 1
            share = (rows + 0.5 - start)[left] / (stop - start)[left] if steps <= _GUESSES else 0.5
            guess = (low[left] + share * (high - low)[left]).astype(int).clip(max=high[left] - 1)
            probes = np.array([guess, guess + 1])
            for probe, value in zip(probes, self.take("piece_starts", probes), strict=True):
                is_low = (value <= rows[left]) & (probe < high[left])
                is_high = ~is_low & (probe < high[left])
                low[left[is_low]], start[left[is_low]] = probe[is_low], value[is_low]
                high[left[is_high]], stop[left[is_high]] = probe[is_high], value[is_high]
        return low
