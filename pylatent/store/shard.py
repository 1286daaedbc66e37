"""A shard: the rows of some pieces of inputs, with all it takes to know whose they are."""

import io
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ..common.rows import Array, Arrays, Kind
from ..io.atomic import write_atomic
from ..io.files import UNKNOWN, Stamp
from .files import checksum, damaged, shard_file
from .tensors import MappedFile, serialize, text_arrays

_SAFETENSORS_DTYPES = {np.dtype(f"<{code}") for code in "?bBhHiIqQefd"}


class Piece(NamedTuple):
    """Rows [start, stop) of one input, and what the input was like when they were read."""

    path: str
    layout: str
    kind: int
    start: int
    stop: int
    input_rows: int
    size: int
    mtime_ns: int
    content_hash: int
    labels_hash: int
    ctime_inode: int
    unread: str  # JSON, or empty: the tally of what the input holds besides its rows

    @property
    def stamp(self) -> Stamp:
        """The version of the input that was read."""
        return Stamp(self.size, self.mtime_ns, self.ctime_inode)

    @property
    def rows(self) -> int:
        """How many rows it has."""
        return self.stop - self.start


_TEXT_COLUMNS = ("path", "layout", "unread")
_ABSENT_IN_VERSION_1 = {"ctime_inode": UNKNOWN, "unread": ""}


class Part(NamedTuple):
    """Some pieces with their rows' data, in the same order."""

    pieces: Sequence[Piece]
    latents: Arrays
    labels: Arrays  # a column of text has the dtype object
    names: Sequence[str]  # empty unless the input is Kind.NAMED
    side_arrays: Arrays  # of the first piece, if that is the start of an episode


def write_shard(folder: Path, recipe_hash: str, parts: Sequence[Part]) -> str:
    """Publish a shard and return its name."""
    arrays = {
        field: np.concatenate([part.latents[field] for part in parts]) for field in parts[0].latents
    }
    for field in parts[0].labels:
        labels = np.concatenate([part.labels[field] for part in parts])
        is_text = labels.dtype == object
        arrays |= text_arrays(f"texts/{field}", labels) if is_text else {f"labels/{field}": labels}
    if any(part.names for part in parts):
        names = (part.names or [""] * sum(piece.rows for piece in part.pieces) for part in parts)
        arrays |= text_arrays("rows/name", chain.from_iterable(names))
    pieces = [piece for part in parts for piece in part.pieces]
    columns = dict(zip(Piece._fields, zip(*pieces, strict=True), strict=True))
    for column, values in columns.items():
        if column in _TEXT_COLUMNS:
            arrays |= text_arrays(f"pieces/{column}", values)
        else:
            arrays[f"pieces/{column}"] = np.array(values, np.int64)
    firsts = accumulate((len(part.pieces) for part in parts), initial=0)
    for number, part in zip(firsts, parts, strict=False):
        for name, array in part.side_arrays.items():
            if array.dtype in _SAFETENSORS_DTYPES:
                arrays[f"side/{number}/{name}"] = array
            else:
                arrays[f"side_npy/{number}/{name}"] = _npy_bytes(array)
    data = serialize(arrays, {"recipe": recipe_hash})
    name = xxhash.xxh3_128_hexdigest(data)
    write_atomic(shard_file(folder, name), data)
    return name


def _npy_bytes(array: Array) -> Array:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return np.frombuffer(buffer.getvalue(), np.uint8)


class Shard(MappedFile):
    """A shard that is open for reading."""

    def __init__(self, folder: Path, name: str) -> None:
        super().__init__(shard_file(folder, name))

    def check(self) -> None:
        """Read the whole file, and raise unless it is what was written."""
        if checksum(self.file) != self.file.stem:
            raise damaged(self.file, "it fails its checksum")

    def pieces(self) -> list[Piece]:
        """Return its pieces, in the order of its rows."""
        is_version_1 = "pieces/ctime_inode" not in self.names()

        def column(name: str) -> Iterable[Any]:
            if is_version_1 and name in _ABSENT_IN_VERSION_1:
                return [_ABSENT_IN_VERSION_1[name]] * len(self["pieces/kind"])
            key = f"pieces/{name}"
            return self.texts(key) if name in _TEXT_COLUMNS else self[key].tolist()

        return list(map(Piece._make, zip(*map(column, Piece._fields), strict=True)))

    def row_names(self, piece: Piece) -> list[str]:
        """Return the names of a Kind.NAMED piece's rows."""
        return self.texts("rows/name")[self._rows[piece]] if piece.rows else []

    def latents(self) -> Arrays:
        """Return all its rows of each of the model's outputs."""
        return {name: self[name] for name in self.names() if "/" not in name}

    def labels(self) -> Arrays:
        """Return all its rows of each of the source's columns."""
        columns = {}
        for key in self.names():
            kind, _, name = key.partition("/")
            if kind == "labels":
                columns[name] = self[key]
            elif kind == "texts" and name.endswith("_bytes"):
                name = name.removesuffix("_bytes")
                columns[name] = np.array(list(self.texts(f"texts/{name}")), object)
        return columns

    def take(self, key: str, rows: Array) -> Array | list[str]:
        """Return some rows of a column of numbers or of text."""
        if key.startswith("texts/"):
            return list(map(self.texts(key).__getitem__, rows.tolist()))
        return self[key][rows]

    def side_arrays(self, piece: int) -> Arrays:
        """Return the side arrays of the piece at that position."""
        arrays = {}
        for key in self._side_keys.get(piece, ()):
            kind, _, name = key.split("/", 2)
            if kind == "side":
                arrays[name] = self[key].copy()
            else:
                arrays[name] = np.lib.format.read_array(io.BytesIO(self[key].data))
        return arrays

    def parts(self) -> list[Part]:
        """Return a part for each piece."""
        latents, labels, parts = self.latents(), self.labels(), []
        for number, (piece, rows) in enumerate(self._rows.items()):
            names = self.row_names(piece) if piece.kind == Kind.NAMED else []
            side_arrays = self.side_arrays(number)
            own = slice_columns(latents, rows), slice_columns(labels, rows)
            parts.append(Part([piece], *own, names, side_arrays))
        return parts

    @cached_property
    def _rows(self) -> dict[Piece, slice]:
        pieces = self.pieces()
        stops = accumulate(piece.rows for piece in pieces)
        return {p: slice(stop - p.rows, stop) for p, stop in zip(pieces, stops, strict=True)}

    @cached_property
    def _side_keys(self) -> dict[int, list[str]]:
        keys: dict[int, list[str]] = {}
        for key in self.names():
            if key.startswith(("side/", "side_npy/")):
                keys.setdefault(int(key.split("/")[1]), []).append(key)
        return keys


def slice_columns(columns: Arrays, rows: slice | Array) -> Arrays:
    """Return those rows of each column."""
    return {name: values[rows] for name, values in columns.items()}
