"""Listing and reading the members of tar and zip archives, nested archives included."""

import io
import posixpath
import re
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple, Self, cast

from ..errors import cause, is_from_system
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
# A tar ends in two blocks of zeros, and is padded to whole records. These are their usual sizes.
_RECORD_BYTES = (tarfile.RECORDSIZE, 126 * tarfile.BLOCKSIZE, *(1 << n for n in range(15, 21)))
# The name, size, checksum and type of a regular file or a pax header with no name prefix (GNU
# keeps times there).
_SIMPLE_HEADER = re.compile(
    rb"(.{100}).{24}([0-7]{11}).{13}([0-7]{6})\0 ([0x]).{100}(?:ustar  \0.{247}|.{88}\0.{166})",
    re.DOTALL,
)
_PAX_TIMES = re.compile(rb"(?:[1-9]\d* [acm]time=[-.\d]+\n)+")  # WebDataset gives each member one
_BLOCK = tarfile.BLOCKSIZE
_TRUNCATED = "it is cut short, or a member's header is damaged"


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


def walk(
    stream: IO[bytes],
    should_enter: Callable[[Member, IO[bytes]], bool],
    prefix: str = "",
    parents: Parents = (),
) -> Iterator[tuple[Member, IO[bytes]]]:
    """Yield each entry of a decompressed archive, with the stream to pass to `open_member`.

    A nested archive is replaced by a folder and its members if `should_enter` says so. If it is
    damaged, it is yielded again after the members that were found, with `problem` set.
    """
    in_zip = is_zip(stream)
    for name, location, problem in (_zip_entries if in_zip else _tar_entries)(stream):
        member = Member(prefix + name.removeprefix("./"), parents, location, problem, in_zip)
        if problem or not is_archive(name) or not should_enter(member, stream):
            yield member, stream
        elif len(parents) == MAX_DEPTH:
            problem = f"is nested in more than {MAX_DEPTH} archives. Unpack them."
            yield member._replace(problem=problem), stream
        else:
            yield member._replace(path=f"{member.path}/"), stream
            try:
                inner = decompressed(open_member(stream, location))
                yield from walk(inner, should_enter, f"{member.path}/", (*parents, location))
            except Exception as error:  # each codec raises its own
                if is_from_system(error):
                    raise
                yield member._replace(problem=damage_message(error)), stream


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


def _simple_header(block: bytes | bytearray) -> tuple[bytes, str, int]:
    """Return a header's type, name and size. The type is empty if it takes tarfile to read it."""
    match = _SIMPLE_HEADER.match(block)
    # The low half of Adler-32 is the sum of the bytes, modulo 65,521, and is ten times as fast.
    blanked = block[:148] + b"        " + block[156:]
    if not match or int(match[3], 8) % 65521 != zlib.adler32(blanked, 0) & 0xFFFF:
        return b"", "", 0
    name = match[1].partition(b"\0")[0].decode(tarfile.ENCODING, "surrogateescape")
    return match[4], name, int(match[2], 8)


class _StrictTarInfo(tarfile.TarInfo):
    """A header that raises if damaged or missing, which tarfile takes for the end."""

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Self:
        """Parse only the name and size if possible: the rest costs more than a small JPEG."""
        kind, name, size = _simple_header(buf)
        if not kind:
            return super().frombuf(buf, encoding, errors)
        info = cls(name)
        info.type, info.size = kind, size
        return info

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise ValueError(_TRUNCATED) from error


class _Lookahead:
    """A stream with some bytes put back, since seeking back would inflate it from its start."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream, self.ahead = stream, b""

    def tell(self) -> int:
        return self.stream.tell() - len(self.ahead)

    def seek(self, offset: int) -> int:
        self.ahead = b""
        return self.stream.seek(offset)

    def read(self, size: int) -> bytes:
        data, self.ahead = self.ahead[:size], self.ahead[size:]
        return data + self.stream.read(size - len(data))


def _plain_files(archive: tarfile.TarFile, file: _Lookahead) -> Iterator[tuple[str, Location]]:
    """Yield the regular files that come next, several times as fast as tarfile does."""
    while not archive.pax_headers:  # which may rename or resize any member
        file.seek(archive.offset)
        kind, name, size = _simple_header(headers := file.stream.read(_BLOCK))
        if kind == tarfile.XHDTYPE and 0 < size <= _BLOCK:
            headers += file.stream.read(2 * _BLOCK)
            if _PAX_TIMES.fullmatch(headers, _BLOCK, _BLOCK + size):
                kind, name, size = _simple_header(headers[2 * _BLOCK :])
        if kind != tarfile.REGTYPE:
            file.ahead = headers
            return
        start = archive.offset + len(headers)
        archive.offset = start + size + -size % _BLOCK
        yield name, Location(start, size)


def _tar_entries(stream: IO[bytes]) -> Iterator[tuple[str, Location, str]]:
    files: dict[str, Location] = {}  # the targets of links
    file: Any = _Lookahead(stream)
    with tarfile.open(fileobj=file, mode="r:", tarinfo=_StrictTarInfo) as archive:
        ended = archive.firstmember is None  # type: ignore[attr-defined]
        while not ended and (info := archive.next()):
            archive.members.clear()  # type: ignore[attr-defined]
            location = None
            if info.isfile() and not info.issparse():
                location = Location(info.offset_data, info.size)
            elif info.islnk() or info.issym():
                folder = posixpath.dirname(info.name) if info.issym() else ""
                location = files.get(posixpath.normpath(posixpath.join(folder, info.linkname)))
            if location:
                files[posixpath.normpath(info.name)] = location
                yield info.name, location, ""
            elif info.isdir():
                yield f"{info.name}/", NOWHERE, ""
            else:
                problem = "is a link or is sparse, so it has no bytes. Pack it again with tar -h."
                yield info.name, NOWHERE, problem
            for name, location in _plain_files(archive, file):
                files[posixpath.normpath(name)] = location
                yield name, location, ""
        _check_end(file, archive.offset)


def _check_end(stream: IO[bytes], end: int) -> None:
    """Raise unless only padding follows the last member, which ends at `end`."""
    while block := stream.read(1 << 20):
        if block.strip(b"\0"):
            raise ValueError(_TRUNCATED)
    size = stream.tell()
    padding = size - end - 2 * tarfile.BLOCKSIZE
    if padding >= tarfile.RECORDSIZE and all(padding >= n or size % n for n in _RECORD_BYTES):
        raise ValueError(
            f"its last {size - end:,} bytes are zeros, as after a broken download; if it is whole, "
            "pack it again without tar's -b"
        )


def data_offset(file: IO[bytes], header_offset: int) -> int:
    """Return where a zip member's data starts: after its header, name and extra field."""
    file.seek(header_offset)
    lengths: tuple[int, int] = struct.unpack("<26xHH", file.read(30))
    return header_offset + 30 + sum(lengths)
