"""Putting a finished local export into object storage, which cannot rename a folder."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ...errors import PylatentError
from ...io.concurrency import concurrently
from ...io.locations import delete_file, list_files, read_file
from ...io.urls import Url
from ..files import LITTER

# Locally a folder, which holds the export. At a URL a file, which lists what is being uploaded.
UNFINISHED = "pylatent-unfinished-export"
# Every export of several files has one of these, and is of little use without it.
_LAST = {"ids.npy", "init_z.npz"}


def leftovers(folder: Url) -> set[str]:
    """Return the files of an unfinished export. Raise if the folder holds any other."""
    present, own = set(list_files(folder)), set()
    if UNFINISHED in present:
        with suppress(ValueError, TypeError):
            own = set(json.loads(read_file(folder / UNFINISHED) or ""))
    if others := present - own - {UNFINISHED, *LITTER}:
        raise PylatentError(f"{folder}: holds {min(others)}. Set `out` to a new or empty folder.")
    return present & own


def upload_folder(local: Path, folder: Url) -> None:
    """Upload an export. Until all of it is there, the folder says that it is unfinished."""

    def delete(names: Iterable[str]) -> None:
        concurrently(delete_file, [folder / name for name in names])

    def upload(names: Iterable[str]) -> None:
        concurrently(lambda name: (folder / name).upload(local / name), sorted(names))

    names = set(list_files(local))
    delete(leftovers(folder))
    (folder / UNFINISHED).write(json.dumps(sorted(names)).encode())
    upload(names - _LAST)
    upload(names & _LAST)
    delete([UNFINISHED])
