""".npy files: an array each, with labels in a file beside it."""

import functools
import io
import os
import re
import threading
from collections import Counter
from typing import IO, Any

import numpy as np

from ...common.rows import Arrays
from ...errors import Ambiguous
from ...io.remote import AnyPath
from ..arrays.container import label_names
from ..arrays.input import ArrayInput
from ..arrays.storage import FileArray, StoredArray, strides_of
from ..dataset import Dataset
from ..format import Format, Options, by_suffix
from ..listing.files import Listing, folder_of, join_path, name_of

_Header = tuple[tuple[int, ...], bool, np.dtype[Any]]
_PLAIN_HEADER = re.compile(
    r"\{'descr': '([<>|][biuf][1248])', 'fortran_order': (True|False), "
    r"'shape': \(([0-9, ]*)\), \}\s*"
)
_MAX_HEADER_BYTES = 10_000  # as in NumPy

# NumPy parses a header with `ast`, which two threads cannot use at once on Python 3.11.
_parsing = threading.Lock()
os.register_at_fork(
    before=_parsing.acquire, after_in_parent=_parsing.release, after_in_child=_parsing.release
)


def _open(listing: Listing, paths: list[str], options: Options) -> Dataset:
    @functools.cache
    def neighbours(folder: str) -> dict[str, str]:
        """Return a folder's .npy files, by their path in lower case without its suffix."""
        files = (listing.root / folder).glob("*.[nN][pP][yY]")
        beside = (join_path(folder, file.name) for file in files)
        return {path[:-4].lower(): path for path in beside if not listing.excludes(path)}

    def labels_of(path: str) -> list[str]:
        beside, stem = neighbours(folder_of(path)), path[:-4]
        alone = counts[folder_of(path)] == 2 and name_of(stem).lower() not in label_names("", True)
        return [beside[name] for name in sorted(label_names(stem, alone)) if name in beside]

    counts = Counter(map(folder_of, paths))
    labels = {path: labels_of(path) for path in paths}
    taken = {path for files in labels.values() for path in files}
    return _Npy.open_all(listing, [path for path in paths if path not in taken], options, labels)


def read_header(stream: IO[bytes]) -> _Header:
    """Read the shape, whether it is column-major, and the dtype."""
    major, _ = np.lib.format.read_magic(stream)
    size = int.from_bytes(stream.read(2 if major == 1 else 4), "little")
    if size > _MAX_HEADER_BYTES or len(header := stream.read(size)) < size:
        raise ValueError("an array's header is too long, or is cut short")
    return _parsed(header.decode("utf-8" if major > 2 else "latin1"))


@functools.lru_cache(4096)
def _parsed(header: str) -> _Header:
    if plain := _PLAIN_HEADER.fullmatch(header):  # which any other thread's `ast` cannot upset
        shape = tuple(map(int, re.findall("[0-9]+", plain[3])))
        return shape, plain[2] == "True", np.dtype(plain[1])
    escaped = header.encode("latin1", "backslashreplace")
    with _parsing:
        return np.lib.format.read_array_header_2_0(
            io.BytesIO(len(escaped).to_bytes(4, "little") + escaped)
        )


def never_loaded(name: str) -> Ambiguous:
    """Return the error for an array of Python objects."""
    return Ambiguous(f"{name} is a pickle, which is never loaded. Save a plain array.")


def _locate(file: AnyPath) -> FileArray:
    with file.open("rb") as opened:
        shape, column_major, dtype = read_header(opened)
        if dtype.hasobject:
            raise never_loaded(file.name)
        strides = strides_of(shape, dtype.itemsize, column_major)
        return FileArray(file, opened.tell(), shape, dtype, strides)


class _Npy(ArrayInput):
    def find_frames(self) -> StoredArray:
        return _locate(self.file.path)

    def find_labels(self) -> Arrays:
        if len(files := self.file.companions) > 1:
            names = " and ".join(file.name for file in files)
            raise Ambiguous(f"has both {names} beside it. Keep one of them there.")
        return {"labels": _locate(files[0]).whole()} if files else {}


NPY = Format("npy", ".npy", by_suffix(".npy"), _open, ("layout", "pixel_range"))
