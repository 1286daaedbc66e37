"""Files that may be compressed, whatever their names say."""

import importlib
import re
import sys
from pathlib import Path
from typing import IO, Any

# For each module that opens them, how its files start.
_SIGNATURES = {
    "gzip": rb"\x1f\x8b\x08",
    "bz2": rb"BZh[1-9]1AY&SY",
    "lzma": rb"\xfd7zXZ\x00",
    # pzstd starts with a skippable frame.
    f"{'compression' if sys.version_info >= (3, 14) else 'backports'}.zstd": (
        rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18\x04\0\0\0"
    ),
}
_BLOCK_BYTES = 1 << 20


def first_bytes(stream: IO[bytes], size: int = 16) -> bytes:
    """Return enough of a stream's start to tell its kind, and go back there."""
    start = stream.read(size)
    stream.seek(0)
    return start


def _codec(stream: IO[bytes]) -> Any:
    start = first_bytes(stream)
    modules = (name for name, signature in _SIGNATURES.items() if re.match(signature, start))
    return next(map(importlib.import_module, modules), None)


def is_compressed(file: Path) -> bool:
    with file.open("rb") as opened:
        return _codec(opened) is not None


def open_unpacked(file: Path) -> IO[bytes]:
    with file.open("rb") as opened:
        codec = _codec(opened)
    return codec.open(file) if codec else file.open("rb")


def unpacked(stream: IO[bytes]) -> IO[bytes]:
    codec = _codec(stream)
    return codec.open(stream) if codec else stream


def unpack_alike(first: Path, second: Path) -> bool:
    """Tell whether two files hold the same bytes once unpacked. A damaged one holds none."""
    try:
        if not (first.is_file() and second.is_file()):  # opening a pipe would hang
            return False
        with open_unpacked(first) as some, open_unpacked(second) as others:
            while block := some.read(_BLOCK_BYTES):
                if block != others.read(_BLOCK_BYTES):
                    return False
            return not others.read(1)
    except Exception:  # each codec raises its own
        return False
