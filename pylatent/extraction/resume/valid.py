"""The pieces of a store that can stay, held in a few bytes for each image file."""

import json
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache, partial
from itertools import chain, compress, starmap
from typing import NamedTuple

import numpy as np

from ...common.accounting import MORE_FRAMES
from ...common.rows import Array, Arrays, Kind, narrowed
from ...datasets import Dataset, Input
from ...errors import PylatentError
from ...io.files import UNKNOWN, Stamp
from ...io.locations import Location
from ...io.urls import is_outage
from ...store.shard import Piece, Pieces, Shard, as_columns, as_pieces, slice_columns
from ..job import LabelHasher, unread_text
from . import migration
from .relabel import are_readable

OpenShard = Callable[[str], Shard]


class StoredPiece(NamedTuple):
    """A piece as it is stored, with its shard and its number in that shard."""

    shard: str
    number: int
    piece: Piece


class ShardState(NamedTuple):
    """What is known of a shard's pieces. Each array has an element for each piece."""

    owners: Array  # its path's number in the source, or -1 if that has gone
    is_valid: Array
    has_rows: Array
    is_relabelled: Array
    changes: Arrays  # the columns in which a valid piece now differs from the stored one
    # The valid pieces as they now are, except for image files that hold nothing unread.
    described: list[Piece]


class ValidPieces:
    """Which of a store's pieces are valid. The pieces themselves are left in the shards."""

    def __init__(self, folder: Location, dataset: Dataset, open_shard: OpenShard) -> None:
        self.folder, self.inputs, self.open = folder, dataset.by_path, open_shard
        self.shards: dict[str, ShardState] = {}

    def add_new(self, shard: str, pieces: Pieces) -> None:
        """Take in a shard that has just been written."""
        owners = self.inputs.table.numbers(pieces["path"])
        self.shards[shard] = _state(owners, np.ones(len(owners), bool), pieces, pieces)

    def described(self) -> Iterator[Piece]:
        """Yield the valid pieces, except for image files that hold nothing unread."""
        return (piece for state in self.shards.values() for piece in state.described)

    def paths_with(self, choose: Callable[[ShardState], Array]) -> Array:
        """Return whether each of the source's paths has a piece for which `choose` is true."""
        found = np.zeros(len(self.inputs), bool)
        for state in self.shards.values():
            found[state.owners[choose(state) & (state.owners >= 0)]] = True
        return found

    def paths_with_rows(self) -> Array:
        """Return whether each of the source's paths has valid rows."""
        return self.paths_with(lambda state: state.is_valid & state.has_rows)

    def read(self, choose: Callable[[ShardState], Array]) -> Iterator[StoredPiece]:
        """Read the pieces for which `choose` is true from their shards."""
        for name, state in self.shards.items():
            yield from _read(self.open, name, choose(state))

    def read_lost(self) -> Iterator[StoredPiece]:
        """Read the pieces of the paths that have no valid one."""
        is_kept = np.append(self.paths_with(lambda state: state.is_valid), False)  # for -1
        return self.read(lambda state: ~is_kept[state.owners])


def _read(open_shard: OpenShard, name: str, is_chosen: Array) -> Iterator[StoredPiece]:
    if numbers := np.flatnonzero(is_chosen).tolist():
        pieces = as_pieces(slice_columns(open_shard(name).pieces(), is_chosen))
        yield from map(partial(StoredPiece, name), numbers, pieces)


def _state(owners: Array, is_valid: Array, stored: Pieces, now: Pieces) -> ShardState:
    differs = {key: is_valid & (x != stored[key]) for key, x in now.items() if x is not stored[key]}
    is_described = is_valid & ((now["kind"] != Kind.FILES) | now["unread"].astype(bool))
    return ShardState(
        owners=narrowed(owners),
        is_valid=is_valid,
        has_rows=now["start"] < now["stop"],
        is_relabelled=differs.get("labels_hash", np.zeros_like(is_valid)),
        changes={key: now[key] for key, where in differs.items() if where.any()},
        described=as_pieces(slice_columns(now, is_described)),
    )


def valid_pieces(
    folder: Location,
    dataset: Dataset,
    shards: Iterable[str],
    open_shard: OpenShard,
    trust_stamps: bool,
    migrate: bool,
) -> ValidPieces:
    """Return the pieces whose input is unchanged, with no row in two of them.

    Of two equal pieces, it keeps the one whose shard comes first. `migrate` leaves out those
    of version 1 that are better encoded again.
    """
    valid = ValidPieces(folder, dataset, open_shard)
    inputs, opened = valid.inputs, lru_cache(2)(open_shard)
    owners = {
        name: narrowed(inputs.table.numbers(opened(name).pieces()["path"])) for name in shards
    }
    if not owners:
        return valid
    labels_hashes = np.concatenate(list(map(LabelHasher(dataset), dataset.inputs)))
    everyone = np.concatenate([own[own >= 0] for own in owners.values()])
    is_split = np.append(np.bincount(everyone, minlength=len(inputs)) > 1, False)  # for -1

    def check(owner: int, stored: list[StoredPiece]) -> Iterator[StoredPiece]:
        source = inputs.at(owner)
        is_new = [entry.piece.ctime_inode != UNKNOWN for entry in stored]
        if migrate and not all(is_new) and migration.may_be_misread(source):
            stored = list(compress(stored, is_new))
        try:
            if stored:
                labels_hash = int(labels_hashes[owner])
                yield from _unchanged(source, stored, labels_hash, trust_stamps, opened)
        except (OSError, PylatentError) as error:  # reading it will fail too, and say why
            if is_outage(error):
                raise

    # The pieces of one input are checked together, so those that have others come first.
    by_owner: dict[int, list[StoredPiece]] = {}
    for name, own in owners.items():
        for entry in _read(opened, name, is_split[own]):
            by_owner.setdefault(int(own[entry.number]), []).append(entry)
    by_shard: dict[str, list[StoredPiece]] = {name: [] for name in owners}
    for entry in chain.from_iterable(starmap(check, by_owner.items())):
        by_shard[entry.shard].append(entry)

    for name, own in owners.items():
        stored = opened(name).pieces()
        is_alone, is_valid = (own >= 0) & ~is_split[own], np.zeros(len(own), bool)
        if trust_stamps:  # unchanged image files need no more than this
            stamps = np.stack([stored[key][is_alone] for key in Stamp._fields], 1)
            is_valid[is_alone] = (stamps == inputs.file_stamps(own[is_alone])).all(1)
        now = {key: values.copy() for key, values in stored.items()}
        now["labels_hash"][is_valid] = labels_hashes[own[is_valid]]
        checked = by_shard.pop(name)
        for entry in _read(opened, name, is_alone & ~is_valid):
            checked += check(int(own[entry.number]), [entry])
        numbers = [entry.number for entry in checked]
        is_valid[numbers] = True
        for key, values in as_columns([entry.piece for entry in checked]).items():
            now[key][numbers] = values
        # An image whose sidecar has gone bad is read again, and so fails as a new one would.
        is_edited = is_valid & (now["labels_hash"] != stored["labels_hash"])
        is_valid[is_edited] = are_readable(dataset, own[is_edited].astype(np.int64))
        valid.shards[name] = _state(own, is_valid, stored, now)
    return valid


def _unchanged(
    source: Input,
    stored: list[StoredPiece],
    labels_hash: int,
    trust_stamps: bool,
    opened: OpenShard,
) -> list[StoredPiece]:
    """Return an input's valid pieces, with its present stamp and labels."""
    stamp, first = source.stamp(), stored[0].piece
    # A stamp is trusted only for an input that was read to its end, where its own checksum is.
    is_trusted = (
        trust_stamps
        and sum(piece.rows for *_, piece in stored) == max(piece.input_rows for *_, piece in stored)
        and (len(stored) == 1 or len(_without_overlaps(stored)) == len(stored))
        and all((p.stamp, p.content_hash) == (stamp, first.content_hash) for *_, p in stored)
    )
    content_hash = source.content_hash if len(stored) == 1 else cache(source.content_hash)
    unchanged = [
        entry
        for entry in stored
        if (entry.piece.size == stamp.size or source.hashes_images_only)
        and (is_trusted or entry.piece.content_hash == content_hash())
        and (is_trusted or source.kind == Kind.FILES or _has_same_rows(source, entry, opened))
    ]
    valid: list[StoredPiece] = []
    for shard, number, piece in _without_overlaps(unchanged):
        own = source.labels_hash(labels_hash, piece.labels_hash if is_trusted else None)
        present = {**stamp._asdict(), "labels_hash": own}
        if is_trusted or source.kind == Kind.FILES:
            updated = piece._replace(**present)
        else:
            # Only decoding finds further frames, so what was found of those stays.
            frames = json.loads(piece.unread or "{}").get(MORE_FRAMES)
            unread = {} if valid else source.unread()
            text = unread_text(unread | ({MORE_FRAMES: frames} if frames else {}))
            updated = piece._replace(**present, layout=source.layout, unread=text)
        valid.append(StoredPiece(shard, number, updated))
    return valid


def _without_overlaps(stored: list[StoredPiece]) -> list[StoredPiece]:
    """Return the pieces that cover the most rows once, in order; of equal ones, the earlier.

    A kill before a commit, or two processes that do the same work, leave rows twice.
    """
    stored = sorted(stored, key=lambda entry: entry.piece.stop)
    stops = [max(entry.piece.stop, 1) for entry in stored]  # an empty episode is kept once
    before = [bisect_right(stops, entry.piece.start) for entry in stored]
    most = [0]  # the rows that the first n pieces can cover
    for entry, earlier in zip(stored, before, strict=True):
        most.append(max(most[-1], most[earlier] + max(entry.piece.rows, 1)))
    chosen, count = [], len(stored)
    while count:
        if most[count] > most[count - 1]:
            chosen.append(stored[count - 1])
            count = before[count - 1]
        else:
            count -= 1
    return chosen[::-1]


def _has_same_rows(source: Input, entry: StoredPiece, opened: OpenShard) -> bool:
    """Options and the rest of the source decide which of an archive's members are its rows."""
    shard, number, piece = entry
    if source.can_stream:  # its hash and the recipe decide its rows, and counting is slow
        return piece.kind == source.kind
    if (piece.input_rows, piece.kind) != (source.rows, source.kind):
        return False
    rows = np.arange(piece.start, piece.stop)
    return piece.kind != Kind.NAMED or opened(shard).row_names(number) == source.names(rows)
