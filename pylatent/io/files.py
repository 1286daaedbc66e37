"""The files of a source, and telling whether one is still the version that was read."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import lru_cache
from pathlib import Path
from typing import Any

import xxhash

from ..errors import Ambiguous, PylatentError, cause, printable
from .remote import AnyPath, RemotePath
from .stamps import UNKNOWN as UNKNOWN
from .stamps import Stamp as Stamp
from .stamps import changed
from .urls import URL_PATTERN


class File:
    """A file of a source. Its version covers its `companions` too, such as a file of labels."""

    is_shared = False  # whether other inputs are in it too
    remedy = "Restore it"  # if it cannot be read

    def __init__(self, path: AnyPath, *companions: AnyPath) -> None:
        self.path, self.companions = path, companions
        self._pinned: Stamp | None = None

    def __str__(self) -> str:
        return str(self.path)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pinned": self._pinned and self._pinned.portable}

    @property
    def is_remote(self) -> bool:
        """Whether opening it waits for a download, so that several should be in flight."""
        return isinstance(self.path, RemotePath)

    @property
    def is_missing(self) -> bool:
        """Whether nothing is at its path, as for a part that a numbered set lacks."""
        return not (self.path.exists() if self.is_remote else os.path.lexists(self.path))

    def stamp(self) -> Stamp:
        """Return its present version."""
        return Stamp.of([path.stat() for path in (self.path, *self.companions)])

    def content_hash(self) -> int:
        """Read all of it, and return its hash."""
        self.check_regular()
        return content_hash(self.path, *self.companions)

    def held(self) -> AbstractContextManager[object]:
        """Keep a remote file's local copy during the block, so that it is downloaded only once."""
        if not self.is_remote:
            return nullcontext()
        stack = ExitStack()
        for path in self.path, *self.companions:
            if isinstance(path, RemotePath):
                stack.enter_context(path.held())
        return stack

    def mark_spent(self) -> None:
        """Note that it has been read to its end, so a local copy need not be kept."""
        for path in self.path, *self.companions:
            if isinstance(path, RemotePath) and not self.is_shared:
                path.mark_spent()

    def discard_copy(self) -> None:
        """Delete a remote file's local copy, but none that other inputs may need."""
        if isinstance(self.path, RemotePath) and not self.is_shared:
            self.path.discard_copy()

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """Read what will be kept, such as a header. The first use fixes the file's version."""
        with self.wrap_errors(), self.held():
            if self._pinned is None:
                self.check_regular()
                self._pinned = self.stamp()
            else:
                self.check_unchanged()
            yield

    def check_unchanged(self) -> None:
        """Raise if it has changed since `pinned` was first used."""
        if self._pinned is None:
            return
        with self.wrap_errors():
            now = self.stamp()
        if now.portable == self._pinned:
            self._pinned = now
        if now != self._pinned:
            raise self.changed("since it was opened. Open the source again.")

    def check_regular(self) -> None:
        """Raise if it is a pipe or the like, since opening one would hang."""
        if not self.path.is_file() and self.path.exists():
            raise self.error("is not a regular file. Move it out of the source.")

    def error(self, problem: str) -> PylatentError:
        """Return an error that names the file."""
        return PylatentError(f"{self}: {problem}")

    def changed(self, when: str) -> PylatentError:
        """Return the error for a file that changed, which is transient and not damage."""
        return changed(self, when)

    def unreadable(self, error: Exception) -> PylatentError:
        """Return the error for a read that raised `error`."""
        problem = "is missing" if self.is_missing else "is damaged or unreadable"
        named = self.error(
            f"{problem} ({cause(error)}). {self.remedy}, or leave it out with `exclude`."
        )
        named.__cause__ = error
        return named

    @contextmanager
    def wrap_errors(self) -> Iterator[None]:
        """Turn whatever the block raises into a PylatentError that names the file."""
        try:
            yield
        except Ambiguous as error:
            if str(error).startswith(printable(f"{self}:")):
                raise
            raise Ambiguous(f"{self}: {error}") from None
        except PylatentError:
            raise
        except Exception as error:  # zipfile, zlib, libdeflate and NumPy each raise their own
            raise self.unreadable(error) from error


class SharedFile(File):
    """The files of an episode, which hold other episodes too. Messages call it by `name`."""

    is_shared = True

    def __init__(self, name: str, path: AnyPath, *companions: AnyPath) -> None:
        super().__init__(path, *companions)
        self._name, self._paths = name, (path, *companions)

    def __str__(self) -> str:
        return self._name

    @property
    def is_missing(self) -> bool:
        return any(File(path).is_missing for path in self._paths)

    def content_hash(self) -> int:
        hashes = []
        for file in map(File, self._paths):
            file.check_regular()
            hashes.append(remembered_hash(file.path))
        return xxhash.xxh3_64_intdigest(repr(hashes).encode()) >> 1

    def unreadable(self, error: Exception) -> PylatentError:
        if not (missing := [path for path in self._paths if File(path).is_missing]):
            return super().unreadable(error)
        named = self.error(f"{missing[0]} is missing. Restore it, or leave it out with `exclude`.")
        named.__cause__ = error
        return named


def remembered_hash(file: AnyPath) -> int:
    """Return a file's `content_hash`, which is read again only if its stamp has changed."""
    return _hash_at(file, Stamp.of([file.stat()]))


@lru_cache(256)
def _hash_at(file: AnyPath, _: Stamp) -> int:
    return content_hash(file)


def content_hash(*files: AnyPath) -> int:
    """Return XXH3-64 of the files' bytes, as the signed integer that a store keeps."""
    digest = xxhash.xxh3_64()
    for file in files:
        with file.open("rb", buffering=0) as opened:
            while block := opened.read(1 << 18):
                digest.update(block)
    return int.from_bytes(digest.digest(), signed=True)


def local_path(name: str | os.PathLike[str]) -> Path:
    """Return the path with `~` expanded. A URL is an error, since it would pass for a folder."""
    text = os.fspath(name)
    if url := URL_PATTERN.fullmatch(text):
        raise PylatentError(
            f"{url[1]}://{url[2]}: is a URL, and only local paths are supported. "
            "Use a local or mounted folder."
        )
    return Path(text).expanduser()
