"""The files of a store's folder, and writing one so that it is either whole or absent."""

import os
import re
from pathlib import Path

from ..errors import PylatentError, cause

MANIFEST = "manifest.json"
INDEX = "index.safetensors"
SHARDS = "shards"
LOCK = ".lock"
PARTIAL_SUFFIX = ".partial"
LITTER = frozenset({".DS_Store", "lost+found"})  # a folder with only these counts as empty
# A shard is named by its checksum. Nothing that is named otherwise is ever deleted.
SHARD_FILE = re.compile(rf"[0-9a-f]{{32}}\.safetensors({re.escape(PARTIAL_SUFFIX)})?")


def shard_file(folder: Path, name: str) -> Path:
    return folder / SHARDS / f"{name}.safetensors"


def publish(file: Path, data: bytes) -> None:
    partial = file.with_name(file.name + PARTIAL_SUFFIX)
    try:
        with partial.open("wb") as opened:
            opened.write(data)
            opened.flush()
            os.fsync(opened.fileno())
        partial.replace(file)
        # The rename must reach the disk before anything that relies on it does.
        folder = os.open(file.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise PylatentError(
            f"{file}: cannot be written ({cause(error)}). Mend that and run the same command again."
        ) from error


def damaged(file: Path, reason: str) -> PylatentError:
    return PylatentError(
        f"{file}: is missing or damaged ({reason}). Run the extraction again: it redoes only that."
    )
