"""A shard: the rows of some pieces of inputs, with all it takes to know whose they are."""

import io
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, chain, compress
from typing import NamedTuple, cast

import numpy as np

from ..common.ragged import ragged_arrays, reshaped
from ..common.rows import Array, Arrays, Int64s, Kind
from ..common.widening import MISSING, TEXT, join_widened
from ..io.files import UNKNOWN, Stamp
from ..io.locations import Location, write_file
from ..io.urls import Url
from .files import SHARDS, checksum, checksum_of, damaged, shard_file
from .remote.descriptions import recall, remember
from .remote.ranges import RemoteFile
from .tensors import MappedFile, file_order, serialize, text_arrays

_SAFETENSORS_DTYPES = {np.dtype(f"<{code}") for code in "?bBhHiIqQefd"}
# A shard's description is its header and these arrays: all that a run reads of most shards.
_DESCRIBING = "pieces/", "rows/"
_DESCRIPTION_CHECKSUM = "description_checksum"
_BLANK = "0" * 32
# The `input_rows` of a piece that was written before its video had been read to the end.
NOT_COUNTED = -1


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


# Many pieces, as a column for each of `Piece`'s fields. A column of text has the dtype object.
Pieces = Arrays


def as_columns(pieces: Sequence[Piece]) -> Pieces:
    """Return the pieces in columns."""
    return {
        name: np.array([piece[at] for piece in pieces], _dtype_of(name))
        for at, name in enumerate(Piece._fields)
    }


def as_pieces(columns: Pieces) -> list[Piece]:
    """Return an object for each piece."""
    return list(map(Piece, *(columns[name].tolist() for name in Piece._fields)))


def _dtype_of(column: str) -> type:
    return object if column in _TEXT_COLUMNS else np.int64


class Part(NamedTuple):
    """Some pieces with their rows' data, in the same order."""

    pieces: Pieces
    latents: Arrays  # a ragged column has the dtype object
    labels: Arrays  # a column of text has the dtype object
    names: Sequence[str]  # empty unless a piece is Kind.NAMED
    side_arrays: Mapping[int, Arrays]  # by piece, for those that start an episode


class Destination(NamedTuple):
    """Where a job's shards go, and what each says of that job."""

    folder: Location
    metadata: dict[str, str]


def write_shard(destination: Destination, parts: Sequence[Part]) -> tuple[str, Pieces]:
    """Publish a shard, and return its name and its pieces."""
    arrays: Arrays = {}
    for field, values in join_columns([part.latents for part in parts]).items():
        is_ragged = values.dtype.hasobject
        arrays |= ragged_arrays(f"ragged/{field}", values) if is_ragged else {field: values}
    counts = [count_rows(part.pieces) for part in parts]
    for field, labels in join_widened([part.labels for part in parts], counts).items():
        is_text = labels.dtype == object
        arrays |= text_arrays(f"texts/{field}", labels) if is_text else {f"labels/{field}": labels}
    if any(part.names for part in parts):
        names = (part.names or [""] * count_rows(part.pieces) for part in parts)
        arrays |= text_arrays("rows/name", chain.from_iterable(names))
    pieces = join_columns([part.pieces for part in parts])
    for column, values in pieces.items():
        key = f"pieces/{column}"
        arrays |= text_arrays(key, values) if column in _TEXT_COLUMNS else {key: values}
    firsts = accumulate((len(part.pieces["path"]) for part in parts), initial=0)
    for first, part in zip(firsts, parts, strict=False):
        for number, side_arrays in part.side_arrays.items():
            for name, array in side_arrays.items():
                if array.dtype in _SAFETENSORS_DTYPES:
                    arrays[f"side/{first + number}/{name}"] = array
                else:
                    arrays[f"side_npy/{first + number}/{name}"] = _npy_bytes(array)
    data = list(serialize(arrays, destination.metadata | {_DESCRIPTION_CHECKSUM: _BLANK}))
    describing = [0, *(n for n, x in enumerate(file_order(arrays), 1) if x.startswith(_DESCRIBING))]
    data[0] = _with_checksum(data[0], _BLANK, checksum_of(data[n] for n in describing))
    name = checksum_of(data)
    write_file(file := shard_file(destination.folder, name), data)
    if isinstance(file, Url):
        starts = list(accumulate(map(len, data), initial=0))
        remember(file, [(starts[n], bytes(data[n])) for n in describing])
    return name, pieces


def _with_checksum(header: bytes | memoryview, old: str, new: str) -> bytes:
    texts = (f'"{_DESCRIPTION_CHECKSUM}":"{x}"'.encode(errors="replace") for x in (old, new))
    return bytes(header).replace(next(texts), next(texts), 1)


def count_rows(pieces: Pieces) -> int:
    """Return how many rows the pieces have in all."""
    return int((pieces["stop"] - pieces["start"]).sum())


def _npy_bytes(array: Array) -> Array:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return np.frombuffer(buffer.getvalue(), np.uint8)


class Shard(MappedFile):
    """A shard that is open for reading."""

    source_stamps: Array | None = None  # (pieces, 3): newer stamps of its unchanged inputs

    def __init__(self, folder: Location, name: str, subfolder: str = SHARDS) -> None:
        file, remote = shard_file(folder, name, subfolder), None
        self.name, self._is_described = name, True
        if isinstance(file, Url):
            self._is_described = bool(held := recall(file))
            remote = RemoteFile(file, held) if held else RemoteFile.open(file)
        super().__init__(file, remote)

    def check(self) -> None:
        """Read the whole file, and raise unless it is what was written."""
        if not isinstance(remote := self._content, RemoteFile):
            found = checksum(self.file)
        elif (found := checksum_of([data := remote.whole()])) == self.name:
            super().__init__(self.file, RemoteFile(remote.url, [(0, data)], len(data)))
            self._describe(is_checked=True)
        if found != self.name:
            raise damaged(self.file, "it fails its checksum")

    def __getitem__(self, name: str) -> Array:
        if not self._is_described and name.startswith(_DESCRIBING):
            self._describe()
        return super().__getitem__(name)

    def _describe(self, is_checked: bool = False) -> None:
        """Download its whole description, and if that is valid remember it for later opens."""
        remote = cast(RemoteFile, self._content)
        spans = sorted(self.layout(x).span for x in self.names() if x.startswith(_DESCRIBING))
        spans.insert(0, (0, self._data_start))
        header, *arrays = parts = remote.read(spans, gap=0)
        held = [(start, bytes(part)) for (start, _), part in zip(spans, parts, strict=True)]
        remote.held, self._is_described = remote.held + held, True
        wanted = self.metadata.get(_DESCRIPTION_CHECKSUM, "")
        if is_checked or checksum_of([_with_checksum(header, wanted, _BLANK), *arrays]) == wanted:
            remember(remote.url, held)

    def pieces(self) -> Pieces:
        """Return its pieces, in the order of its rows."""
        is_version_1, count = "pieces/ctime_inode" not in self.names(), len(self["pieces/kind"])

        def column(name: str) -> Array:
            if is_version_1 and name in _ABSENT_IN_VERSION_1:
                return np.full(count, _ABSENT_IN_VERSION_1[name], _dtype_of(name))
            key = f"pieces/{name}"
            return np.fromiter(self.texts(key), object) if name in _TEXT_COLUMNS else self[key]

        pieces = {name: column(name) for name in Piece._fields}
        if self.source_stamps is not None and self.source_stamps.shape == (count, 3):
            pieces |= zip(Stamp._fields, self.source_stamps.T, strict=True)
        if any(values.shape != (count,) for values in pieces.values()):
            raise damaged(self.file, "the columns of its pieces differ in length")
        return pieces

    @cached_property
    def piece_starts(self) -> Int64s:
        """Each piece's first row, then the number of rows."""
        return np.append(0, np.cumsum(self["pieces/stop"] - self["pieces/start"]))

    def row_names(self, piece: int) -> list[str]:
        """Return the names of the rows of the Kind.NAMED piece at that position."""
        start, stop = self.piece_starts[piece : piece + 2]
        return self.texts("rows/name")[start:stop] if start < stop else []

    def latents(self) -> Arrays:
        """Return all its rows of each of the model's outputs."""
        rows = np.arange(self.piece_starts[-1])
        return self.read([x for x in self.names() if "/" not in x]) | self._take_ragged(rows)

    def take_latents(self, rows: Int64s) -> Arrays:
        """Return some rows of each of the model's outputs."""
        fixed = {name: self.take(name, rows) for name in self.names() if "/" not in name}
        return fixed | self._take_ragged(rows)

    def _take_ragged(self, rows: Int64s) -> Arrays:
        columns = {}
        for key in self.names():
            if key.startswith("ragged/") and key.endswith("_shapes"):
                name, shapes = key.removesuffix("_shapes"), self.take(key, rows)
                try:
                    columns[name.partition("/")[2]] = reshaped(self.take_flat(name, rows), shapes)
                except ValueError as error:
                    raise damaged(self.file, f"its {key} do not fit the values") from error
        return columns

    def labels(self) -> Arrays:
        """Return all its rows of each of the source's columns."""
        return {
            name: np.array(list(self.texts(f"texts/{name}")), object)
            if kind in (TEXT, MISSING)
            else self[f"labels/{name}"]
            for name, kind in self.label_kinds().items()
        }

    def label_kinds(self) -> dict[str, str]:
        """Return each of those columns' dtype from the header, or MISSING if it is empty text."""
        kinds = {}
        for key in self.names():
            group, _, name = key.partition("/")
            if group == "labels":
                kinds[name] = self.layout(key).dtype.name
            elif group == "texts" and name.endswith("_bytes"):
                kinds[name.removesuffix("_bytes")] = TEXT if self.layout(key).shape[0] else MISSING
        return kinds

    def side_arrays(self, pieces: Sequence[int]) -> list[Arrays]:
        """Return the side arrays of the piece at each of those positions."""
        keys = [self._side_keys.get(piece, ()) for piece in pieces]
        stored = self.read(list(chain.from_iterable(keys)))

        def array(key: str) -> Array:
            if key.startswith("side/"):
                return stored[key].copy()
            return np.lib.format.read_array(io.BytesIO(stored[key].data))

        return [{key.split("/", 2)[2]: array(key) for key in some} for some in keys]

    def whole(self) -> Part:
        """Return all its pieces, with their data."""
        return self.part(np.ones(len(self["pieces/kind"]), bool))

    def part(self, is_kept: Array) -> Part:
        """Return the pieces that a mask keeps, with their data."""
        pieces = slice_columns(self.pieces(), is_kept)
        rows = is_kept.repeat(np.diff(self.piece_starts))
        has_names = count_rows(slice_columns(pieces, pieces["kind"] == Kind.NAMED))
        kept = enumerate(np.flatnonzero(is_kept).tolist())
        episodes = {new: old for new, old in kept if old in self._side_keys}
        return Part(
            pieces,
            slice_columns(self.latents(), rows),
            slice_columns(self.labels(), rows),
            list(compress(self.texts("rows/name"), rows)) if has_names else [],
            dict(zip(episodes, self.side_arrays(list(episodes.values())), strict=True)),
        )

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


def join_columns(parts: Sequence[Arrays]) -> Arrays:
    """Return each column with the rows of all the parts."""
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
