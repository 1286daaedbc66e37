"""A local path or a URL, and the few operations that both have."""

import errno
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import PylatentError
from .atomic import open_atomic, partial_name, sync_folder, wrap_write_errors
from .stamps import Stamp
from .urls import URL_PATTERN, VERSION_QUERY, Entry, Unreachable, Url, names_a_version

Location = Path | Url
Parts = Iterable[bytes | memoryview]  # not an iterator, since a write may be tried again

_WRITE_ATTEMPTS = 3


def locate(name: str | os.PathLike[str] | Url) -> Location:
    """Return a URL, or a path with `~` expanded."""
    if isinstance(name, Url):
        return name
    if not (url := URL_PATTERN.fullmatch(text := os.fspath(name))):
        return Path(text).expanduser()
    protocol, rest = url[1].lower(), url[2].rstrip("/")
    key, has_version, _ = rest.partition(VERSION_QUERY)
    if re.match("[^/]*:.*@", rest) or re.search(r"\?[^/]*=", key):
        raise PylatentError(
            f"{protocol}://...: the URL holds a password or a signature, which would be recorded. "
            "Leave that out, and put the credentials in the environment."
        )
    if has_version:
        raise names_a_version(f"{protocol}://{rest}")
    if protocol == "file":
        return Path(f"/{rest}")
    if protocol in ("http", "https") or "::" in protocol:
        raise PylatentError(
            f"{protocol}://{rest}: is not in object storage. Use s3://, gs://, az:// or hf://, "
            "or download it."
        )
    return Url(f"{protocol}://{rest}")


@contextmanager
def wrap_outages() -> Iterator[None]:
    """Turn an outage of object storage in the block into a PylatentError."""
    try:
        yield
    except Unreachable as error:
        raise PylatentError(
            f"{error.filename}: storage could not be reached ({error.strerror}). Check the "
            "connection and the credentials, and run the command again."
        ) from error


def absolute(location: Location) -> Location:
    """Return a location that does not depend on the working folder."""
    return location if isinstance(location, Url) else location.absolute()


def list_files(folder: Location) -> dict[str, Entry]:
    """List every file under a folder, by its relative path. A missing folder has none."""
    if isinstance(folder, Url):
        return folder.files()
    files: dict[str, Entry] = {}
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                files |= {f"{entry.name}/{x}": y for x, y in list_files(Path(entry)).items()}
            elif found := file_entry(Path(entry)):
                files[entry.name] = found
    return files


def file_entry(file: Location) -> Entry | None:
    """Describe a file, or return None if there is none."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if isinstance(file, Url):
            return file.entry()
        return Entry(Stamp.of([status := file.stat()]), status.st_mtime)
    return None


def read_file(file: Location) -> bytes | None:
    """Return a file's bytes, or None if there is no such regular file."""
    with suppress(FileNotFoundError):
        if isinstance(file, Url):
            return file.read_up_to(0)  # or s3fs first asks for the size
        return file.read_bytes() if file.is_file() else None
    return None


def write_file(file: Location, parts: Parts) -> None:
    """Replace a file atomically, and make its folder if need be."""
    with wrap_write_errors(file):
        if isinstance(file, Url):
            return file.write(b"".join(parts))
        file.parent.mkdir(parents=True, exist_ok=True)
    # Another writer may clear our temporary file away, since it cannot know that we are alive.
    for attempts_left in reversed(range(_WRITE_ATTEMPTS)):
        try:
            with open_atomic(file) as opened:
                return opened.writelines(parts)
        except PylatentError as error:
            if not (attempts_left and isinstance(error.__cause__, FileNotFoundError)):
                raise
    return None


def create_file(file: Location, parts: Iterable[bytes | memoryview]) -> bool:
    """Publish a file that is alone in its folder, unless it exists. Of racers, only one succeeds.

    Locally the folder is renamed into place, which needs neither locks nor hard links.
    """
    with wrap_write_errors(file):
        if isinstance(file, Url):
            return file.create(b"".join(parts))
        staging = file.parent.with_name(partial_name())
        try:
            staging.mkdir(parents=True)
            with open_atomic(staging / file.name) as opened:
                opened.writelines(parts)
            staging.rename(file.parent)
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                return False
            raise
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        sync_folder(staging.parent)
    return True


def move_file(file: Location, target: Location) -> None:
    """Move a file, if it is still there. It then counts as modified now."""
    with wrap_write_errors(target), suppress(FileNotFoundError):
        if isinstance(file, Url):
            return file.move(Url(str(target)))
        (path := Path(str(target))).parent.mkdir(exist_ok=True)
        with suppress(PermissionError):  # another user's
            os.utime(file)
        file.rename(path)
    return None


def delete_file(file: Location) -> None:
    """Delete a file, if it is still there."""
    with wrap_write_errors(file), suppress(FileNotFoundError):
        file.delete() if isinstance(file, Url) else file.unlink()
