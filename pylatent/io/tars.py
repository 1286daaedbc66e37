"""Listing a tar's entries in one pass that never seeks back. C++ reads the usual headers."""

import io
import posixpath
import tarfile
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import IO, Any, NamedTuple, Self

import numpy as np

from .. import _cpu
from ..common.rows import Int64s

HEAD_BYTES = 64
# A tar ends in two blocks of zeros, and is padded to whole records. These are their usual sizes.
_RECORD_BYTES = (tarfile.RECORDSIZE, 126 * tarfile.BLOCKSIZE, *(1 << n for n in range(15, 21)))
_TRUNCATED = "it is cut short, or a member's header is damaged"
_NO_BYTES = "is a link or is sparse, so it has no bytes. Pack it again with tar -h."


class Entries(NamedTuple):
    """Adjoining regular files, or one entry of any kind. A folder's name ends in a slash."""

    names: list[str]
    extents: Int64s  # (N, 2): the offset and size of each one's bytes
    heads: Sequence[bytes] = ()  # the first `HEAD_BYTES` of each, if the stream has passed them
    problem: str = ""


class Rewindable:
    """A stream that keeps its last bytes, since seeking back would inflate it from its start."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream, self._kept = stream, b""
        self._position = self._end = stream.tell()
        self._error: Exception | None = None

    def tell(self) -> int:
        """Return the position."""
        return self._position

    def seek(self, offset: int) -> int:
        """Move to an offset from the start."""
        self._position = offset
        return offset

    def read(self, size: int) -> bytes:
        """Read from the position."""
        if self._error:
            raise self._error
        behind = self._end - self._position
        if not 0 <= behind <= len(self._kept):
            self.stream.seek(self._position)
            self._kept, self._end, behind = b"", self._position, 0
        data = self._kept[len(self._kept) - behind :][:size]
        if more := self.stream.read(size - len(data)):
            self._kept = (self._kept + more[-_cpu.TAR_WINDOW :])[-_cpu.TAR_WINDOW :]
            self._end += len(more)
        self._position += len(data) + len(more)
        return data + more

    def read_window(self, offset: int) -> bytes:
        """Read a member's headers and first bytes.

        An error waits for the next `read`, so that the members before the damage are listed.
        """
        self._position = offset
        try:
            return self.read(_cpu.TAR_WINDOW)
        except Exception as error:  # each codec raises its own
            self._error = error
            return b""


class _StrictTarInfo(tarfile.TarInfo):
    """A header that raises if damaged or missing, which tarfile takes for the end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise ValueError(_TRUNCATED) from error


class _LinkTargets:
    """The files so far. They are looked up by name only in a tar that has links."""

    def __init__(self) -> None:
        self.pending: list[Entries] = []
        self._extents: dict[str, list[int]] = {}

    def find(self, link: tarfile.TarInfo) -> list[int] | None:
        for names, extents, *_ in self.pending:
            self._extents.update(zip(map(posixpath.normpath, names), extents.tolist(), strict=True))
        self.pending.clear()
        folder = posixpath.dirname(link.name) if link.issym() else ""
        return self._extents.get(posixpath.normpath(posixpath.join(folder, link.linkname)))


def entries(file: Rewindable, most: int, alone: Sequence[str]) -> Iterator[Entries]:
    """Yield a tar's entries, up to `most` at a time. Those with a suffix in `alone` come singly."""
    waiting, count = list[Entries](), 0

    def flush() -> Iterator[Entries]:
        nonlocal waiting, count
        if waiting:
            names, extents, heads, _ = zip(*waiting, strict=True)
            waiting, count = [], 0
            yield Entries([*chain(*names)], np.concatenate(extents), [*chain(*heads)])

    # tarfile gives files one by one, but indexing a few costs as much as indexing many.
    try:
        for some in _entries(file, most, ("/", *alone)):
            if not some.heads or count + len(some.names) > most:
                yield from flush()
            if not some.heads:
                yield some
                continue
            waiting.append(some)
            if (count := count + len(some.names)) == most:
                yield from flush()
    except Exception:
        yield from flush()
        raise
    yield from flush()


def _entries(file: Rewindable, most: int, alone: tuple[str, ...]) -> Iterator[Entries]:
    """Yield entries as they are read. Those without heads must stay alone."""
    targets, stream = _LinkTargets(), file.stream
    is_file = isinstance(getattr(stream, "raw", None), io.FileIO)
    source = stream.fileno() if is_file else file.read_window
    opened: Any = file
    with tarfile.open(fileobj=opened, mode="r:", tarinfo=_StrictTarInfo) as archive:
        ended = archive.firstmember is None  # type: ignore[attr-defined]
        while not ended and (info := archive.next()):
            archive.members.clear()  # type: ignore[attr-defined]
            info.name, extent = _name_of(info, file), None
            if info.isfile() and not info.issparse():
                extent = [info.offset_data, info.size]
            elif info.islnk() or info.issym():
                extent = targets.find(info)
            if extent:
                targets.pending.append(Entries([info.name], np.array([extent], np.int64)))
                heads = []
                if info.isfile() and not f"/{info.name}".lower().endswith(alone):
                    file.seek(info.offset_data)
                    heads = [file.read(HEAD_BYTES)[: info.size]]
                yield targets.pending[-1]._replace(heads=heads)
            elif info.isdir():
                yield Entries([f"{info.name}/"], np.zeros((1, 2), np.int64))
            else:
                yield Entries([info.name], np.zeros((1, 2), np.int64), problem=_NO_BYTES)
            while not archive.pax_headers:  # which may rename or resize any member
                text, extents, heads, archive.offset = _cpu.list_tar_files(
                    source, archive.offset, most, HEAD_BYTES, alone, tarfile.ENCODING == "utf-8"
                )
                if not heads:
                    break
                names = text[:-1].decode(tarfile.ENCODING, "surrogateescape").split("\0")
                targets.pending.append(Entries(names, np.frombuffer(extents, "(2,)i8")))
                yield targets.pending[-1]._replace(heads=heads)
            file.seek(archive.offset)
        _check_end(file, archive.offset)


def _name_of(info: tarfile.TarInfo, file: Rewindable) -> str:
    """Return the name of the entry just read. tarfile takes a time from `tar -G` for its folder."""
    file.seek(info.offset_data - tarfile.BLOCKSIZE)
    header = file.read(tarfile.BLOCKSIZE)
    if header[257:265] == tarfile.GNU_MAGIC and (time := header[345:500].partition(b"\0")[0]):
        return info.name.removeprefix(f"{time.decode(tarfile.ENCODING, 'surrogateescape')}/")
    return info.name


def _check_end(file: Rewindable, end: int) -> None:
    """Raise unless only padding follows the last member, which ends at `end`."""
    while block := file.read(1 << 20):
        if block.strip(b"\0"):
            raise ValueError(_TRUNCATED)
    size = file.tell()
    padding = size - end - 2 * tarfile.BLOCKSIZE
    if padding >= tarfile.RECORDSIZE and all(padding >= n or size % n for n in _RECORD_BYTES):
        raise ValueError(
            f"its last {size - end:,} bytes are zeros, as after a broken download; if it is whole, "
            "pack it again without tar's -b"
        )
