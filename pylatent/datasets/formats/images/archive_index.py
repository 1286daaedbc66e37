"""One pass over an archive, to find its rows and to account for its other members."""

from itertools import count, repeat
from typing import NamedTuple

import numpy as np
import xxhash

from ....common import accounting
from ....common.accounting import Tally
from ....common.rows import Int64s, grouped, picked
from ....images.files import MAX_FILE_BYTES
from ....io import archives
from ....io.archives import NOWHERE, Member, Parents
from ....io.compression import open_decompressed
from ....io.files import File
from ...format import Options
from ...listing.files import find_empty_folders
from . import webdataset
from .archive_members import MemberTable, Role, SkipReasons
from .metadata.records import SUFFIXES
from .metadata.sidecars import find_sidecars
from .webdataset import Samples, before_first_dot, key_of

_REPEATED_LABEL = "second label of a sample"
_TEXT_LABEL = "label that is not a class number"
_ROW_ROLES = Role.IMAGE, Role.LOOSE, Role.REPEAT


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
    table = MemberTable(file, path, options, reasons)
    with file.pinned(), open_decompressed(file.path) as opened:
        for run in archives.walk(opened, lambda member, _: not reasons([member.path])):
            table.add(run)
    return _Indexer(table).index()


class _Indexer:
    """Groups the members into rows."""

    def __init__(self, table: MemberTable) -> None:
        self._table = table

    def index(self) -> ArchiveIndex:
        roles, locations = np.concatenate(self._table.roles), np.concatenate(self._table.locations)
        if Role.OTHER_IMAGE in roles and Role.IMAGE not in roles:
            raise self._table.file.error(
                f"holds no *.{self._table.field}. Check `key`, or leave it out with `exclude`."
            )
        for number in np.flatnonzero(locations[:, 1] > MAX_FILE_BYTES).tolist():
            self._table.problems.setdefault(number, "is over the limit of 1 GiB. Save it smaller.")
        occurrences = self._resolve_repeats(roles)
        members, (keys, paths, labels, problems) = self._samples(roles, occurrences)
        sidecars, sidecar_numbers = self._find_sidecars(members, roles, occurrences)
        sidecar_locations = locations[sidecars]
        unreadable = np.flatnonzero(np.isin(sidecars, list(self._table.problems))).tolist()
        locations, is_repeat = locations[members], roles[members] == Role.REPEAT
        locations[is_repeat | np.isin(members, list(self._table.problems))] = NOWHERE
        joined = "\0".join(paths)
        folders, folder_numbers = _folders_of(paths, joined, picked(self._table.parents, members))
        excluded = "\0".join(self._table.excluded).encode(errors="surrogateescape")
        own_keys = set(map(key_of, paths)) if self._table.data_kinds else set()
        lowered = f"{joined}\0".lower()
        return ArchiveIndex(
            keys=keys,
            locations=locations,
            labels=np.array(labels, np.int64),
            folders=folders,
            folder_numbers=folder_numbers,
            problems=problems,
            repeats=frozenset(np.flatnonzero(is_repeat).tolist()),
            label_problem=next(iter(self._table.text_fields.values()), ""),
            unread=self._table.unread,
            excluded_hash=xxhash.xxh3_64_intdigest(excluded) >> 1 if excluded else 0,
            empty_folders=find_empty_folders(self._table.folders, self._table.paths)
            if self._table.folders
            else [],
            other_data={
                k: p for p, k in self._table.data_kinds.items() if key_of(p) not in own_keys
            },
            has_tiffs=".tif\0" in lowered or ".tiff\0" in lowered,
            paths=joined,
            sidecars=sidecar_locations,
            sidecar_numbers=sidecar_numbers,
            sidecar_problems={
                number: self._table.problems[sidecars[number]] for number in unreadable
            },
            tables=self._table.tables,
        )

    def _find_sidecars(
        self, rows: Int64s, roles: Int64s, occurrences: Int64s
    ) -> tuple[Int64s, Int64s]:
        """Return the members that are sidecars of these members, and `sidecar_numbers`."""
        files = np.sort(np.array(self._table.sidecars, np.int64))
        found = np.full((len(rows) if len(files) else 0, len(SUFFIXES)), -1)
        files_by_occurrence = {n: files[at] for n, at in grouped(occurrences[files])}
        for occurrence, at in grouped(occurrences[rows]) if len(files) else ():
            own = files_by_occurrence.get(occurrence, files[:0])
            # In a zip, `a.b.jpg` is no field of the sample `a`.
            keys = () if (roles[rows[at]] == Role.LOOSE).all() else (key_of, before_first_dot)
            numbers = find_sidecars(
                picked(self._table.paths, rows[at]), picked(self._table.paths, own), keys
            )
            found[at] = np.append(own, -1)[numbers]
        used = np.unique(found[found >= 0])
        self._table.ignore(accounting.METADATA, picked(self._table.paths, used))
        self._table.ignore(
            accounting.NOT_IMAGE, picked(self._table.paths, np.setdiff1d(files, used))
        )
        numbers = np.where(found < 0, -1, used.searchsorted(found))
        return used, numbers if len(used) else numbers[:0]

    def _samples(self, roles: Int64s, occurrences: Int64s) -> tuple[Int64s, Samples]:
        """Return the members that are rows, and their samples, whose problems are by key."""
        all_labels = np.concatenate(self._table.labels)
        keys, labels = list[str](), list[int]()
        sample_of = np.full(len(roles), -1)  # each member's position in those
        for _, members in grouped(occurrences):
            members = members[roles[members] != Role.NONE]
            samples = self._group(members, roles[members], all_labels).samples(self._table.excluded)
            if not samples.problems:  # or else any member may stand for a missing image
                members = members[np.isin(roles[members], _ROW_ROLES)]
            if (paths := picked(self._table.paths, members)) == samples.paths:  # as in most shards
                sample_of[members] = len(keys) + np.arange(len(paths))
            else:
                positions = dict(zip(samples.paths, count(len(keys))))
                sample_of[members] = list(map(positions.get, paths, repeat(-1)))
            if missing := samples.problems:
                pairs = zip(members.tolist(), paths, strict=True)
                self._table.problems |= {number: missing[p] for number, p in pairs if p in missing}
            keys += samples.keys
            labels += samples.labels
        members = np.flatnonzero(sample_of >= 0)
        keys, labels = picked(keys, sample_of[members]), picked(labels, sample_of[members])
        if len(later := np.flatnonzero(occurrences[members])):
            taken = set(keys)
            for row in later.tolist():
                keys[row] = _numbered_key(keys[row], occurrences[members[row]] + 1, taken)
        failed = np.isin(members, list(self._table.problems)) & (roles[members] != Role.REPEAT)
        problems = {keys[row]: self._table.problems[members[row]] for row in np.flatnonzero(failed)}
        return members, Samples(keys, picked(self._table.paths, members), labels, problems)

    def _resolve_repeats(self, roles: Int64s) -> Int64s:
        """Return each member's occurrence. One whose name repeats within that loses its role."""
        paths = self._table.paths
        if len(set(paths)) == len(paths):
            return np.zeros(len(paths), np.int64)
        occurrences, seen = webdataset.occurrences(paths), set()
        for number, (path, role) in enumerate(zip(paths, roles.tolist(), strict=True)):
            if role == Role.LOOSE:
                occurrences[number] = 0
            if (occurrences[number], path) in seen:
                roles[number] = Role.REPEAT if role in (Role.IMAGE, Role.LOOSE) else Role.NONE
                if role == Role.LABEL:
                    self._table.ignore(_REPEATED_LABEL, [path])
            seen.add((occurrences[number], path))
        return np.array(occurrences, np.int64)

    def _group(self, members: Int64s, roles: Int64s, labels: Int64s) -> webdataset.Members:
        """Sort members of which no name repeats by their roles, and account for the labels."""

        def paths_of(role: Role) -> list[str]:
            return picked(self._table.paths, members[roles == role])

        is_label = roles == Role.LABEL
        is_text = is_label & np.isin(
            labels[members, 1], [self._table.fields[x] for x in self._table.text_fields]
        )
        self._table.ignore(_TEXT_LABEL, picked(self._table.paths, members[is_text]))
        numbers = members[is_label & ~is_text]
        paths, (values, fields) = picked(self._table.paths, numbers), labels[numbers].T
        self._table.ignore(accounting.METADATA, paths)
        stops = picked([-len(field) - 1 for field in self._table.fields], fields)
        names = [path[:stop] for path, stop in zip(paths, stops, strict=True)]
        return webdataset.Members(
            self._table.field,
            images=paths_of(Role.IMAGE),
            other_images=paths_of(Role.OTHER_IMAGE),
            label_paths=dict(zip(names, paths, strict=True)),
            labels=dict(zip(names, values.tolist(), strict=True)),
            others=picked(self._table.paths, members[is_text | (roles == Role.OTHER)]),
            loose=paths_of(Role.LOOSE),
        )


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
