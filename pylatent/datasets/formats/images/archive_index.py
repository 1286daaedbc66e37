"""One pass over an archive, to find its rows and to account for its other members."""

from codecs import BOM_UTF8
from collections.abc import Callable
from enum import IntEnum, auto
from functools import partial
from itertools import count, repeat
from typing import NamedTuple

import numpy as np
import xxhash

from ....common import accounting
from ....common.accounting import Tally
from ....common.rows import Int64s, grouped, picked
from ....images.files import MAX_FILE_BYTES
from ....io import archives
from ....io.archives import NOWHERE, Member, Parents, Run
from ....io.compression import open_decompressed
from ....io.files import File
from ...format import Options
from ...listing import kinds
from ...listing.files import find_empty_folders, name_of
from . import webdataset
from .metadata.records import SUFFIXES
from .metadata.sidecars import find_sidecars
from .metadata.table_files import READERS
from .webdataset import Samples, before_first_dot, key_of

# From some members' paths to why each is skipped unread, by position, for those that are.
SkipReasons = Callable[[list[str]], dict[int, str]]

_MAX_LABEL_DIGITS = 18  # which always fit into int64
_REPEATED_LABEL = "second label of a sample"
_TEXT_LABEL = "label that is not a class number"
_SIDECAR = "sidecar"  # a member that may be one, and is accounted for once the rows are known


class _Role(IntEnum):
    IMAGE = auto()
    OTHER_IMAGE = auto()
    LABEL = auto()
    OTHER = auto()
    LOOSE = auto()  # a row that is no WebDataset sample
    REPEAT = auto()  # a row that fails, since its name is taken
    NONE = auto()


_ROW_ROLES = _Role.IMAGE, _Role.LOOSE, _Role.REPEAT


class _Use(NamedTuple):
    """What becomes of a member."""

    role: _Role
    detail: str = ""  # a label's field, the kind of a row, or why another member is ignored


class ArchiveIndex(NamedTuple):
    """An archive's rows, in the order of its members."""

    keys: list[str]
    locations: Int64s  # (rows, 5), as `archives.Location`
    labels: Int64s  # from members such as `.cls`
    folders: list[tuple[str, Parents]]  # each distinct folder, and the archives it is in
    folder_numbers: Int64s  # each row's index in `folders`
    problems: dict[str, str]  # by key
    repeats: frozenset[int]  # the rows whose member has the name of an earlier one of its sample
    label_problem: str  # why members such as `.label` are not its labels, if they are not
    unread: Tally
    excluded_hash: int  # of the images that are excluded; 0 for none
    empty_folders: list[str]
    other_data: dict[str, str]  # by kind: a member that may hold images, and is in no sample
    has_tiffs: bool
    paths: str  # of the rows' members, between NULs
    sidecars: Int64s  # (members, 5): the locations of those that some row has
    sidecar_numbers: Int64s  # each row's index in those for each suffix, or -1; no rows if none
    sidecar_problems: dict[int, str]
    tables: list[Member]  # those named as metadata tables, which `unread` leaves out

    @property
    def has_labels(self) -> bool:
        """Whether any row has a label member."""
        return bool((self.labels >= 0).any())


def index_archive(file: File, path: str, options: Options, reasons: SkipReasons) -> ArchiveIndex:
    """Index the archive in `file`, whose path in the source is `path`."""
    indexer = _Indexer(file, path, options, reasons)
    with file.pinned(), open_decompressed(file.path) as opened:
        for run in archives.walk(opened, lambda member, _: not reasons([member.path])):
            indexer.add(run)
    return indexer.index()


class _Indexer:
    """Keeps members as columns, since an object for each would hold the GIL for too long."""

    def __init__(self, file: File, path: str, options: Options, reasons: SkipReasons) -> None:
        self._file, self._path, self._reasons = file, path, reasons
        self._field = options.key and options.key.lower()
        label_key = options.label_key
        self._label_fields = (label_key.lower(),) if label_key else webdataset.LABEL_FIELDS
        self._is_label_named = bool(label_key)
        self._paths: list[str] = []
        self._parents: list[Parents] = []
        self._locations = [np.empty((0, len(NOWHERE)), np.int64)]
        self._roles = [np.empty(0, np.int64)]
        self._labels = [np.empty((0, 2), np.int64)]  # a label's value and its field's number
        self._fields: dict[str, int] = {}  # those numbers
        self._problems: dict[int, str] = {}  # by a member's number
        self._text_fields: dict[str, str] = {}  # a message for each label field that holds text
        self._excluded: list[str] = []
        self._folders: list[str] = []
        self._data_kinds: dict[str, str] = {}  # by path
        self._unread: Tally = {}
        self._sidecars: list[int] = []
        self._tables: list[Member] = []

    def add(self, run: Run) -> None:
        if run.in_zip and run.parents and self._field and len(run.paths) > 1:
            # Reading its labels field by field would inflate the outer archive again for each.
            for numbers in np.arange(len(run.paths))[:, None]:
                self.add(run.select(numbers))
            return
        reasons, first = self._reasons(run.paths), len(self._paths)
        if run.member(0).is_folder:
            self._folders += [] if reasons else [run.paths[0][:-1]]
            return
        if reasons:
            run = self._without_skipped(run, reasons)
        roles, labels = np.empty(len(run.paths), np.int64), np.empty((len(run.paths), 2), np.int64)
        for (role, detail), numbers in self._by_use(run).items():
            roles[numbers] = role
            if role is _Role.LABEL:
                labels[numbers, 0] = self._read_labels(run, numbers, detail)
                labels[numbers, 1] = self._fields.setdefault(detail, len(self._fields))
            elif detail == kinds.UNREAD_ARCHIVE:
                problem = "is an archive that pylatent cannot read. Unpack it."
                self._problems |= {first + number: problem for number in numbers}
            elif detail == _SIDECAR:
                self._sidecars += [first + number for number in numbers]
            elif role not in (_Role.IMAGE, _Role.LOOSE):
                tables = [n for n in numbers if name_of(run.paths[n]).lower() in READERS]
                self._tables += map(run.member, tables)
                numbers = [number for number in numbers if number not in tables]
                paths = [run.paths[number] for number in numbers]
                self._ignore(detail, paths)
                if detail in kinds.DATA:
                    self._data_kinds |= {p: detail for p in paths if not kinds.is_metadata_table(p)}
        if run.problem and run.paths:
            self._problems.setdefault(first, run.problem)
        self._paths += run.paths
        self._parents += [run.parents] * len(roles)
        self._locations.append(run.locations)
        self._roles.append(roles)
        self._labels.append(labels)

    def _without_skipped(self, run: Run, reasons: dict[int, str]) -> Run:
        for number, reason in reasons.items():
            path = run.paths[number]
            if reason != accounting.HIDDEN and kinds.kind_by_name(path) != accounting.NOT_IMAGE:
                self._excluded.append(path)
            self._ignore(reason, [path])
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
        if self._field and webdataset.is_field(path, self._field):
            return _Use(_Role.IMAGE, kinds.IMAGE)
        name = webdataset.without_field(path, self._label_fields)
        if name is not None and self._has_samples(in_zip):
            return _Use(_Role.LABEL, path[len(name) + 1 :])
        if path.lower().endswith(SUFFIXES):
            return self._use_of_kind(_SIDECAR, in_zip)
        return self._use_of_kind(kind, in_zip) if (kind := kinds.kind_by_name(path)) else None

    def _use_of_kind(self, kind: str, in_zip: bool) -> _Use:
        has_samples = self._has_samples(in_zip)
        if kind == kinds.IMAGE and self._field:
            return _Use(_Role.OTHER_IMAGE, accounting.OTHER_IMAGE)
        if kind not in (kinds.IMAGE, kinds.ARCHIVE, kinds.UNREAD_ARCHIVE):
            return _Use(_Role.OTHER if has_samples else _Role.NONE, kind)
        return _Use(_Role.IMAGE if kind == kinds.IMAGE and has_samples else _Role.LOOSE, kind)

    def _has_samples(self, in_zip: bool) -> bool:
        """A zip is a packed folder, unless an option says that it has samples."""
        return not in_zip or bool(self._field)

    def index(self) -> ArchiveIndex:
        roles, locations = np.concatenate(self._roles), np.concatenate(self._locations)
        if _Role.OTHER_IMAGE in roles and _Role.IMAGE not in roles:
            raise self._file.error(
                f"holds no *.{self._field}. Check `key`, or leave it out with `exclude`."
            )
        for number in np.flatnonzero(locations[:, 1] > MAX_FILE_BYTES).tolist():
            self._problems.setdefault(number, "is over the limit of 1 GiB. Save it smaller.")
        occurrences = self._resolve_repeats(roles)
        members, (keys, paths, labels, problems) = self._samples(roles, occurrences)
        sidecars, sidecar_numbers = self._find_sidecars(members, roles, occurrences)
        sidecar_locations = locations[sidecars]
        unreadable = np.flatnonzero(np.isin(sidecars, list(self._problems))).tolist()
        locations, is_repeat = locations[members], roles[members] == _Role.REPEAT
        locations[is_repeat | np.isin(members, list(self._problems))] = NOWHERE
        joined = "\0".join(paths)
        folders, folder_numbers = _folders_of(paths, joined, picked(self._parents, members))
        excluded = "\0".join(self._excluded).encode(errors="surrogateescape")
        own_keys = set(map(key_of, paths)) if self._data_kinds else set()
        lowered = f"{joined}\0".lower()
        return ArchiveIndex(
            keys=keys,
            locations=locations,
            labels=np.array(labels, np.int64),
            folders=folders,
            folder_numbers=folder_numbers,
            problems=problems,
            repeats=frozenset(np.flatnonzero(is_repeat).tolist()),
            label_problem=next(iter(self._text_fields.values()), ""),
            unread=self._unread,
            excluded_hash=xxhash.xxh3_64_intdigest(excluded) >> 1 if excluded else 0,
            empty_folders=find_empty_folders(self._folders, self._paths) if self._folders else [],
            other_data={k: p for p, k in self._data_kinds.items() if key_of(p) not in own_keys},
            has_tiffs=".tif\0" in lowered or ".tiff\0" in lowered,
            paths=joined,
            sidecars=sidecar_locations,
            sidecar_numbers=sidecar_numbers,
            sidecar_problems={number: self._problems[sidecars[number]] for number in unreadable},
            tables=self._tables,
        )

    def _find_sidecars(
        self, rows: Int64s, roles: Int64s, occurrences: Int64s
    ) -> tuple[Int64s, Int64s]:
        """Return the members that are sidecars of these members, and `sidecar_numbers`."""
        files = np.sort(np.array(self._sidecars, np.int64))
        found = np.full((len(rows) if len(files) else 0, len(SUFFIXES)), -1)
        files_by_occurrence = {n: files[at] for n, at in grouped(occurrences[files])}
        for occurrence, at in grouped(occurrences[rows]) if len(files) else ():
            own = files_by_occurrence.get(occurrence, files[:0])
            # In a zip, `a.b.jpg` is no field of the sample `a`.
            keys = () if (roles[rows[at]] == _Role.LOOSE).all() else (key_of, before_first_dot)
            numbers = find_sidecars(picked(self._paths, rows[at]), picked(self._paths, own), keys)
            found[at] = np.append(own, -1)[numbers]
        used = np.unique(found[found >= 0])
        self._ignore(accounting.METADATA, picked(self._paths, used))
        self._ignore(accounting.NOT_IMAGE, picked(self._paths, np.setdiff1d(files, used)))
        numbers = np.where(found < 0, -1, used.searchsorted(found))
        return used, numbers if len(used) else numbers[:0]

    def _samples(self, roles: Int64s, occurrences: Int64s) -> tuple[Int64s, Samples]:
        """Return the members that are rows, and their samples, whose problems are by key."""
        all_labels = np.concatenate(self._labels)
        keys, labels = list[str](), list[int]()
        sample_of = np.full(len(roles), -1)  # each member's position in those
        for _, members in grouped(occurrences):
            members = members[roles[members] != _Role.NONE]
            samples = self._group(members, roles[members], all_labels).samples(self._excluded)
            if not samples.problems:  # or else any member may stand for a missing image
                members = members[np.isin(roles[members], _ROW_ROLES)]
            if (paths := picked(self._paths, members)) == samples.paths:  # as in most shards
                sample_of[members] = len(keys) + np.arange(len(paths))
            else:
                positions = dict(zip(samples.paths, count(len(keys))))
                sample_of[members] = list(map(positions.get, paths, repeat(-1)))
            if missing := samples.problems:
                pairs = zip(members.tolist(), paths, strict=True)
                self._problems |= {number: missing[p] for number, p in pairs if p in missing}
            keys += samples.keys
            labels += samples.labels
        members = np.flatnonzero(sample_of >= 0)
        keys, labels = picked(keys, sample_of[members]), picked(labels, sample_of[members])
        if len(later := np.flatnonzero(occurrences[members])):
            taken = set(keys)
            for row in later.tolist():
                keys[row] = _numbered_key(keys[row], occurrences[members[row]] + 1, taken)
        failed = np.isin(members, list(self._problems)) & (roles[members] != _Role.REPEAT)
        problems = {keys[row]: self._problems[members[row]] for row in np.flatnonzero(failed)}
        return members, Samples(keys, picked(self._paths, members), labels, problems)

    def _resolve_repeats(self, roles: Int64s) -> Int64s:
        """Return each member's occurrence. One whose name repeats within that loses its role."""
        paths = self._paths
        if len(set(paths)) == len(paths):
            return np.zeros(len(paths), np.int64)
        occurrences, seen = webdataset.occurrences(paths), set()
        for number, (path, role) in enumerate(zip(paths, roles.tolist(), strict=True)):
            if role == _Role.LOOSE:
                occurrences[number] = 0
            if (occurrences[number], path) in seen:
                roles[number] = _Role.REPEAT if role in (_Role.IMAGE, _Role.LOOSE) else _Role.NONE
                if role == _Role.LABEL:
                    self._ignore(_REPEATED_LABEL, [path])
            seen.add((occurrences[number], path))
        return np.array(occurrences, np.int64)

    def _group(self, members: Int64s, roles: Int64s, labels: Int64s) -> webdataset.Members:
        """Sort members of which no name repeats by their roles, and account for the labels."""

        def paths_of(role: _Role) -> list[str]:
            return picked(self._paths, members[roles == role])

        is_label = roles == _Role.LABEL
        is_text = is_label & np.isin(
            labels[members, 1], [self._fields[x] for x in self._text_fields]
        )
        self._ignore(_TEXT_LABEL, picked(self._paths, members[is_text]))
        numbers = members[is_label & ~is_text]
        paths, (values, fields) = picked(self._paths, numbers), labels[numbers].T
        self._ignore(accounting.METADATA, paths)
        stops = picked([-len(field) - 1 for field in self._fields], fields)
        names = [path[:stop] for path, stop in zip(paths, stops, strict=True)]
        return webdataset.Members(
            self._field,
            images=paths_of(_Role.IMAGE),
            other_images=paths_of(_Role.OTHER_IMAGE),
            label_paths=dict(zip(names, paths, strict=True)),
            labels=dict(zip(names, values.tolist(), strict=True)),
            others=picked(self._paths, members[is_text | (roles == _Role.OTHER)]),
            loose=paths_of(_Role.LOOSE),
        )

    def _ignore(self, reason: str, paths: list[str]) -> None:
        accounting.add_all(self._unread, reason, self._path, paths)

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
            raise self._file.error(problem)
        self._text_fields.setdefault(field, problem)
        return -1


def _folders_of(
    paths: list[str], joined: str, parents: list[Parents]
) -> tuple[list[tuple[str, Parents]], Int64s]:
    """Return `ArchiveIndex.folders` and `folder_numbers`."""
    if paths and "/" not in joined and not any(parents):  # as in most shards
        return [("", parents[0])], np.zeros(len(paths), np.int64)
    folders: dict[tuple[str, Parents], int] = {}
    numbers = [
        folders.setdefault((path.rpartition("/")[0], own), len(folders))
        for path, own in zip(paths, parents, strict=True)
    ]
    return list(folders), np.array(numbers, np.int64)


def _numbered_key(key: str, number: int, taken: set[str]) -> str:
    """Return a key such as `a#2` for a later sample of the key `a`, and add it to `taken`."""
    while (numbered := f"{key}#{number}") in taken:
        key += "#"
    taken.add(numbered)
    return numbered
