"""The metadata of some loose images, which is read only when it is asked for."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import xxhash

from .....common.rows import Array, Arrays, Int64s
from .....errors import PylatentError
from .....images.files import fetch_file, read_file
from .....io.concurrency import IN_FLIGHT, concurrently
from .....io.remote import RemotePath
from .....io.spill import Spilled
from .....io.urls import is_outage, stamp_of
from ....input import Column
from .records import MAX_BYTES, TOO_LARGE, columns_of


class LooseMetadata(NamedTuple):
    """Where the sidecars and table rows of some images are."""

    root: str
    files: Array  # (images, suffixes): a path below `root`, a RemotePath, or None
    table_rows: Spilled
    declared: Mapping[str, Column]

    def select(self, rows: Int64s | slice) -> "LooseMetadata":
        """Return that of some of the images."""
        return self._replace(files=self.files[rows], table_rows=self.table_rows[rows])

    def columns(self) -> Arrays:
        """Read it. Raise BadRows if some sidecars cannot be read."""
        files = self.files[self.files.astype(bool)]
        is_remote = len(files) and isinstance(files[0], RemotePath)
        sidecars = np.full(self.files.shape, None)
        found = concurrently(self._read, files, IN_FLIGHT if is_remote else 1)
        sidecars[self.files.astype(bool)] = np.fromiter(found, object, len(found))
        return columns_of(sidecars.tolist(), self.table_rows.read(), self.declared, self._name)

    def digests(self) -> list[bytes]:
        """Return, for each image, a few bytes that change whenever its metadata does."""
        digests = [row and xxhash.xxh3_64_digest(row) for row in self.table_rows.read()]
        for row, number in np.argwhere(self.files).tolist():
            digests[row] += b"%d:%d;" % (number, self._version(self.files[row, number]))
        return digests

    def _name(self, row: int, number: int) -> object:
        file = self.files[row, number]
        return file if isinstance(file, RemotePath) else f"{self.root}/{file}"

    def _read(self, file: str | RemotePath) -> bytes | PylatentError:
        try:
            if isinstance(file, RemotePath):
                return fetch_file(file, MAX_BYTES, TOO_LARGE)[0]
            return read_file(f"{self.root}/{file}", MAX_BYTES, TOO_LARGE)[0]
        except PylatentError as error:
            if is_outage(error):
                raise
            return error

    def _version(self, file: str | RemotePath) -> int:
        """A listing has a remote file's ETag. That is mostly its MD5, so a local copy agrees."""
        if isinstance(file, RemotePath):
            return file.stat().st_mtime_ns
        if isinstance(data := self._read(file), PylatentError):
            return -1
        return stamp_of(len(data), hashlib.md5(data, usedforsecurity=False).hexdigest()).mtime_ns
