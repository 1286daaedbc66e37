"""One pass over an archive, to find its rows and to account for its other members."""

from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable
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


class ArchiveIndex(NamedTuple):
    """An archive's rows, in the order of its members."""

    keys: list[str]
    locations: Int64s  # (rows, 5), as `archives.Location`
    labels: Int64s  # from members such as `.cls`
    folders: list[tuple[str, Parents]]  # each distinct folder, and the archives it is in
    folder_numbers: Int64s  # each row's index in `folders`
    problems: dict[str, str]  # by key
    repeats: frozenset[int]  # the rows whose member has the name of an earlier one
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
        self._members: dict[str, Member] = {}  # in their order
        self._roles = webdataset.Members(self._field)
        self._loose_rows: list[Sample] = []  # not WebDataset samples, so keyed by their path
        self._repeats: Counter[str] = Counter()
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
                self._roles.excluded.append(path)
            self._ignore(reason, path)
            return
        # A zip is a packed folder, unless an option says that it has samples.
        has_samples = not member.in_zip or self._field
        is_chosen = self._field and webdataset.is_field(path, self._field)
        name = webdataset.without_field(path, self._label_fields) if has_samples else None
        if name is not None and not is_chosen:
            self._roles.labels[name] = path, self._label(member, stream)
            self._members.setdefault(path, member)
            self._ignore(accounting.METADATA, path)
            return
        kind = kinds.IMAGE if is_chosen else kinds.kind_of_member(member, stream)
        if kind == kinds.UNREAD_ARCHIVE:
            member = member._replace(problem="is an archive that pylatent cannot read. Unpack it.")
        if kind == kinds.IMAGE and self._field and not is_chosen:
            self._roles.other_images.append(path)
            self._ignore(accounting.OTHER_IMAGE, path)
        elif kind not in (kinds.IMAGE, kinds.ARCHIVE, kinds.UNREAD_ARCHIVE):
            self._roles.others += [path] if has_samples else []
            self._ignore(kind, path)
            if kind in kinds.DATA and not kinds.is_metadata_table(path):
                self._data_kinds[path] = kind
        elif path in self._members:
            self._repeats[path] += 1
        elif kind == kinds.IMAGE and has_samples:
            self._roles.images.append(path)
        else:
            self._loose_rows.append(Sample(path, path))
        self._members.setdefault(path, member)

    def index(self) -> ArchiveIndex:
        if self._roles.other_images and not self._roles.images:
            raise self._file.error(
                f"holds no *.{self._field}. Check `key`, or leave it out with `exclude`."
            )
        by_path = {sample.path: sample for sample in self._roles.samples() + self._loose_rows}
        rows, repeats = list[Sample](), list[int]()
        locations, folder_numbers, problems = list[int](), [], {}
        folders: dict[tuple[str, Parents], int] = {}
        for path, member in self._members.items():
            if (sample := by_path.get(path)) is None:
                continue
            if problem := sample.problem or _problem_of(member):
                problems[sample.key] = problem
            number = folders.setdefault((folder_of(path), member.parents), len(folders))
            rows.append(sample)
            locations += NOWHERE if problem else member.location
            folder_numbers.append(number)
            for _ in range(self._repeats.get(path, 0)):
                repeats.append(len(rows))
                rows.append(sample)
                locations += NOWHERE
                folder_numbers.append(number)
        excluded = "\0".join(self._roles.excluded).encode(errors="surrogateescape")
        keys = {key_of(path) for path in by_path} if self._data_kinds else set()
        return ArchiveIndex(
            keys=[sample.key for sample in rows],
            locations=np.array(locations, np.int64).reshape(-1, len(NOWHERE)),
            labels=np.array([sample.label for sample in rows], np.int64),
            folders=list(folders),
            folder_numbers=np.array(folder_numbers, np.int64),
            problems=problems,
            repeats=frozenset(repeats),
            unread=self._unread,
            excluded_hash=xxhash.xxh3_64_intdigest(excluded) >> 1 if excluded else 0,
            empty_folders=find_empty_folders(self._folders, self._members) if self._folders else [],
            other_data={k: p for p, k in self._data_kinds.items() if key_of(p) not in keys},
            has_tiffs=any(path.lower().endswith((".tif", ".tiff")) for path in by_path),
        )

    def _ignore(self, reason: str, path: str) -> None:
        accounting.add(self._unread, reason, f"{self._path}/{path}")

    def _label(self, member: Member, stream: IO[bytes]) -> int:
        text = archives.read_start(stream, member.location, _MAX_LABEL_BYTES)
        text = text.removeprefix(BOM_UTF8).strip()
        if not text.isdigit() and text != b"-1":
            raise self._file.error(f"{member.path} is not a class's number. Count from 0.")
        return int(text)


def _problem_of(member: Member) -> str:
    if member.location.size > MAX_FILE_BYTES and not member.problem:
        return "is over the limit of 1 GiB. Save it smaller."
    return member.problem
