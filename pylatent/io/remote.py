"""`RemotePath`: a listed file or folder in object storage, which formats read as they do a Path."""

import errno
import fnmatch
import hashlib
import io
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, Any, Self

import xxhash

from ..errors import PylatentError, cause
from .spool import SPOOL
from .stamps import Stamp, Status, changed
from .streams import SizedStream
from .urls import Unreachable, Url, stamp_of

# A stream's requests double in size, so that little is fetched if only its start is read.
_FIRST_BLOCK, _LARGEST_BLOCK = 4 << 10, 8 << 20
# A key may have two slashes in a row. The second then starts a name.
_PART = re.compile("/*[^/]+/?")


class _Tree:
    """What listings have shown, by URL. No folder is listed twice."""

    def __init__(self) -> None:
        self.files: dict[str, Stamp] = {}
        self.folders: dict[str, dict[str, bool]] = {}  # each name in it, and if that is a folder
        self.listed, self.listed_below = set[str](), set[str]()
        self.faults: list[PylatentError] | None = None  # kept only by `strictly`

    def is_listed_below(self, text: str) -> bool:
        while text and text not in self.listed_below:
            text = text.rpartition("/")[0]
        return bool(text)

    def add(self, root: str, found: dict[str, Stamp | None]) -> None:
        for path, stamp in found.items():
            folder = root
            self.folders.setdefault(root, {})
            for part in _PART.findall(path):
                name, is_folder = part.removesuffix("/"), part.endswith("/")
                names = self.folders[folder]
                names[name] = is_folder or names.get(name, False)
                folder = f"{folder}/{name}"
                if is_folder:
                    self.folders.setdefault(folder, {})
            if stamp:
                self.files[folder] = stamp
        for text in self.files.keys() & self.folders.keys():
            if self.files.pop(text).size:  # an empty one only marks the folder
                raise PylatentError(f"{text}: is both a file and a folder. Rename one of them.")


@dataclass(frozen=True, order=True)
class RemotePath(Url):
    """The part of Path that only reads. Questions are answered from listings.

    Opening it, here or through `os.fspath`, downloads the listed version into the spool. A fault
    raises a PylatentError whose cause is from the system. It is pickled without the listings.
    """

    known: Stamp | None = field(default=None, compare=False)
    tree: _Tree | None = field(default=None, compare=False, repr=False)

    @classmethod
    def find(cls, url: Url) -> Self | None:
        """Ask storage for a file or folder. Return None if there is none."""
        with suppress(FileNotFoundError):
            with cls(url.text)._requesting(may_be_missing=True):
                entry = url.entry()
            found = cls(url.text, entry.stamp if entry else None, tree := _Tree())
            if entry is None:
                tree.folders[url.text] = {}
            elif not entry.stamp.size and found.names(below=True):  # it only marks a folder
                return cls(url.text, None, tree)
            return found
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return RemotePath, (self.text, self.stamp)

    def __truediv__(self, name: str) -> "RemotePath":
        name = name.removesuffix("/")
        return RemotePath(f"{self.text}/{name}", None, self.tree) if name else self

    @property
    def parent(self) -> "RemotePath":
        """The folder that it is in. A bucket is its own."""
        return self if self._is_top else RemotePath(super().parent.text, None, self.tree)

    @property
    def suffix(self) -> str:
        """As Path's."""
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        """As Path's."""
        return PurePosixPath(self.name).stem

    def with_name(self, name: str) -> "RemotePath":
        """As Path's."""
        return self.parent / name

    def resolve(self) -> Self:
        """Return itself, since storage has neither links nor a working folder."""
        return self

    absolute = resolve

    @property
    def stamp(self) -> Stamp | None:
        """The listed version, or None if it is no file."""
        if self.known or not (tree := self.tree):
            return self.known
        if not (self.text in tree.files or self.text in tree.folders or self._is_top):
            self.parent.names()
        return tree.files.get(self.text)

    def is_file(self) -> bool:
        """As Path's."""
        return self.stamp is not None

    def is_dir(self) -> bool:
        """As Path's."""
        return not self.is_file() and self.tree is not None and self.text in self.tree.folders

    def exists(self) -> bool:
        """As Path's."""
        return self.is_file() or self.is_dir()

    def stat(self) -> Status:
        """Return the listed size, with the version in the place of the mtime."""
        if (stamp := self.stamp) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.text)
        return Status(stamp.size, stamp.mtime_ns)

    def names(self, below: bool = False) -> dict[str, bool]:
        """Return whether each name in it is a folder. `below` lists all levels in one go."""
        tree = self.tree or _Tree()
        listed = tree.listed_below if below else tree.listed
        if not (self.text in listed or tree.is_listed_below(self.text)):
            with self._requesting():
                tree.add(self.text, self.contents(below))
            listed.add(self.text)
        return tree.folders.get(self.text, {})

    def iterdir(self) -> Iterator["RemotePath"]:
        """As Path's."""
        return map(self.__truediv__, list(self.names()))

    def glob(self, pattern: str) -> Iterator["RemotePath"]:
        """As Path's, without `**`."""
        first, _, rest = pattern.partition("/")
        for name, is_folder in list(self.names().items()):
            if fnmatch.fnmatchcase(name, first) and (is_folder or not rest):
                yield from (self / name).glob(rest) if rest else [self / name]

    def __fspath__(self) -> str:
        size = self.stat().st_size
        with self._requesting():
            return str(SPOOL.fetch(self._spool_name, size, self._download_listed))

    def open(self, mode: str = "rb", buffering: int = -1) -> IO[bytes]:
        """Open its copy in the spool."""
        with self.held():
            return Path(os.fspath(self)).open(mode, buffering)

    def held(self) -> AbstractContextManager[None]:
        """Keep its copy in the spool during the block, if it has one or gets one."""
        return SPOOL.held(self._spool_name)

    def mark_spent(self) -> None:
        """Let its copy go before those that are still to be read."""
        SPOOL.mark_spent(self._spool_name)

    def discard_copy(self) -> None:
        """Delete its copy, unless another reader has it open."""
        SPOOL.discard(self._spool_name)

    def peek(self) -> IO[bytes]:
        """Open it without downloading it, for reading a small part."""
        return self.open() if self._spool_name in SPOOL else io.BufferedReader(_Ranges(self), 1)

    def read_bytes(self) -> bytes:
        """Return the listed version's bytes. Unless the spool has them, they bypass it."""
        if self._spool_name in SPOOL:
            with self.open() as opened:
                return opened.read()
        size = self.stat().st_size
        with self._requesting():
            # Asked for a range, a driver does not first ask for the size.
            data = self.read(0, size + 1) if size else b""
            # S3's ETag is mostly the MD5, and then the check needs no request.
            if (
                stamp_of(len(data), hashlib.md5(data, usedforsecurity=False).hexdigest())
                != self.stamp
            ):
                self._check_listed(len(data))
        return data

    @property
    def _is_top(self) -> bool:
        return self.text.count("/") <= 2

    @property
    def _spool_name(self) -> str:
        return xxhash.xxh3_128_hexdigest(ascii((self.text, self.stamp)).encode())

    def _download_listed(self, file: Path) -> None:
        self.download(file, self.stat().st_size)
        self._check_listed(file.stat().st_size)

    def _check_listed(self, size: int) -> None:
        entry, listed = self.entry(), self.stat()
        if not (entry and entry.stamp == self.stamp and size == listed.st_size):
            raise changed(self, "since it was listed. Run the command again.")

    @contextmanager
    def _requesting(self, may_be_missing: bool = False) -> Iterator[None]:
        faults = self.tree.faults if self.tree else None
        if faults:  # each further request would be retried for as long
            raise faults[0]
        try:
            yield
        except (OSError, PylatentError) as error:
            if may_be_missing and isinstance(error, FileNotFoundError):
                raise
            named = error if isinstance(error, PylatentError) else self._named(error)
            if faults is not None:
                faults.append(named)
            raise named from named.__cause__

    def _named(self, error: OSError) -> PylatentError:
        if isinstance(error, Unreachable):
            problem = (
                f"storage could not be reached ({cause(error)}). Check the connection and the "
                "credentials, and run the command again."
            )
        elif isinstance(error, FileNotFoundError) and error.filename == self.text:
            problem = "was removed since it was listed. Run the command again."
        else:
            problem = (
                f"its {self.stat().st_size / 1e6:,.0f} MB cannot be kept in the temporary folder "
                f"{tempfile.gettempdir()} ({cause(error)}). Make room there, or set TMPDIR."
            )
        named = PylatentError(f"{self}: {problem}")
        named.__cause__ = error
        return named


AnyPath = Path | RemotePath


class _Ranges(SizedStream):
    """A remote file as a stream, which fetches only around what is read."""

    def __init__(self, file: RemotePath) -> None:
        super().__init__(file.stat().st_size)
        self._file = file
        self._start, self._block, self._wanted = 0, b"", _FIRST_BLOCK

    def readinto(self, buffer: Any) -> int:
        if (start := self._position) >= self._size:
            return 0
        if not 0 <= start - self._start < len(self._block):
            stop = min(start + max(self._wanted, len(buffer)), self._size)
            with self._file._requesting():
                self._start, self._block = start, self._file.read(start, stop)
            self._wanted = min(2 * self._wanted, _LARGEST_BLOCK)
        data = self._block[start - self._start : start - self._start + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def find_path(location: Path | Url) -> AnyPath | None:
    """Return the file or folder that is there now, or None."""
    if isinstance(location, Url):
        return RemotePath.find(location)
    try:
        return location if location.exists() else None
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:  # as a long list in braces is
            raise
    return None


def as_path(location: Path | Url) -> AnyPath:
    """Return a path or a URL as something to read from, whether it exists or not."""
    if isinstance(location, Path | RemotePath):
        return location
    return RemotePath.find(location) or RemotePath(location.text)


@contextmanager
def strictly(path: object) -> Iterator[None]:
    """End the block with the first fault of storage around a remote path, even one that it caught.

    Code that passes over damaged files must not take an outage for damage.
    """
    tree = (path.tree if isinstance(path, RemotePath) else None) or _Tree()
    faults = tree.faults = []
    try:
        yield
    except PylatentError:
        if not faults:
            raise
    finally:
        tree.faults = None
    if faults:
        raise faults[0]


def local_folder(files: Sequence[RemotePath]) -> Path:
    """Return a folder that has these files under their names, for a library to load at once."""
    copies = [Path(os.fspath(file)) for file in files]
    folder = Path(tempfile.mkdtemp(dir=copies[0].parent))
    for file, copy in zip(files, copies, strict=True):
        (folder / file.name).symlink_to(copy)
    return folder


def resolved(location: Path | Url) -> Path | Url:
    """Return a location that depends neither on the working folder nor on links."""
    return location if isinstance(location, Url) else location.resolve()


def peek(file: AnyPath) -> IO[bytes]:
    """Open a file of which only a small part will be read."""
    return file.peek() if isinstance(file, RemotePath) else file.open("rb")
