"""Classifying a file as an image, an archive or other data, by its name or its first bytes."""

import re
from collections.abc import Callable, Iterator
from functools import partial

from ...common.accounting import NOT_IMAGE
from ...errors import is_from_system
from ...images.signatures import HEAD_BYTES, SUFFIXES, looks_like_image
from ...io import archives
from ...io.compression import decompressed, first_bytes
from ...io.concurrency import concurrently
from ...io.remote import AnyPath, RemotePath, peek
from .files import name_of

IMAGE = "image"
ARCHIVE = "archive"
# These double as the reason for ignoring such a file.
ARRAYS = "arrays"
PARQUET = "Parquet or Arrow"
VIDEO = "video"
UNREAD_ARCHIVE = "archive of a kind that is not read"
UNREAD_IMAGE = "image of a kind that is not read"
# These may hold images, so they are never skipped silently.
DATA = (ARRAYS, PARQUET, VIDEO, UNREAD_ARCHIVE)

_SUFFIXES_BY_KIND = {
    # Listed only to avoid reading their first bytes: there may be one for each image.
    NOT_IMAGE: "caption cls csv html json jsonl log md py safetensors tsv txt xml xmp yaml yml",
    ARRAYS: "h5 hdf hdf5 he5 npy npz tfrec tfrecord tfrecords",
    PARQUET: "arrow feather parquet",
    VIDEO: "3gp avi flv m2ts m4v mkv mov mp4 mpeg mpg mts ogv webm wmv",
    UNREAD_ARCHIVE: "7z cbr rar",
    # Most raw photos start as a TIFF does, whose first page is only a thumbnail.
    UNREAD_IMAGE: "arw cr2 cr3 dcm dng eps exr hdr ico nef nrw orf pef psd raf rw2 sr2 srw svg",
    IMAGE: " ".join(suffix[1:] for suffix in SUFFIXES),
}
_KINDS = {suffix: kind for kind, text in _SUFFIXES_BY_KIND.items() for suffix in text.split()}
# Other compressions, and the volumes of a split archive.
_UNREAD_ARCHIVE = re.compile(
    r"\.(tar\.(lz4?|lzma|lzo|z|br)|(tar(\.\w+)?|tgz|zip|7z)\.(part)?[-_]?(\d+|a[a-z])|z\d\d)$"
)
_GENERIC_SUFFIXES = ("", ".crdownload", ".download", ".part")
_TAR_MAGIC = slice(257, 262)


def kind_by_name(path: str) -> str | None:
    """Return the kind that a path's suffix shows, if it shows one."""
    name = name_of(path).lower()
    _, dot, suffix = name.rpartition(".")
    if dot and suffix in _KINDS:
        return _KINDS[suffix]
    if archives.is_archive(name):
        return ARCHIVE
    if name.removesuffix(".gz").endswith("-ubyte"):
        return ARRAYS
    return UNREAD_ARCHIVE if _UNREAD_ARCHIVE.search(name) else None


def kinds_of_files(root: AnyPath, paths: list[str]) -> Iterator[str]:
    """Yield each file's kind."""
    if isinstance(root, RemotePath):
        unknown = [path for path in paths if not kind_by_name(path)]
        found = dict(zip(unknown, concurrently(partial(kind_of_file, root), unknown), strict=True))
        return (kind_by_name(path) or found[path] for path in paths)
    return map(partial(kind_of_file, root), paths)


def kind_of_file(root: AnyPath, path: str) -> str:
    """Return a file's kind. One that cannot be opened may be an image, and must fail as one."""
    if kind := kind_by_name(path):
        return kind
    if not (file := root / path).is_file():
        return NOT_IMAGE
    try:
        with peek(file) as opened:
            if looks_like_image(first_bytes(opened, HEAD_BYTES)):
                return IMAGE
            # Many other formats are zips too, and have suffixes of their own.
            if archives.is_zip(opened) and file.suffix.lower() in _GENERIC_SUFFIXES:
                return UNREAD_ARCHIVE
            start = decompressed(opened).read(_TAR_MAGIC.stop)
    except Exception as error:  # each codec raises its own
        return IMAGE if is_from_system(error) else NOT_IMAGE
    if start[_TAR_MAGIC] == b"ustar":
        return UNREAD_ARCHIVE
    return UNREAD_IMAGE if looks_like_image(start) else NOT_IMAGE


def is_metadata_table(path: str) -> bool:
    """Return whether a Parquet file's name shows that it holds captions or latents, not images."""
    return re.fullmatch(r"(metadata|latents).*\.parquet", name_of(path).lower()) is not None


def kind_by_head(read_head: Callable[[], bytes]) -> str:
    """Return a member's kind by its first bytes. One that cannot be read must fail as an image."""
    try:
        head = read_head()
    except Exception:  # each codec raises its own
        return IMAGE
    return IMAGE if looks_like_image(head) else NOT_IMAGE
