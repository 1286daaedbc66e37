"""WebDataset: tar shards, in which the members of a sample share their name up to its first dot."""

import tarfile
from codecs import BOM_UTF8
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..rows import Int64s
from .base import Arrays, Dataset
from .decoding import SUFFIXES, BadImage
from .files import Listing, is_litter, name_of
from .options import Ambiguous, Options
from .packed import is_gzipped, open_unpacked
from .shards import Shard

_LABEL_SUFFIXES = ("cls", "cls.txt", "class", "label")
_MAX_LABEL_BYTES = 64
# Enough members to hold the whole of the first sample.
_FIRST_MEMBERS = 16
# In a gzipped archive, a member is inflated to reach the next. One this large is part of no sample.
_MAX_SKIPPED_BYTES = 16 << 20


def find_tars(listing: Listing, options: Options) -> list[str]:
    """Of a shard that is there both plain and gzipped, the plain one."""
    paths = listing.ending_in(".tar", ".tar.gz", ".tgz")
    copies = {
        path[:-4] + suffix for path in listing.ending_in(".tar") for suffix in (".tar.gz", ".tgz")
    }
    return [path for path in paths if path not in copies]


def hold_other_images(root: Path, tars: list[str], others: list[str]) -> bool:
    """False for archives that lie beside what was unpacked from them, or start with no image."""
    names = set(map(name_of, others))
    try:
        return any(name not in names for path in tars for name in _first_images(root / path))
    except Exception:  # a damaged one may be a shard
        return True


def _first_images(file: Path) -> Iterator[str]:
    if not file.is_file():  # opening a pipe would hang
        raise ValueError
    with open_unpacked(file) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
        for info in islice(tar, _FIRST_MEMBERS):
            if (name := name_of(info.name)).lower().endswith(SUFFIXES) and not is_litter(name):
                yield name
            if info.size > _MAX_SKIPPED_BYTES and is_gzipped(file):
                return


def open_tars(listing: Listing, paths: list[str], options: Options) -> Dataset:
    return _Tar.open_all(listing, paths, options)


class _Member(NamedTuple):
    key: str
    suffix: str
    extent: tuple[int, int]
    label: int | None  # None for an image


class _Index(NamedTuple):
    keys: list[str]
    extents: Int64s
    labels: Int64s


class _Tar(Shard):
    format = "webdataset"

    @property
    def extents(self) -> Int64s:
        return self._index.extents

    def labels(self, start: int, stop: int) -> Arrays:
        return {"labels": self._index.labels[start:stop]} if self.is_labelled else {}

    def row_names(self, start: int, stop: int) -> list[str]:
        return self._index.keys[start:stop]

    def image_in(self, row: int, data: bytes) -> bytes:
        if not data:
            raise BadImage(f"its {self.options.key or 'image'} is missing or empty. Add that.")
        return data

    def starts_with_a_label(self) -> bool:
        with closing(self._members()) as members:
            is_labelled = bool((self._grouped(islice(members, _FIRST_MEMBERS)).labels >= 0).any())
        if self.options.label_key and not is_labelled:
            self.is_labelled = True
            return bool((self._index.labels >= 0).any())
        return is_labelled

    @cached_property
    def _index(self) -> _Index:
        self.watch()
        with self.naming_the_file():
            index = self._grouped(self._members())
        if not index.extents[:, 1].any():
            wanted = f"*.{self.options.key}" if self.options.key else "images"
            raise self.refusal(f"holds no {wanted}. Check --key, or move it out of the source.")
        if not self.is_labelled and (index.labels >= 0).any():
            raise self.refusal("has labels, but the first samples have none. Say --label-key cls.")
        return index

    def _grouped(self, members: Iterator[_Member]) -> _Index:
        """A sample that lacks the image gets no bytes, and so fails in its turn."""
        images: dict[str, _Member | None] = {}
        labels: dict[str, int] = {}
        for member in members:
            earlier = images.setdefault(member.key, None)
            if member.label is not None:
                labels[member.key] = max(member.label, labels.get(member.key, -1))
            elif earlier is None:
                images[member.key] = member
            elif earlier.suffix == member.suffix:
                raise self.refusal(f"holds {member.key}.{member.suffix} twice. Rename one.")
            else:
                raise Ambiguous(
                    f"{self.file}: {member.key} has the images {earlier.suffix} and "
                    f"{member.suffix}. Say which with --key, or unpack the archive."
                )
        extents = [image.extent if image else (0, 0) for image in images.values()]
        return _Index(
            list(images),
            np.array(extents, np.int64).reshape(-1, 2),
            np.array([labels.get(key, -1) for key in images], np.int64),
        )

    def _members(self) -> Generator[_Member, None, None]:
        """The images and labels."""
        key, label_key = (
            name and name.lower() for name in (self.options.key, self.options.label_key)
        )
        with open_unpacked(self.file) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
            while info := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]
                parts = info.name.removeprefix("./").split("/")
                stem, _, suffix = parts[-1].partition(".")
                sample, suffix = "/".join([*parts[:-1], stem]), suffix.lower()
                if info.isdir() or any(map(is_litter, parts)):
                    continue
                if suffix == key if key else f".{suffix}".endswith(SUFFIXES):
                    if not info.isfile() or info.issparse():
                        raise ValueError(f"{info.name} is a link or is sparse, so it has no bytes")
                    yield _Member(sample, suffix, (info.offset_data, info.size), None)
                elif suffix == label_key if label_key else suffix in _LABEL_SUFFIXES:
                    stream.seek(info.offset_data)
                    text = stream.read(min(info.size, _MAX_LABEL_BYTES))
                    if (
                        not (text := text.removeprefix(BOM_UTF8).strip()).isdigit()
                        and text != b"-1"
                    ):
                        raise self.refusal(f"{info.name} is not a class's number. Count from 0.")
                    yield _Member(sample, suffix, (0, 0), int(text))
                elif f".{suffix}".endswith(SUFFIXES):  # it shows that there is a sample
                    yield _Member(sample, suffix, (0, 0), -1)
            # tarfile stops without a word at a header that is damaged or missing.
            stream.seek(tar.offset)
            end = stream.read(tarfile.BLOCKSIZE)
            while end and not end.strip(b"\0"):
                if not (end := stream.read(1 << 20)):
                    return
            raise ValueError("it is cut short, or a member's header is damaged")
