"""A tar or zip of images, as an input."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
import xxhash

from ....common import accounting
from ....common.accounting import Tally
from ....common.rows import Arrays, Int64s, Kind, picked, row_id
from ....errors import is_from_system
from ....images.codecs.bitmap import BadImage
from ....io import archives
from ....io.archives import Location, Member, MemberReader
from ....io.compression import open_decompressed
from ....io.files import File, Stamp
from ...cache import cached_property
from ...encoded import EncodedInput
from ...format import Options
from ...input import BadRows
from ...listing.files import Listing, is_hidden_member, name_of
from ...listing.numbered import has_shard_name
from ...listing.splits import split_in_name
from .archive_index import ArchiveIndex, index_archive
from .archive_metadata import PackedMetadata


class ImageArchive(EncodedInput):
    """A tar or zip whose rows are its images."""

    kind = Kind.NAMED
    # These are set while the source is opened, and never after.
    has_label_members = False  # whether the dataset's labels are members such as `.cls`
    # The labels that the source's folders and lists give: for each row, or one row for all.
    listed: Arrays
    chosen: Int64s | None = None  # its rows in the chosen split, where it holds others too
    is_flat = False  # a shard, whose own folders are taken to be neither classes nor splits
    expected_folders: frozenset[str] | None = None  # where that rests on other shards' folders

    def __init__(self, file: File, path: str, options: Options, listing: Listing) -> None:
        super().__init__(file, path, options)
        self.listed, self.metadata = {}, PackedMetadata(file)
        self._excludes = listing.excludes
        self._unpacked = listing.unpacked_members.get(path, frozenset())

    @cached_property
    def index(self) -> ArchiveIndex:
        """All its rows, chosen or not."""
        return index_archive(self.file, self.path, self.options, self._skip_reasons)

    @property
    def is_slow_to_count(self) -> bool:
        """A tar has no table of its members."""
        has_table = self.path.lower().endswith(archives.ZIP_SUFFIXES)
        return "index" not in vars(self) and (self.file.is_remote or not has_table)

    def _skip_reasons(self, members: list[str]) -> dict[int, str]:
        if not (self._unpacked or self._excludes.globs or is_hidden_member("/".join(members))):
            return {}
        return {n: reason for n, x in enumerate(members) if (reason := self._skip_reason(x))}

    def _skip_reason(self, member: str) -> str | None:
        if is_hidden_member(member):
            return accounting.HIDDEN
        if member in self._unpacked:
            return accounting.COPY
        return accounting.EXCLUDED if self._excludes.member(self.path, member) else None

    @property
    def folders(self) -> list[str]:
        """The folder that each of `index.folders` stands for, below the archive's own."""
        return self.as_unpacked([folder for folder, _ in self.index.folders])

    def as_unpacked(self, folders: list[str]) -> list[str]:
        """Return its folders as they would be if the archives in it were unpacked."""
        own = archives.without_suffix(name_of(self.path))
        # A shard's name is no folder, inside it either. But `7.zip` may hold the class `7/`.
        is_counted = has_shard_name(own) and len(own) > 2 and self.options.folders is None
        return [_as_unpacked(folder, own if is_counted else "") for folder in folders]

    @cached_property
    def _numbers(self) -> Int64s:
        """Each row's number in `index`."""
        index = self.index
        if not self.has_label_members and index.has_labels:
            raise self.file.error(
                "has labels, but the first shards have none. Say `label_key='cls'`."
            )
        if self.has_label_members and index.label_problem and not index.has_labels:
            raise self.file.error(index.label_problem)
        expected = self.expected_folders
        if expected is not None and (others := set(self.folders) - expected):
            raise self.file.error(
                f"has images in the folder {max(others) or '.'}, unlike the first and last shards. "
                "Say what its folders are with `folders`, such as class or none."
            )
        return np.arange(len(index.keys)) if self.chosen is None else self.chosen

    def find_extents(self) -> Int64s:
        return self.index.locations[self._numbers, :2]

    @property
    def unpacked_bytes(self) -> int:
        outermost = (parents[0] for _, parents in self.index.folders if parents)
        return max([super().unpacked_bytes, *(place.offset + place.size for place in outermost)])

    def names(self, rows: Int64s) -> list[str]:
        return picked(self.index.keys, self._numbers[rows])

    def columns(self, rows: Int64s) -> Arrays:
        numbers, listed = self._numbers[rows], self._labels_of(rows)
        try:
            return listed | self.metadata.columns(self.index, numbers)
        except BadRows as error:
            raise BadRows(error.errors, listed | error.columns) from None

    def labels(self, rows: Int64s) -> Int64s:
        return self._labels_of(rows)["labels"]

    def _labels_of(self, rows: Int64s) -> Arrays:
        numbers = self._numbers[rows]
        labels = {
            name: x[numbers if len(x) > 1 else 0 * numbers] for name, x in self.listed.items()
        }
        return labels | {"labels": self.index.labels[numbers]} if self.has_label_members else labels

    def listed_labels(self) -> list[bytes]:
        return [
            b"".join(values.tobytes() for values in self.listed.values()) + self.metadata.digest
        ]

    def unread(self) -> Tally:
        index = self.index
        others = np.setdiff1d(np.arange(len(index.keys)), self._numbers).tolist()
        names = (row_id(self.path, index.keys[number]) for number in others)
        unread = index.unread | accounting.tally_of(accounting.OTHER_SPLIT, names)
        tables: Tally = {}
        for path, *_ in index.tables:
            reason = accounting.METADATA if path in self.metadata.tables else accounting.NOT_IMAGE
            accounting.add(tables, reason, f"{self.path}/{path}")
        return accounting.merged([unread, tables]) if tables else unread

    @contextmanager
    def open_member(self, member: Member) -> Iterator[IO[bytes]]:
        """Open a member that is no row."""
        if member.problem:
            raise self.file.error(f"{member.path} {member.problem}")
        with self.file.pinned(), open_decompressed(self.file.path) as stream:
            yield MemberReader(stream).open(member.parents, member.location)

    def stamp(self) -> Stamp:
        """Return a stamp that also changes with the options that may change its rows."""
        return super().stamp().salted(self._choice)

    @cached_property
    def _choice(self) -> bytes:
        chosen = None if self.chosen is None else self.chosen.tolist()
        choice = [self._excludes.globs, sorted(self._unpacked), chosen]
        return xxhash.xxh3_64_digest(ascii(choice).encode())

    def content_hash(self) -> int:
        return super().content_hash() ^ self.index.excluded_hash

    def are_plain_ranges(self, rows: Int64s) -> bool:
        """Return whether they are all members of a tar itself, with nothing wrong with them."""
        index, numbers = self.index, self._numbers[rows]
        places = index.locations[numbers]
        is_nested = any(index.folders[n][1] for n in set(index.folder_numbers[numbers].tolist()))
        return not is_nested and bool(
            ((places[:, 1] > 0) & (places[:, 2] == archives.IN_TAR)).all()
        )

    def image_reader(self, stream: IO[bytes]) -> Callable[[int], bytes]:
        members, index = MemberReader(stream), self.index

        def read(row: int) -> bytes:
            number = int(self._numbers[row])
            location = Location(*index.locations[number].tolist())
            _, parents = index.folders[index.folder_numbers[number]]
            if not location.size:
                if number in index.repeats:
                    raise BadImage("has the name of an earlier member. Rename one of the two.")
                if problem := index.problems.get(index.keys[number]):
                    raise BadImage(problem)
                return b""
            try:
                return members.read(parents, location)
            except Exception as error:
                # A zip's members and nested archives are packed one by one, so the rest are valid.
                if is_from_system(error) or not (parents or location.packed_size):
                    raise
                raise BadImage(archives.damage_message(error)) from None

        return read


def _as_unpacked(folder: str, archive: str) -> str:
    parts = []
    for part in folder.split("/"):
        if archives.is_archive(part):
            archive = archives.without_suffix(part)
            parts.append("" if has_shard_name(archive) else archive)
        elif part != archive:
            parts.append(part)
        else:
            parts.append(split_in_name(part) or "")
    return "/".join(part for part in parts if part not in ("", ".", ".."))
