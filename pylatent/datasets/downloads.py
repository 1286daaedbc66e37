"""Fetching MNIST, CIFAR and SVHN."""

import re
import tarfile
from pathlib import Path
from typing import NamedTuple

from ..errors import PylatentError, cause
from ..io.atomic import write_atomic
from ..io.download import fetch
from .listing.files import is_hidden, list_files, name_of
from .listing.splits import split_parts


class Remote(NamedTuple):
    """A file of a downloadable dataset."""

    name: str
    md5: str  # as the publishers and torchvision give it
    splits: tuple[str, ...]
    unpacked: str = ""  # a file whose presence shows that this one has been unpacked


class Download(NamedTuple):
    """A dataset's base URL and files."""

    url: str
    files: list[Remote]


def _mnist(name: str, md5: str) -> Remote:
    split = "test" if "t10k" in name else "train"
    return Remote(f"{name}-ubyte.gz", md5, (split,), f"{name}-ubyte")


_BOTH = ("train", "test")
DOWNLOADS = {
    "mnist": Download(
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        [
            _mnist("train-images-idx3", "f68b3c2dcbeaaa9fbdd348bbdeb94873"),
            _mnist("train-labels-idx1", "d53e105ee54ea40749a09fcbcd1e9432"),
            _mnist("t10k-images-idx3", "9fb629c4189551a2d022fa330f9573f3"),
            _mnist("t10k-labels-idx1", "ec29112dd5afa0611ce80d1b7f02629c"),
        ],
    ),
    "cifar10": Download(
        "https://www.cs.toronto.edu/~kriz",
        [Remote("cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a", _BOTH, "test_batch")],
    ),
    "cifar100": Download(
        "https://www.cs.toronto.edu/~kriz",
        [Remote("cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85", _BOTH, "meta")],
    ),
    "svhn": Download(
        "http://ufldl.stanford.edu/housenumbers",
        [
            Remote("train_32x32.mat", "e26dedcc434d2e4c54c9b2d4a06d8373", ("train",)),
            Remote("test_32x32.mat", "eb5a983be6a315427106f1b164d9cef3", ("test",)),
            Remote("extra_32x32.mat", "a93ce644f1a588dc4d68dda5feec44a7", ("extra",)),
        ],
    ),
}


def download_into(folder: Path, name: str | bool, split: str | None, url: str | None) -> None:
    """Download the split's files that `folder` lacks. `name=True` uses the folder's name."""
    name = folder.name if name is True else str(name)
    download = DOWNLOADS.get(re.sub("[-_ ]", "", name.lower()))
    if download is None:
        raise PylatentError(
            f"`download` is {name!r}, which cannot be downloaded. "
            f"Use one of {', '.join(DOWNLOADS)}."
        )
    splits = split_parts(split) if split else _BOTH
    known = dict.fromkeys(split for remote in download.files for split in remote.splits)
    if unknown := set(splits) - known.keys():
        raise PylatentError(f"{name} has no split {min(unknown)!r}. Use {', '.join(known)}.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise PylatentError(f"{folder}: cannot be made ({cause(error)}). Name a folder.") from error
    present = {name_of(path): folder / path for path in list_files(folder).paths}
    # New files go beside those that were downloaded before.
    local_files = [
        present.get(remote.name) or present.get(remote.unpacked) for remote in download.files
    ]
    target = next((file.parent for file in local_files if file), folder)
    for remote, file in zip(download.files, local_files, strict=True):
        if file is None and set(splits) & set(remote.splits):
            address = f"{(url or download.url).rstrip('/')}/{remote.name}"
            fetch(address, target / remote.name, "md5", remote.md5)
            if remote.name.endswith(".tar.gz"):
                _unpack(target / remote.name)


def _unpack(file: Path) -> None:
    """Unpack a tar of one folder. Left packed, it would be inflated again for each member."""
    with tarfile.open(file) as archive:
        for member in archive:
            parts = member.name.split("/")
            is_wanted = len(parts) == 2 and all(parts) and not any(map(is_hidden, parts))
            if is_wanted and member.isfile() and (stream := archive.extractfile(member)):
                (file.parent / parts[0]).mkdir(exist_ok=True)
                write_atomic(file.parent / member.name, stream.read())
