"""Deciding what each member of an archive is, and reading the labels among them."""

from codecs import BOM_UTF8
from collections.abc import Callable
from enum import IntEnum, auto
from functools import partial
from typing import NamedTuple

import numpy as np

from ....common import accounting
from ....common.accounting import Tally
from ....common.rows import picked
from ....io.archives import NOWHERE, Member, Parents, Run
from ....io.files import File
from ...format import Options
from ...listing import kinds
from ...listing.files import name_of
from . import webdataset
from .metadata.records import SUFFIXES
from .metadata.table_files import READERS

# From some members' paths to why each is skipped unread, by position, for those that are.
SkipReasons = Callable[[list[str]], dict[int, str]]

_MAX_LABEL_DIGITS = 18  # which always fit into int64
_SIDECAR = "sidecar"  # a member that may be one, and is accounted for once the rows are known


class Role(IntEnum):
    """What a member is to the rows."""

    IMAGE = auto()
    OTHER_IMAGE = auto()
    LABEL = auto()
    OTHER = auto()
    LOOSE = auto()  # a row that is no WebDataset sample
    REPEAT = auto()  # a row that fails, since its name is taken
    NONE = auto()


class _Use(NamedTuple):
    """What becomes of a member."""

    role: Role
    detail: str = ""  # a label's field, the kind of a row, or why another member is ignored


class MemberTable:
    """An archive's members as columns, since an object for each would hold the GIL too long."""

    def __init__(self, file: File, path: str, options: Options, reasons: SkipReasons) -> None:
        self.file, self._path, self._reasons = file, path, reasons
        self.field = options.key and options.key.lower()
        label_key = options.label_key
        self._label_fields = (label_key.lower(),) if label_key else webdataset.LABEL_FIELDS
        self._is_label_named = bool(label_key)
        self.paths: list[str] = []
        self.parents: list[Parents] = []
        self.locations = [np.empty((0, len(NOWHERE)), np.int64)]
        self.roles = [np.empty(0, np.int64)]
        self.labels = [np.empty((0, 2), np.int64)]  # a label's value and its field's number
        self.fields: dict[str, int] = {}  # those numbers
        self.problems: dict[int, str] = {}  # by a member's number
        self.text_fields: dict[str, str] = {}  # a message for each label field that holds text
        self.excluded: list[str] = []
        self.folders: list[str] = []
        self.data_kinds: dict[str, str] = {}  # by path
        self.unread: Tally = {}
        self.sidecars: list[int] = []
        self.tables: list[Member] = []

    def add(self, run: Run) -> None:
        """Take in the archive's next members."""
        if run.in_zip and run.parents and self.field and len(run.paths) > 1:
            # Reading its labels field by field would inflate the outer archive again for each.
            for numbers in np.arange(len(run.paths))[:, None]:
                self.add(run.select(numbers))
            return
        reasons, first = self._reasons(run.paths), len(self.paths)
        if run.member(0).is_folder:
            self.folders += [] if reasons else [run.paths[0][:-1]]
            return
        if reasons:
            run = self._without_skipped(run, reasons)
        roles, labels = np.empty(len(run.paths), np.int64), np.empty((len(run.paths), 2), np.int64)
        for (role, detail), numbers in self._by_use(run).items():
            roles[numbers] = role
            if role is Role.LABEL:
                labels[numbers, 0] = self._read_labels(run, numbers, detail)
                labels[numbers, 1] = self.fields.setdefault(detail, len(self.fields))
            elif detail == kinds.UNREAD_ARCHIVE:
                problem = "is an archive that pylatent cannot read. Unpack it."
                self.problems |= {first + number: problem for number in numbers}
            elif detail == _SIDECAR:
                self.sidecars += [first + number for number in numbers]
            elif role not in (Role.IMAGE, Role.LOOSE):
                tables = [n for n in numbers if name_of(run.paths[n]).lower() in READERS]
                self.tables += map(run.member, tables)
                numbers = [number for number in numbers if number not in tables]
                paths = [run.paths[number] for number in numbers]
                self.ignore(detail, paths)
                if detail in kinds.DATA:
                    self.data_kinds |= {p: detail for p in paths if not kinds.is_metadata_table(p)}
        if run.problem and run.paths:
            self.problems.setdefault(first, run.problem)
        self.paths += run.paths
        self.parents += [run.parents] * len(roles)
        self.locations.append(run.locations)
        self.roles.append(roles)
        self.labels.append(labels)

    def _without_skipped(self, run: Run, reasons: dict[int, str]) -> Run:
        for number, reason in reasons.items():
            path = run.paths[number]
            if reason != accounting.HIDDEN and kinds.kind_by_name(path) != accounting.NOT_IMAGE:
                self.excluded.append(path)
            self.ignore(reason, [path])
        return run.select(np.delete(np.arange(len(run.paths)), list(reasons)))

    def _by_use(self, run: Run) -> dict[_Use, list[int]]:
        """Group the members. A name's ending decides for all that share it, if it is known."""
        endings = webdataset.endings_of(run.paths)
        known = {x: self._use_of(f"name.{x}", run.in_zip) for x in dict.fromkeys(endings)}
        groups: dict[_Use, list[int]] = {use: [] for use in known.values() if use}
        group_of = {ending: groups[use] for ending, use in known.items() if use}
        for number, ending in enumerate(endings):
            if (group := group_of.get(ending)) is None:
                read_head = partial(run.head, number)
                kind = kinds.kind_by_name(run.paths[number]) or kinds.kind_by_head(read_head)
                group = groups.setdefault(self._use_of_kind(kind, run.in_zip), [])
            group.append(number)
        return groups

    def _use_of(self, path: str, in_zip: bool) -> _Use | None:
        if self.field and webdataset.is_field(path, self.field):
            return _Use(Role.IMAGE, kinds.IMAGE)
        name = webdataset.without_field(path, self._label_fields)
        if name is not None and self._has_samples(in_zip):
            return _Use(Role.LABEL, path[len(name) + 1 :])
        if path.lower().endswith(SUFFIXES):
            return self._use_of_kind(_SIDECAR, in_zip)
        return self._use_of_kind(kind, in_zip) if (kind := kinds.kind_by_name(path)) else None

    def _use_of_kind(self, kind: str, in_zip: bool) -> _Use:
        has_samples = self._has_samples(in_zip)
        if kind == kinds.IMAGE and self.field:
            return _Use(Role.OTHER_IMAGE, accounting.OTHER_IMAGE)
        if kind not in (kinds.IMAGE, kinds.ARCHIVE, kinds.UNREAD_ARCHIVE):
            return _Use(Role.OTHER if has_samples else Role.NONE, kind)
        return _Use(Role.IMAGE if kind == kinds.IMAGE and has_samples else Role.LOOSE, kind)

    def _has_samples(self, in_zip: bool) -> bool:
        """A zip is a packed folder, unless an option says that it has samples."""
        return not in_zip or bool(self.field)

    def ignore(self, reason: str, paths: list[str]) -> None:
        """Account for members that are no rows."""
        accounting.add_all(self.unread, reason, self._path, paths)

    def _read_labels(self, run: Run, numbers: list[int], field: str) -> list[int]:
        heads = picked(run.heads, np.array(numbers)) if run.heads else [*map(run.head, numbers)]
        members = dict(zip(heads, numbers, strict=True))  # classes are few, so parse each once
        values = {head: self._label(head, run.paths[n], field) for head, n in members.items()}
        return [*map(values.__getitem__, heads)]

    def _label(self, head: bytes, path: str, field: str) -> int:
        """Return the class in a label member. If it holds text, note that of its whole field."""
        text = head.removeprefix(BOM_UTF8).strip()
        if (text.isdigit() and len(text) <= _MAX_LABEL_DIGITS) or text == b"-1":
            return int(text)
        problem = (
            f"{path} is not a class's number. Count from 0, or leave the labels out "
            f"with `exclude='*.{field}'`."
        )
        # WebDataset reads `.cls` as a number, but the other fields may be any text.
        if self._is_label_named or field.lower() == "cls":
            raise self.file.error(problem)
        self.text_fields.setdefault(field, problem)
        return -1
