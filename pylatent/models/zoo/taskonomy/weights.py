"""Where Taskonomy's official weights are: in the user's folder, or fetched into torch's cache."""

import hashlib
import json
import os
from pathlib import Path

import torch

from ....errors import PylatentError
from ....io import locations
from ....io.download import fetch
from ....io.remote import AnyPath, RemotePath, as_path
from ....io.urls import Url

Weights = str | os.PathLike[str]

OFFICIAL_URL = "https://github.com/alexsax/visual-prior/raw/networks/assets/pytorch"
# SHA-256, by task and part. They are in the files' names too.
HASHES: dict[str, dict[str, str]] = json.loads(Path(__file__).with_name("hashes.json").read_bytes())


class AbsentWeights(PylatentError):
    """The weights were never published, or are not in the user's folder."""


def parse_tasks(text: str) -> list[str]:
    """Split and check comma-separated task names."""
    tasks = [task.strip().lower() for task in text.split(",")]
    for task in tasks:
        if task not in HASHES:
            raise PylatentError(
                f"taskonomy:{text}: {task!r} is not a task. Choose from: {', '.join(HASHES)}."
            )
        if tasks.count(task) > 1:
            raise PylatentError(f"taskonomy:{text}: names {task} twice. Name each task once.")
    return tasks


def locate(weights: Weights | None) -> str | AnyPath:
    """Return a base URL, or a folder that later changes of directory do not move."""
    text = os.fspath(OFFICIAL_URL if weights is None else weights)
    if text.lower().startswith(("http://", "https://")):
        return text.rstrip("/")
    if not (folder := as_path(locations.locate(text))).is_dir():
        raise PylatentError(f"`weights={text!r}`: is neither a folder nor an http(s) address.")
    return folder.resolve()


def task_file(task: str, part: str, source: str | AnyPath) -> AnyPath:
    """Find or download a task's file. `part` is "encoder" or "decoder"."""
    if isinstance(source, RemotePath):  # listed afresh, since it may have been pickled
        source = as_path(Url(source.text))
    if not isinstance(source, str):
        return _in_folder(source, task, part)
    if part not in HASHES[task]:
        raise AbsentWeights(f"taskonomy:{task}: has no published {part}. Use another task.")
    file = Path(torch.hub.get_dir(), "checkpoints", _official_name(task, part))
    if not file.is_file() or _sha256(file) != HASHES[task][part]:
        fetch(f"{source}/{file.name}", file, "sha256", HASHES[task][part])
    return file


def _sha256(file: AnyPath) -> str:
    with Path(file).open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _official_name(task: str, part: str) -> str:
    return f"{task}_{part}-{HASHES[task].get(part)}.pth"


def files_in(folder: AnyPath, task: str, part: str) -> list[AnyPath]:
    """Return the folder's checkpoints that are named for this task and part."""
    named: list[AnyPath] = sorted(folder.glob(f"{task}_{part}[.-]*"), key=str)
    return [file for file in named if file.suffix in (".pth", ".pt", ".dat", ".safetensors")]


def _in_folder(folder: AnyPath, task: str, part: str) -> AnyPath:
    if (official := folder / _official_name(task, part)).is_file():
        # Torch's legacy format has no checksum, so damaged weights would load.
        if _sha256(official) != HASHES[task].get(part):
            raise PylatentError(
                f"{official}: does not have the SHA-256 in its name. Download it again, or, if "
                f"these weights are meant, rename it {task}_{part}.pth."
            )
        return official
    found = files_in(folder, task, part)
    if len(found) > 1:
        names = ", ".join(file.name for file in found)
        raise PylatentError(f"{folder}: holds several {task} {part}s ({names}). Keep one there.")
    if not found:
        raise AbsentWeights(
            f"{folder}: holds no {task}_{part}-<hash>.pth, {task}_{part}.pth or {task}_{part}.dat. "
            "Put it there, or leave `weights` out to download it."
        )
    return found[0]
