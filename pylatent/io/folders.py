"""Listing a folder in natural order. C++ does the work, without the GIL."""

import os
from pathlib import Path

from .. import _cpu


def list_folder(folder: Path) -> tuple[list[str], list[str]]:
    """Return a folder's names in `natural_order`, and those that are not of regular files."""
    try:
        names, unusual = map(os.fsdecode, _cpu.list_folder(os.fsencode(folder)))
    except OSError as error:
        error.filename = str(folder)
        raise
    return _sorted(names), unusual.split("\0")[:-1]


def naturally_sorted(names: list[str]) -> list[str]:
    """Return a folder's names in `natural_order`."""
    return _sorted("\0".join([*names, ""]))


def _sorted(names: str) -> list[str]:
    ordered = _cpu.naturally_sorted(names.encode(errors="surrogatepass"))
    return ordered.decode(errors="surrogatepass").split("\0")[:-1]
