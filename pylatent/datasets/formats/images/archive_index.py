"""One pass over an archive, to find its rows and to account for its other members."""

from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Callable
from enum import Enum, auto
from typing import IO, NamedTuple

import numpy as np
import xxhash

from ....common import accounting
from ....common.accounting import Tally
from ....common.rows import Int64s
from ....images.files import MAX_FILE_BYTES
from ....io import archives
from ....io.archives import NOWHERE, Member, Parents
from ....io.compression import open_decompressed
from ....io.files import File
from ...format import Options
from ...listing import kinds
from ...listing.files import find_empty_folders, folder_of
from . import webdataset
from .webdataset import Sample, key_of

# From a member's path to why it is skipped unread, or None.
SkipReason = Callable[[str], str | None]

_MAX_LABEL_BYTES = 64
_MAX_LABEL_DIGITS = 18  # which always fit into int64
_REPEATED_LABEL = "second label of a sample"
_TEXT_LABEL = "label that is not a class number"


class _Role(Enum):
    IMAGE = auto()
    OTHER_IMAGE = auto()
    LABEL = auto()
    OTHER = auto()
    LOOSE = auto()  # a row that is no WebDataset sample
    REPEAT = auto()  # a row that fails, since its name is taken
    NONE = auto()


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

    @property
    def has_labels(self) -> bool:
        """Whether any row has a label member."""
        return bool((self.labels >= 0).any())


def index_archive(file: File, path: str, options: Options, reason: SkipReason) -> ArchiveIndex:
    """Index the archive in `file`, whose path in the source is `path`."""
    indexer = _Indexer(file, path, options, reason)
    with file.pinned(), open_decompressed(file.path) as opened:
        for member, stream in archives.walk(opened, lambda member, _: not reason(member.path)):
            indexer.add(member, stream)
    return indexer.index()


class _Indexer:
    def __init__(self, file: File, path: str, options: Options, reason: SkipReason) -> None:
        self._file, self._path, self._reason = file, path, reason
        self._field = options.key and options.key.lower()
        label_key = options.label_key
        self._label_fields = (label_key.lower(),) if label_key else webdataset.LABEL_FIELDS
        self._is_label_named = bool(label_key)
        self._members: list[Member] = []
        self._roles: list[_Role] = []  # of each of those
        # By a member's number: its name without the label's field, that field, and its value.
        self._labels: dict[int, tuple[str, str, int]] = {}
        self._text_fields: dict[str, str] = {}  # a message for each label field that holds text
        self._excluded: list[str] = []
        self._folders: list[str] = []
        self._data_kinds: dict[str, str] = {}  # by path
        self._unread: Tally = {}

    def add(self, member: Member, stream: IO[bytes]) -> None:
        path, reason = member.path, self._reason(member.path)
        if member.is_folder:
            self._folders += [] if reason else [path[:-1]]
            return
        if reason:
            if reason != accounting.HIDDEN and kinds.kind_by_name(path) != accounting.NOT_IMAGE:
                self._excluded.append(path)
            self._ignore(reason, path)
            return
        # A zip is a packed folder, unless an option says that it has samples.
        has_samples = not member.in_zip or self._field
        is_chosen = self._field and webdataset.is_field(path, self._field)
        name = webdataset.without_field(path, self._label_fields) if has_samples else None
        if name is not None and not is_chosen:
            field = path[len(name) + 1 :]
            self._labels[len(self._members)] = name, field, self._label(member, stream, field)
            self._members.append(member)
            self._roles.append(_Role.LABEL)
            return
        kind = kinds.IMAGE if is_chosen else kinds.kind_of_member(member, stream)
        if kind == kinds.UNREAD_ARCHIVE:
            member = member._replace(problem="is an archive that pylatent cannot read. Unpack it.")
        if kind == kinds.IMAGE and self._field and not is_chosen:
            role = _Role.OTHER_IMAGE
            self._ignore(accounting.OTHER_IMAGE, path)
        elif kind not in (kinds.IMAGE, kinds.ARCHIVE, kinds.UNREAD_ARCHIVE):
            role = _Role.OTHER if has_samples else _Role.NONE
            self._ignore(kind, path)
            if kind in kinds.DATA and not kinds.is_metadata_table(path):
                self._data_kinds[path] = kind
        else:
            role = _Role.IMAGE if kind == kinds.IMAGE and has_samples else _Role.LOOSE
        self._members.append(member)
        self._roles.append(role)

    def index(self) -> ArchiveIndex:
        if _Role.OTHER_IMAGE in self._roles and _Role.IMAGE not in self._roles:
            raise self._file.error(
                f"holds no *.{self._field}. Check `key`, or leave it out with `exclude`."
            )
        paths = [member.path for member in self._members]
        occurrences = self._resolve_repeats(paths)
        found = {
            occurrence: {sample.path: sample for sample in members.samples(self._excluded)}
            for occurrence, members in self._by_occurrence(occurrences).items()
        }
        taken = {x.key for by_path in found.values() for x in by_path.values() if len(found) > 1}
        rows, repeats = list[Sample](), list[int]()
        locations, folder_numbers, problems = list[int](), [], {}
        folders: dict[tuple[str, Parents], int] = {}
        for member, role, occurrence in zip(self._members, self._roles, occurrences, strict=True):
            if role is _Role.NONE or (sample := found[occurrence].get(member.path)) is None:
                continue
            if occurrence:
                sample = sample._replace(key=_numbered_key(sample.key, occurrence + 1, taken))
            if role is _Role.REPEAT:
                repeats.append(len(rows))
            elif problem := sample.problem or _problem_of(member):
                problems[sample.key] = problem
            number = folders.setdefault((folder_of(member.path), member.parents), len(folders))
            rows.append(sample)
            locations += NOWHERE if role is _Role.REPEAT or problem else member.location
            folder_numbers.append(number)
        excluded = "\0".join(self._excluded).encode(errors="surrogateescape")
        keys = {key_of(sample.path) for sample in rows} if self._data_kinds else set()
        return ArchiveIndex(
            keys=[sample.key for sample in rows],
            locations=np.array(locations, np.int64).reshape(-1, len(NOWHERE)),
            labels=np.array([sample.label for sample in rows], np.int64),
            folders=list(folders),
            folder_numbers=np.array(folder_numbers, np.int64),
            problems=problems,
            repeats=frozenset(repeats),
            label_problem=next(iter(self._text_fields.values()), ""),
            unread=self._unread,
            excluded_hash=xxhash.xxh3_64_intdigest(excluded) >> 1 if excluded else 0,
            empty_folders=find_empty_folders(self._folders, paths) if self._folders else [],
            other_data={k: p for p, k in self._data_kinds.items() if key_of(p) not in keys},
            has_tiffs=any(sample.path.lower().endswith((".tif", ".tiff")) for sample in rows),
        )

    def _resolve_repeats(self, paths: list[str]) -> list[int]:
        """Return each member's occurrence. One whose name repeats within that loses its role."""
        if len(set(paths)) == len(paths):
            return [0] * len(paths)
        occurrences, seen = webdataset.occurrences(paths), set()
        for number, (path, role) in enumerate(zip(paths, self._roles, strict=True)):
            if role is _Role.LOOSE:
                occurrences[number] = 0
            if (occurrences[number], path) in seen:
                is_row = role in (_Role.IMAGE, _Role.LOOSE)
                self._roles[number] = _Role.REPEAT if is_row else _Role.NONE
                if role is _Role.LABEL:
                    self._ignore(_REPEATED_LABEL, path)
            seen.add((occurrences[number], path))
        return occurrences

    def _by_occurrence(self, occurrences: list[int]) -> dict[int, webdataset.Members]:
        """Sort the members into groups in which no name repeats, and account for the labels."""
        groups = defaultdict[int, webdataset.Members](lambda: webdataset.Members(self._field))
        for number, role in enumerate(self._roles):
            path, group = self._members[number].path, groups[occurrences[number]]
            if role is _Role.IMAGE:
                group.images.append(path)
            elif role is _Role.LABEL:
                name, field, label = self._labels[number]
                if field in self._text_fields:
                    group.others.append(path)
                    self._ignore(_TEXT_LABEL, path)
                else:
                    group.labels[name] = path, label
                    self._ignore(accounting.METADATA, path)
            elif role is _Role.OTHER:
                group.others.append(path)
            elif role is _Role.OTHER_IMAGE:
                group.other_images.append(path)
            elif role is _Role.LOOSE:
                group.loose.append(path)
        return groups

    def _ignore(self, reason: str, path: str) -> None:
        accounting.add(self._unread, reason, f"{self._path}/{path}")

    def _label(self, member: Member, stream: IO[bytes], field: str) -> int:
        """Return the class in a label member. If it holds text, note that of its whole field."""
        text = archives.read_start(stream, member.location, _MAX_LABEL_BYTES)
        text = text.removeprefix(BOM_UTF8).strip()
        if (text.isdigit() and len(text) <= _MAX_LABEL_DIGITS) or text == b"-1":
            return int(text)
        problem = (
            f"{member.path} is not a class's number. Count from 0, or leave the labels out with "
            f"`exclude='*.{field}'`."
        )
        # WebDataset reads `.cls` as a number, but the other fields may be any text.
        if self._is_label_named or field.lower() == "cls":
            raise self._file.error(problem)
        self._text_fields.setdefault(field, problem)
        return -1


def _numbered_key(key: str, number: int, taken: set[str]) -> str:
    """Return a key such as `a#2` for a later sample of the key `a`, and add it to `taken`."""
    while (numbered := f"{key}#{number}") in taken:
        key += "#"
    taken.add(numbered)
    return numbered


def _problem_of(member: Member) -> str:
    if member.location.size > MAX_FILE_BYTES and not member.problem:
        return "is over the limit of 1 GiB. Save it smaller."
    return member.problem
