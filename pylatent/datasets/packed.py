"""Files that may be gzipped, whatever their names say."""

import gzip
from pathlib import Path
from typing import IO, cast

_GZIP_MAGIC = b"\x1f\x8b\x08"


def is_gzipped(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC


def open_unpacked(file: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(file)) if is_gzipped(file) else file.open("rb")
