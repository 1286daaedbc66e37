"""Listing and reading the members of tar and zip archives, nested archives included."""

import io
import re
import struct
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby, islice
from typing import IO, Any, NamedTuple, cast

import numpy as np

from ..common.rows import Int64s, picked
from ..errors import cause, is_from_system
from . import tars
from .compression import decompressed, first_bytes
from .streams import SizedStream

TAR_SUFFIXES = (
    *(".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz", ".tbz2"),
    *(".tar.xz", ".txz", ".tar.zst", ".tar.zstd", ".tzst"),
)
ZIP_SUFFIXES = (".zip", ".cbz")
SUFFIXES = TAR_SUFFIXES + ZIP_SUFFIXES
MAX_DEPTH = 3

_SUFFIX = re.compile(f"({'|'.join(map(re.escape, SUFFIXES))})$", re.IGNORECASE)
IN_TAR = -1
_ENCRYPTED, _UTF8 = 0x1, 0x800  # a zip member's flags
_RUN_MEMBERS = 4096


def is_archive(path: str) -> bool:
    """Return whether `path` has the suffix of a tar or zip."""
    return path.lower().endswith(SUFFIXES)


def without_suffix(path: str) -> str:
    """Return `path` without its archive suffix, such as `.tar.gz`."""
    return _SUFFIX.sub("", path)


def is_zip(stream: IO[bytes]) -> bool:
    """Return whether the stream starts as a zip does."""
    return first_bytes(stream).startswith((b"PK\x03\x04", b"PK\x05\x06"))


class Location(NamedTuple):
    """Where a member is in its archive."""

    offset: int  # of its bytes in a tar, and of its header in a zip
    size: int
    method: int = IN_TAR
    packed_size: int = 0
    crc: int = 0


NOWHERE = Location(0, 0)
Parents = tuple[Location, ...]  # of the archives that a member is nested in, outermost first


class Member(NamedTuple):
    """A file or folder in an archive."""

    path: str  # with the archives that it is nested in as folders
    parents: Parents
    location: Location
    problem: str  # why it cannot be read and what to do; empty if it can
    in_zip: bool

    @property
    def is_folder(self) -> bool:
        """Whether it is a folder."""
        return self.path.endswith("/") or not self.path


class Run(NamedTuple):
    """Adjoining files of an archive, as columns. A folder, an archive or a problem comes alone."""

    paths: list[str]
    parents: Parents
    locations: Int64s  # (N, 5)
    problem: str
    in_zip: bool
    stream: IO[bytes]  # to pass to `open_member`
    heads: Sequence[bytes] = ()

    def member(self, number: int) -> Member:
        """Return one of the members."""
        location = Location(*self.locations[number].tolist())
        return Member(self.paths[number], self.parents, location, self.problem, self.in_zip)

    def select(self, numbers: Int64s) -> "Run":
        """Return some of the members."""
        paths, heads = picked(self.paths, numbers), self.heads and picked(self.heads, numbers)
        return self._replace(paths=paths, locations=self.locations[numbers], heads=heads)

    def head(self, number: int) -> bytes:
        """Return a member's first 64 bytes. Call it before the walk goes on."""
        if self.heads:
            return self.heads[number]
        return read_start(self.stream, self.member(number).location, tars.HEAD_BYTES)


def walk(
    stream: IO[bytes],
    should_enter: Callable[[Member, IO[bytes]], bool],
    most: int = _RUN_MEMBERS,
    prefix: str = "",
    parents: Parents = (),
) -> Iterator[Run]:
    """Yield the entries of a decompressed archive, in runs of at most `most`.

    A nested archive is replaced by a folder and its members if `should_enter` says so. If it is
    damaged, it is yielded again after the members that were found, with `problem` set.
    """
    for run in (_zip_runs if is_zip(stream) else _tar_runs)(stream, most):
        paths = [prefix + name.removeprefix("./") for name in run.paths]
        run, path = run._replace(paths=paths, parents=parents), paths[0]
        if run.problem or not is_archive(path) or not should_enter(run.member(0), run.stream):
            yield run
        elif len(parents) == MAX_DEPTH:
            yield run._replace(problem=f"is nested in more than {MAX_DEPTH} archives. Unpack them.")
        else:
            yield run._replace(paths=[f"{path}/"])
            location = run.member(0).location
            try:
                inner = decompressed(open_member(run.stream, location))
                yield from walk(inner, should_enter, most, f"{path}/", (*parents, location))
            except Exception as error:  # each codec raises its own
                if is_from_system(error):
                    raise
                yield run._replace(problem=damage_message(error))


def damage_message(error: Exception) -> str:
    """Return the message for a member that raised `error`."""
    return f"is damaged or unreadable ({cause(error)}). Restore it, or leave it out with `exclude`."


def open_member(stream: IO[bytes], location: Location) -> IO[bytes]:
    """Open a member without reading its archive's table again. A zip's checksum is checked."""
    offset, size, method, packed_size, crc = location
    if method == IN_TAR:
        return io.BufferedReader(_ByteRange(stream, offset, size))
    info = zipfile.ZipInfo("its data")
    info.compress_type, info.compress_size = method, packed_size
    info.file_size, info.CRC = size, crc
    packed = io.BufferedReader(_ByteRange(stream, data_offset(stream, offset), packed_size))
    return cast(IO[bytes], zipfile.ZipExtFile(packed, "r", info))


def read_start(stream: IO[bytes], location: Location, most: int) -> bytes:
    """Return at most that many of a member's first bytes."""
    if location.method != IN_TAR:
        return open_member(stream, location).read(most)
    stream.seek(location.offset)
    return stream.read(min(most, location.size))


class MemberReader:
    """A reader of members in any order, which keeps the last nested archive open."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._streams: dict[Parents, IO[bytes]] = {(): stream}

    def read(self, parents: Parents, location: Location) -> bytes:
        """Return a member's bytes."""
        return read_start(self._stream(parents), location, location.size)

    def open(self, parents: Parents, location: Location) -> IO[bytes]:
        """Open a member."""
        return open_member(self._stream(parents), location)

    def _stream(self, parents: Parents) -> IO[bytes]:
        if parents not in self._streams:
            inner = decompressed(open_member(self._stream(parents[:-1]), parents[-1]))
            outer = {key: s for key, s in self._streams.items() if key == parents[: len(key)]}
            self._streams = outer | {parents: inner}
        return self._streams[parents]


class _ByteRange(SizedStream):
    """A range of another stream, as a file."""

    def __init__(self, stream: IO[bytes], offset: int, size: int) -> None:
        super().__init__(size)
        self._stream, self._offset = stream, offset

    def readinto(self, buffer: Any) -> int:
        if (wanted := min(len(buffer), self._size - self._position)) <= 0:
            return 0
        self._stream.seek(self._offset + self._position)
        data = self._stream.read(wanted)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _zip_entries(stream: IO[bytes]) -> Iterator[tuple[str, Location, str]]:
    with zipfile.ZipFile(stream) as archive:
        entries = sorted(archive.infolist(), key=lambda info: info.header_offset)
    for info in entries:
        name = info.filename.replace("\\", "/")
        if not info.flag_bits & _UTF8:  # macOS writes UTF-8 without saying so
            with suppress(UnicodeError):
                name = name.encode("cp437").decode()
        where = info.header_offset, info.file_size, info.compress_type, info.compress_size
        problem = "is encrypted. Unpack the archive." if info.flag_bits & _ENCRYPTED else ""
        yield name, Location(*where, info.CRC), problem


def _zip_runs(stream: IO[bytes], most: int) -> Iterator[Run]:
    def is_alone(entry: tuple[str, Location, str]) -> bool:
        name, _, problem = entry
        return bool(problem) or not name or name.lower().endswith(("/", *SUFFIXES))

    for alone, entries in groupby(_zip_entries(stream), is_alone):
        while some := list(islice(entries, 1 if alone else most)):
            names, locations, problems = zip(*some, strict=True)
            yield Run(list(names), (), np.array(locations, np.int64), problems[0], True, stream)


def _tar_runs(stream: IO[bytes], most: int) -> Iterator[Run]:
    file = tars.Rewindable(stream)
    for names, extents, heads, problem in tars.entries(file, most, SUFFIXES):
        locations = np.full((len(names), len(NOWHERE)), NOWHERE)
        locations[:, :2] = extents
        yield Run(names, (), locations, problem, False, cast(IO[bytes], file), heads)


def data_offset(file: IO[bytes], header_offset: int) -> int:
    """Return where a zip member's data starts: after its header, name and extra field."""
    file.seek(header_offset)
    lengths: tuple[int, int] = struct.unpack("<26xHH", file.read(30))
    return header_offset + 30 + sum(lengths)
