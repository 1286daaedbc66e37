"""Joining the rows of metadata tables to the images that they name."""

import json
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import IO

import numpy as np

from ....common.accounting import METADATA, Tally, add, with_examples
from ....common.rows import Int64s
from ....common.widening import MISSING, common_dtype, kind_of
from ....errors import Ambiguous, PylatentError
from ....io.archives import without_suffix
from ....io.files import File
from ....io.remote import resolved
from ....io.spill import Spilled, SpillFile
from ...columns import LABEL_NAMES
from ...input import Column
from ...listing.files import Listing, folder_of, is_hidden_member, join_path, name_of
from .archive import ImageArchive
from .metadata.classes import TableClasses, read_classes
from .metadata.records import MAX_COLUMNS, Record, as_record, is_given
from .metadata.sidecars import folded
from .metadata.table_files import READERS, name_columns, read_table

_DRIVE_OR_URL = re.compile(r"\w+:[/\\]")
_AMBIGUOUS = -1


class Tables:
    """The tables of a collection, whose rows wait in a temporary file.

    Images are numbered end to end: the loose ones, and then the rows of each archive's index.
    """

    def __init__(
        self,
        listing: Listing,
        loose: list[str],
        packed: Sequence[ImageArchive],
        read: Sequence[ImageArchive],
    ) -> None:
        self._listing, self._loose, self._packed = listing, loose, packed
        self.absent: dict[str, None] = {}  # the paths that rows name and the source lacks
        self._kinds: dict[str, set[str]] = {}
        self._counts = Counter[str]()  # of the images that have a value in each column
        self._unread: Tally = {}  # by table: the files that it names and that are not read
        for path in listing.metadata_files(*READERS):
            if name_of(path).lower() in READERS:
                with (file := File(listing.root / path)).wrap_errors():
                    file.check_regular()
                    with file.path.open("rb") as stream:
                        if self._add(path, stream):
                            listing.mark_ignored(METADATA, [path])
        for archive in self._archives if any(x.index.tables for x in read) else ():
            for member in archive.index.tables:
                with archive.open_member(member) as stream:
                    try:
                        if self._add(f"{archive.path}/{member.path}", stream):
                            archive.metadata.tables.add(member.path)
                    except Ambiguous as error:
                        raise Ambiguous(f"{member.path}: {error}") from None
        for path, files in self._unread.items():
            listing.notes.append(
                f"{path} has rows for files that are not read: {with_examples(files)}."
            )
        self.loose_rows = Spilled(b"", np.broadcast_to(0, (len(loose), 2)))
        self.has_row = np.zeros(len(loose), bool)  # for each loose image
        self.columns: dict[str, Column] = {}
        if "_spans" in vars(self):
            self._hand_out()

    def _hand_out(self) -> None:
        self._spill.flush()
        spans = self._spans[: len(self._loose)]
        self.loose_rows, self.has_row = Spilled(self._spill, spans), spans[:, 1] > 0
        for archive, spans in self.by_archive(self._spans).items():
            archive.metadata.set_table_rows(Spilled(self._spill, spans))
        for name, kinds in self._kinds.items():
            lacking = {MISSING} if self._counts[name] < len(self._spans) else set()
            if kinds or not re.fullmatch(r"column_\d+|_\d+", name):  # a spreadsheet's empty column
                self.columns[name] = Column(common_dtype(kinds | lacking))
        for name in "_numbers", "_by_folded":
            vars(self).pop(name, None)

    def classes(self, label_key: str | None) -> TableClasses | None:
        """Return the classes in the column `label_key`, or else in one named `label`."""
        usual = (x for x in self.columns if x.lower().removeprefix("source_") in LABEL_NAMES)
        for name in as_record({label_key: None}) if label_key else usual:
            if name in self.columns:
                rows = Spilled(self._spill, self._spans)
                if found := read_classes(rows, len(self._spans), name):
                    return found
        return None

    def by_archive(self, values: Int64s) -> dict[ImageArchive, Int64s]:
        """Return each archive's part of an array that has an element for each image."""
        edges = np.cumsum([len(self._loose), *(len(x.index.keys) for x in self._archives)])
        return dict(zip(self._archives, np.split(values, edges)[1:-1], strict=True))

    @cached_property
    def _archives(self) -> list[ImageArchive]:
        """All that can be read, since a row may name a member of any."""
        valid = []
        for archive in self._packed:
            with suppress(PylatentError):  # it fails when it is read
                valid += [archive] if archive.index.keys else []
        return valid

    @cached_property
    def _spill(self) -> SpillFile:
        return SpillFile()

    @cached_property
    def _spans(self) -> Int64s:
        count = len(self._loose) + sum(len(x.index.keys) for x in self._archives)
        return np.zeros((count, 2), np.int64)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        """Each image's number by its path. A member is also where unpacking would put it."""
        numbers, start = {path: n for n, path in enumerate(self._loose)}, len(self._loose)
        for archive in self._archives:
            members = archive.index.paths.split("\0")
            for folder in archive.path, folder_of(archive.path), without_suffix(archive.path):
                for number, member in enumerate(members, start):
                    first = numbers.setdefault(path := join_path(folder, member), number)
                    if len(self._loose) <= first < start:
                        numbers[path] = _AMBIGUOUS
            start += len(members)
        return numbers

    @cached_property
    def _by_folded(self) -> dict[str, int]:
        numbers: dict[str, int] = {}
        for path, number in self._numbers.items():
            if numbers.setdefault(key := folded(path).strip(), number) != number:
                numbers[key] = _AMBIGUOUS
        return numbers

    def _add(self, table: str, stream: IO[bytes]) -> bool:
        """Read a table, and return whether it names images."""
        folder, has_names, found, absent = folder_of(table), False, 0, list[str]()
        unnamed = None
        for place, row in read_table(name_of(table), stream):
            columns = name_columns(row)
            names = [row.pop(column) for column in columns]
            if not (names := [name for name in names if is_given(name)]):
                unnamed = unnamed or place
                continue
            has_names, record = True, as_record(row)
            for name in map(str, names):
                path, number = self._find(folder, name, place)
                if number is not None:
                    self._set(number, record, f"{place} names {name}")
                    found += 1
                elif self._is_absent(table, path):
                    absent.append(path)
        if not has_names:
            self._listing.notes.append(
                f"{table} is not read, since it has no file_name column that names images."
            )
        elif unnamed:
            raise Ambiguous(f"{unnamed} has no file_name. Fill that in, or remove the row.")
        elif absent and not found:
            for archive in self._packed:
                _ = archive.index  # if one cannot be read, its own error is the likelier cause
            raise Ambiguous(
                f"names no image that is there, such as {absent[0]}. Give each file_name with its "
                "suffix and relative to this file, or leave this file out with `exclude`."
            )
        self.absent |= dict.fromkeys(absent)
        return has_names

    def _find(self, folder: str, name: str, place: str) -> tuple[str, int | None]:
        """Return the path that a row names, and the number of the image there if there is one."""
        if (number := self._numbers.get(path := join_path(folder, name))) is None:
            path = posixpath.normpath(posixpath.join(folder, name.strip().replace("\\", "/")))
            if path.startswith("/"):
                path = path.removeprefix(f"{self._listing.root.absolute()}/")
                path = path.removeprefix(f"{resolved(self._listing.root)}/")
            if (number := self._numbers.get(path)) is None:
                number = self._by_folded.get(folded(path))
        if number == _AMBIGUOUS:
            raise Ambiguous(
                f"{place} names {name}, which fits several images. Give its exact path."
            )
        if number is None and (path.startswith(("/", "../")) or _DRIVE_OR_URL.match(name)):
            raise Ambiguous(
                f"{place} names {name}, which is outside the source. Make that relative to this "
                "file, or name a folder that holds both."
            )
        return path, number

    def _is_absent(self, table: str, path: str) -> bool:
        """Return whether a path that is no image must fail. Count it if nothing else accounts."""
        listing = self._listing
        if listing.excludes(path) or (listing.pattern and not listing.pattern.matches(path)):
            return False
        if listing.would_hold(path) and not is_hidden_member(path) and path not in self._others:
            return True
        add(self._unread, table, path)
        return False

    @cached_property
    def _others(self) -> set[str]:
        """The source's files that are no loose images."""
        return {path for path in self._listing.paths if path not in self._numbers}

    def _set(self, number: int, record: Record, row: str) -> None:
        start, stop = self._spans[number].tolist()
        merged = json.loads(self._spill[start:stop]) if stop else {}
        for name, value in record.items():
            kinds = self._kinds.setdefault(name, set())
            if not is_given(value):
                continue
            if name not in merged:
                kinds.add(kind_of(value))
                self._counts[name] += 1
            if merged.setdefault(name, value) != value:
                raise Ambiguous(
                    f"{row}, to which an earlier row gives another {name}. Keep one row for each "
                    "image; several captions can be the lines of one."
                )
        if len(self._kinds) > MAX_COLUMNS:
            raise Ambiguous(f"has over {MAX_COLUMNS:,} columns. Remove some.")
        self._spans[number] = self._spill.add(json.dumps(merged, sort_keys=True).encode())
