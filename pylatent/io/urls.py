"""Files in object storage, through fsspec. Passing faults are retried, and nothing is cached."""

import errno
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import xxhash

from ..errors import PylatentError, cause
from .stamps import Stamp

T = TypeVar("T")

# How long a request is retried for, after the driver's own retries.
RETRY_SECONDS = 60.0
# The protocol and the rest. pathlib has often folded the two slashes into one already.
URL_PATTERN = re.compile(r"((?:[a-z]+::)*[a-z][a-z0-9+.-]+):/+(.*)", re.IGNORECASE | re.DOTALL)
VERSION_QUERY = "?versionId="
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure"}
# The names that drivers give to what changes with a file's content, and to when it did.
_VERSION_KEYS = "ETag", "etag", "blob_id", "mtime", "created"
_TIME_KEYS = "LastModified", "last_modified", "mtime", "created"
_PARTED_BYTES = 1 << 30
_DISK_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_SECRET_VARIABLE = re.compile("KEY|SECRET|TOKEN|PASSWORD|CONNECTION_STRING")


class Entry(NamedTuple):
    """What a listing says of a file."""

    stamp: Stamp
    modified: float  # in seconds since the epoch


class Unreachable(OSError):
    """Storage did not answer, or refused. That says nothing about the file itself."""

    is_refusal = False  # then other files may still be within reach


def is_outage(error: BaseException) -> bool:
    """Tell whether an error, or its cause, is that storage does not answer."""
    return any(isinstance(x, Unreachable) and not x.is_refusal for x in (error, error.__cause__))


@dataclass(frozen=True, order=True)
class Url:
    """A file or folder in object storage. A missing file raises FileNotFoundError."""

    text: str  # with no slash at its end

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.text}/{name}") if name else self

    @property
    def name(self) -> str:
        """Its last part."""
        return self.text.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        """The folder that it is in."""
        return Url(self.text.rpartition("/")[0])

    @property
    def _is_on_hub(self) -> bool:
        return self.text.startswith("hf://")

    @property
    def _is_on_s3(self) -> bool:
        return self.text.startswith(("s3://", "s3a://"))

    def read(self, start: int | None = None, stop: int | None = None) -> bytes:
        """Return its bytes, or those of a range that is not empty."""
        options = {"cache_type": "none"} if self._is_on_hub else {}  # or it reads 5 MB ahead
        return bytes(
            self.request(lambda fs, path: fs.cat_file(path, start=start, end=stop, **options))
        )

    def read_up_to(self, start: int, stop: int | None = None) -> bytes:
        """Return what it has of a range, which may be nothing."""

        def attempt(fs: Any, path: str) -> bytes:
            try:
                return bytes(fs.cat_file(path, start=start, end=stop))
            except FileNotFoundError:
                raise
            except Exception:
                # Each service refuses a range past the end in its own way, and that is no outage.
                if fs.info(path)["size"] <= start:
                    return b""
                raise

        return self.request(attempt)

    def download(self, file: Path, size: int | None = None) -> None:
        """Copy it to a local file. Knowing its size may save a request."""
        # To fetch in parts, s3fs first starts on the whole object, and throws that away.
        is_one_part = self._is_on_s3 and size is not None and size < _PARTED_BYTES
        options = {"max_concurrency": 1} if is_one_part else {}
        self.request(lambda fs, path: fs.get_file(path, str(file), **options))

    def upload(self, file: Path) -> None:
        """Replace it with a local file."""
        self.request(lambda fs, path: fs.put_file(str(file), path))

    def write(self, data: bytes) -> None:
        """Replace it."""
        self.request(lambda fs, path: fs.pipe_file(path, data))

    def create(self, data: bytes) -> bool:
        """Write it unless it exists, in one step. Return whether it now holds `data`."""

        def attempt(fs: Any, path: str) -> bool:
            try:
                fs.pipe_file(path, data, mode="create")
            except Exception as error:
                # Each service reports a lost race in its own way, and a retry may lose to itself.
                try:
                    return bool(fs.cat_file(path) == data)
                except FileNotFoundError:
                    raise error from None
            return True

        return self.request(attempt)

    def move(self, target: "Url") -> None:
        """Copy it within its service, and then delete it."""
        self.request(lambda fs, path: fs.cp_file(path, fs._strip_protocol(target.text)))
        self.delete()

    def delete(self) -> None:
        """Delete the file."""
        self.request(lambda fs, path: fs.rm_file(path))

    def entry(self) -> Entry | None:
        """Describe the file, or return None for a folder."""

        def describe(fs: Any, path: str) -> Any:
            if self._is_on_hub and fs.resolve_path(path).path:
                return fs.info(path, refresh=True, expand_info=True)  # or it has no version
            return fs.info(path)

        details = self.request(describe)
        return _entry(details) if details["type"] == "file" else None

    def files(self) -> dict[str, Entry]:
        """List every file under the folder, by its relative path. A missing folder has none."""

        def find(fs: Any, path: str) -> dict[str, Entry]:
            prefix = f"{path.rstrip('/')}/"
            return {
                name.removeprefix(prefix): _entry(details)
                for name, details in self._find(fs, path).items()
                if name.startswith(prefix) and not name.endswith("/") and details["type"] == "file"
            }

        try:
            return self.request(find)
        except FileNotFoundError:
            return {}

    def contents(self, below: bool) -> dict[str, Stamp | None]:
        """List the folder, or all levels `below` it. The paths of folders end in a slash."""

        def find(fs: Any, path: str) -> dict[str, Stamp | None]:
            prefix, found = f"{path.rstrip('/')}/", dict[str, Stamp | None]()
            if self._is_on_hub:  # its driver keeps listings, whatever it is told
                fs.dircache.clear()
                fs.clear_instance_cache()  # each thread has an instance
            for details in self._find(fs, path).values() if below else fs.ls(path, True):
                name = details["name"]
                if details["type"] != "file" or name.endswith("/"):
                    found[f"{name.rstrip('/')}/"] = None
                else:
                    found[name] = _entry(details).stamp
            return {x.removeprefix(prefix): y for x, y in found.items() if x.startswith(prefix)}

        try:
            return self.request(find)
        except FileNotFoundError:
            return {}

    def _find(self, fs: Any, path: str) -> Any:
        # Of an empty folder, s3fs asks twice more whether it is a file. Of a prefix it does not.
        if self._is_on_s3:
            bucket, key, _ = fs.split_path(path)
            return fs.find(bucket, prefix=key and f"{key}/", detail=True)
        return fs.find(path, detail=True)

    def request(self, function: Callable[[Any, str], T]) -> T:
        """Call a function with its fsspec file system and its path there, until that works."""
        import tenacity

        if self._is_on_s3 and VERSION_QUERY in self.text:  # s3fs would cut the key there
            raise names_a_version(self.text)
        fs = self.file_system()
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            wait=tenacity.wait_random_exponential(0.1, 10),
            stop=tenacity.stop_after_delay(RETRY_SECONDS),
            reraise=True,
        )
        try:
            return retrying(function, fs, fs._strip_protocol(self.text))
        except FileNotFoundError as error:
            raise FileNotFoundError(errno.ENOENT, _without_secrets(error), self.text) from None
        except Exception as error:
            if _is_disk_full(error):
                raise
            unreachable = Unreachable(errno.EHOSTUNREACH, _without_secrets(error), self.text)
            unreachable.is_refusal = isinstance(error, PermissionError)
            raise unreachable from None

    def file_system(self) -> Any:
        """Return its driver. fsspec keeps one for each process, so a fork gets its own."""
        import fsspec

        protocol = self.text.partition("://")[0]
        options: dict[str, Any] = {"use_listings_cache": False}
        if _EXTRAS.get(protocol) == "s3":  # botocore would allow only ten requests in flight
            configured = fsspec.config.conf.get(protocol, {}).get("config_kwargs", {})
            options["config_kwargs"] = {"max_pool_connections": 64, **configured}
        try:
            return fsspec.filesystem(protocol, **options)
        except ImportError as error:
            extra = _EXTRAS.get(protocol, protocol == "hf" and "hf")
            remedy = (
                f"In pylatent's folder, run: pip install '.[{extra}]'" if extra else cause(error)
            )
            raise PylatentError(f"{self}: its driver is not installed. {remedy}") from None
        except ValueError as error:
            raise PylatentError(
                f"{self}: cannot be opened ({_without_secrets(error)}). "
                "Use s3://, gs://, az:// or hf://, with credentials in the environment."
            ) from None


def names_a_version(url: str) -> PylatentError:
    """Return the error for a URL, or a key, with `VERSION_QUERY` in it."""
    return PylatentError(
        f"{url.partition(VERSION_QUERY)[0]}{VERSION_QUERY}...: names a version of an object, and "
        "only the newest can be read. Copy the object to a key without that ending, and use the "
        "copy."
    )


def stamp_of(size: int, version: str) -> Stamp:
    """Return a file's stamp. Every machine sees the same ETag, so it takes the mtime's place."""
    return Stamp(size, xxhash.xxh3_64_intdigest(version.strip('"').encode()) >> 1, 1)


def _entry(details: dict[str, Any]) -> Entry:
    version, modified = (
        next((details[key] for key in keys if details.get(key)), None)
        for keys in (_VERSION_KEYS, _TIME_KEYS)
    )
    version, modified = (
        x.timestamp() if isinstance(x, datetime) else x for x in (version, modified)
    )
    stamp = stamp_of(details["size"], str(version))
    return Entry(stamp, modified if isinstance(modified, float) else time.time())


def _may_pass(error: BaseException) -> bool:
    is_final = isinstance(error, FileNotFoundError | PermissionError | ValueError | TypeError)
    lacks_credentials = "Credentials" in type(error).__name__
    status = getattr(getattr(error, "response", None), "status_code", None)  # the hub's
    is_final |= status in (401, 403)
    return isinstance(error, Exception) and not (
        is_final or lacks_credentials or _is_disk_full(error)
    )


def _is_disk_full(error: BaseException) -> bool:
    """Tell whether a download failed here. s3fs gives these numbers to some answers of storage."""
    return isinstance(error, OSError) and error.errno in _DISK_FULL and error.__cause__ is None


def _without_secrets(error: Exception) -> str:
    """Drivers quote the addresses of their requests, which may be signed."""
    text = re.sub(r"\?[^\s\"']+", "", getattr(error, "strerror", None) or str(error))
    for name, value in os.environ.items():
        if len(value) >= 8 and _SECRET_VARIABLE.search(name):
            text = text.replace(value, f"${name}")
    return cause(Exception(text or type(error).__name__))
