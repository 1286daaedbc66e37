"""Opening files that may be compressed. The content decides, not the name."""

import importlib
import re
import sys
from typing import IO, Any

from .remote import AnyPath

_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
# How the files of each codec's module start.
_SIGNATURES = {
    "gzip": rb"\x1f\x8b\x08",
    "bz2": rb"BZh[1-9]1AY&SY",
    "lzma": rb"\xfd7zXZ\x00",
    _ZSTD: rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18\x04\0\0\0",  # pzstd starts with a skippable frame
}
_BLOCK_BYTES = 1 << 20


def first_bytes(stream: IO[bytes], size: int = 16) -> bytes:
    """Return the first bytes of a stream that is at its start, and rewind it."""
    start = stream.read(size)
    stream.seek(0)
    return start


def _codec(stream: IO[bytes]) -> Any:
    start = first_bytes(stream)
    modules = (name for name, signature in _SIGNATURES.items() if re.match(signature, start))
    return next(map(importlib.import_module, modules), None)


def is_compressed(file: AnyPath) -> bool:
    """Return whether the file is compressed with gzip, bzip2, xz or Zstandard."""
    with file.open("rb") as opened:
        return _codec(opened) is not None


def open_decompressed(file: AnyPath) -> IO[bytes]:
    """Open a file for reading, and decompress it if necessary."""
    with file.open("rb") as opened:
        codec = _codec(opened)
    return codec.open(file) if codec else file.open("rb")


def decompressed(stream: IO[bytes]) -> IO[bytes]:
    """Return a stream of the decompressed bytes, or `stream` if it is not compressed."""
    codec = _codec(stream)
    return codec.open(stream) if codec else stream


def same_content(first: AnyPath, second: AnyPath) -> bool:
    """Return whether two files decompress to the same bytes. False if either is damaged."""
    try:
        if not (first.is_file() and second.is_file()):  # opening a pipe would hang
            return False
        with open_decompressed(first) as left, open_decompressed(second) as right:
            while block := left.read(_BLOCK_BYTES):
                if block != right.read(_BLOCK_BYTES):
                    return False
            return not right.read(1)
    except Exception:  # each codec raises its own
        return False
