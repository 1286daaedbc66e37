"""The metadata of the images in a tar or zip, which is read only when it is asked for."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import xxhash

from ....common.rows import Arrays, Int64s, row_id
from ....errors import PylatentError, is_from_system
from ....io.archives import Location, MemberReader, damage_message
from ....io.compression import is_compressed, open_decompressed
from ....io.files import File
from ....io.spill import Spilled, SpillFile
from ...cache import CACHE_BYTES, Cache
from ...input import Column
from .archive_index import ArchiveIndex
from .metadata.records import MAX_BYTES, SUFFIXES, TOO_LARGE, columns_of

# The sidecars of the last few compressed archives, each in a temporary file.
_UNPACKED, _SHARE = Cache(), CACHE_BYTES // 16


class PackedMetadata:
    """An archive's sidecars and table rows. Its methods take numbers of rows in the index."""

    def __init__(self, file: File) -> None:
        self._file = file
        # These are set while the source is opened, and never after.
        self.declared: Mapping[str, Column] = {}
        self.table_rows: Spilled | None = None
        self.digest = b""  # of those
        self.tables: set[str] = set()  # its own members that were read as tables

    def set_table_rows(self, rows: Spilled) -> None:
        """Take a table's row for each of the index's rows."""
        digest = xxhash.xxh3_64()
        for row in rows.read():
            digest.update(row + b"\n")
        self.table_rows, self.digest = rows, digest.digest()

    def columns(self, index: ArchiveIndex, numbers: Int64s, is_alone: bool = False) -> Arrays:
        """Read some rows. `is_alone` says that no others will be asked for soon."""
        if not (len(index.sidecars) or self.declared):
            return {}

        def name_of(position: int, suffix: int) -> str:
            return (
                f"{row_id(str(self._file), index.keys[numbers[position]])}: its {SUFFIXES[suffix]}"
            )

        sidecars: list[list[Any]] = [[None] * len(SUFFIXES) for _ in numbers]
        with self._file.wrap_errors(), self._file.held():
            for position, suffix, data in self._find(index, numbers, is_alone):
                sidecars[position][suffix] = (
                    data
                    if isinstance(data, bytes)
                    else PylatentError(f"{name_of(position, suffix)}: {data}")
                )
        rows = self.table_rows[numbers].read() if self.table_rows else [b""] * len(numbers)
        return columns_of(sidecars, rows, self.declared, name_of)

    def _find(
        self, index: ArchiveIndex, numbers: Int64s, is_alone: bool
    ) -> Iterator[tuple[int, int, bytes | str]]:
        """Do as `_read` does, but inflate a compressed archive only once for all its rows."""
        if not len(index.sidecars):
            return
        self._file.check_unchanged()
        if is_alone or len(numbers) == len(index.keys) or not is_compressed(self._file.path):
            yield from self._read(index, numbers)
            return
        by_suffix, problems = _UNPACKED.get(self, _SHARE, partial(self._unpack, index))
        for suffix, spilled in enumerate(by_suffix):
            pairs = zip(numbers.tolist(), spilled[numbers].read(), strict=True)
            for position, (number, data) in enumerate(pairs):
                yield position, suffix, problems.get((number, suffix), data)

    def _unpack(self, index: ArchiveIndex) -> tuple[list[Spilled], dict[tuple[int, int], str]]:
        spill, problems = SpillFile(), {}
        spans = np.zeros((len(SUFFIXES), len(index.keys), 2), np.int64)
        for number, suffix, data in self._read(index, np.arange(len(index.keys))):
            if isinstance(data, str):
                problems[number, suffix] = data
            else:
                spans[suffix, number] = spill.add(data)
        spill.flush()
        return [Spilled(spill, some) for some in spans], problems

    def _read(self, index: ArchiveIndex, numbers: Int64s) -> Iterator[tuple[int, int, bytes | str]]:
        """Yield the positions of a row and a suffix, and that sidecar's bytes or its problem."""
        own = index.sidecar_numbers[numbers]
        places = np.argwhere(own >= 0)
        order = own[own >= 0].argsort(kind="stable")  # as they are in the archive
        with open_decompressed(self._file.path) as stream:
            members, last = MemberReader(stream), -1
            for (position, suffix), member in zip(
                places[order].tolist(), own[own >= 0][order].tolist(), strict=True
            ):
                if member != last:  # two images may share one
                    last, found = member, _read_member(members, index, numbers[position], member)
                yield position, suffix, found


def _read_member(members: MemberReader, index: ArchiveIndex, row: int, member: int) -> bytes | str:
    location = Location(*index.sidecars[member].tolist())
    if member in index.sidecar_problems or location.size > MAX_BYTES:
        return index.sidecar_problems.get(member, TOO_LARGE)
    _, parents = index.folders[index.folder_numbers[row]]
    try:
        return members.read(parents, location)
    except Exception as error:
        # A zip's members and nested archives are packed one by one, so the rest are valid.
        if is_from_system(error) or not (parents or location.packed_size):
            raise
        return damage_message(error)
