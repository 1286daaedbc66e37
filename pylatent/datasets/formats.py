"""`open_dataset`: the table of formats."""

import os
from pathlib import Path

from ..errors import PylatentError
from .base import Dataset
from .files import list_files
from .rollouts import open_rollouts

# What each looks for, and a function that gives None where the files are not of its kind.
FORMATS = {"rollouts (.npz files, an episode each)": open_rollouts}


def open_dataset(path: str | os.PathLike[str]) -> Dataset:
    """Open a folder, with its subfolders, or a single file."""
    source = Path(path).expanduser()
    if not source.exists():
        raise PylatentError(f"{source}: no such file or folder. Check the source's path.")
    files = list_files(source)
    for open_format in FORMATS.values():
        if (dataset := open_format(source, files)) is not None:
            return dataset
    raise PylatentError(
        f"{source}: {'holds nothing that pylatent reads' if files else 'is empty'}. "
        f"Name a folder of {' or '.join(FORMATS)}."
    )
