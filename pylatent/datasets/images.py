"""Folders of image files: flat, a folder a class, CelebA and DTD."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import xxhash

from ..fingerprint import Stamp
from ..fitting import Fitting, Frames
from . import decoding
from .base import CLASS_COLUMN, Arrays, Column, Dataset, Input, OnBadRow, ReadFrames, ReadRows
from .files import Listing
from .folders import read_folders
from .image_lists import read_celeba, read_dtd_splits
from .options import Options, Range
from .splits import choose


def find_images(listing: Listing, options: Options) -> list[str]:
    return listing.ending_in(*decoding.SUFFIXES)


def open_images(listing: Listing, paths: list[str], options: Options) -> Dataset:
    folders = read_folders(paths)
    celeba = read_celeba(listing, paths)
    splits = celeba.splits or read_dtd_splits(listing, paths) or folders.splits
    chosen = choose(listing.source, listing.and_broken_links(paths), splits, options.split)
    has_classes = bool(folders.classes or celeba.identities)
    label_of = celeba.identity_of if celeba.identities else folders.label_of
    root, attributes = os.fspath(listing.root), celeba.attributes_of
    inputs = [
        ImageFile(
            root,
            path,
            options.pixel_range,
            label_of(path) if has_classes else None,
            attributes(path),
        )
        for path in chosen
    ]
    dataset = Dataset(listing.source, "images", inputs)
    dataset.splits = list(splits)
    dataset.classes = () if celeba.identities else folders.classes
    dataset.label_columns = dict(CLASS_COLUMN) if has_classes else {}
    if names := celeba.attribute_names:
        dataset.label_columns = {
            **dataset.label_columns,
            "attributes": Column("int8", (len(names),)),
        }
        dataset.attribute_names = names
    return dataset


class ImageFile(Input):
    """There may be millions, so it holds little and builds no Path until one is asked for."""

    is_single = True
    rows = frames_per_read = 1
    layout = "image"
    _open_bytes: bytes | None = None

    def __init__(
        self, root: str, path: str, pixel_range: Range | None, label: int | None, attributes: bytes
    ) -> None:
        self.path = path
        self._root, self._pixel_range = root, pixel_range
        self._label, self._attributes = label, attributes

    @property
    def file(self) -> Path:  # type: ignore[override]
        return Path(self._root, self.path)

    def stamp(self) -> Stamp:
        status = os.stat(f"{self._root}/{self.path}")  # noqa: PTH116
        return Stamp(status.st_size, status.st_mtime_ns % 2**63)

    def labels(self, start: int, stop: int) -> Arrays:
        labels: Arrays = {}
        if self._label is not None:
            labels["labels"] = np.array([self._label][start:stop], np.int64)
        if self._attributes:
            labels["attributes"] = np.frombuffer(self._attributes, np.int8)[None][start:stop]
        return labels

    @contextmanager
    def _open(self, fitting: Fitting, on_bad_row: OnBadRow | None) -> Iterator[ReadFrames]:
        frames, self._open_bytes = self._decode(fitting)
        try:
            yield lambda start, stop: frames[start:stop]
        finally:
            self._open_bytes = None

    @contextmanager
    def _open_rows(self, fitting: Fitting, on_bad_row: OnBadRow | None) -> Iterator[ReadRows]:
        yield lambda rows, _: self._decode(fitting)[0]

    def content_hash(self) -> int:
        """While it is open, of the bytes that were decoded, which are not read again."""
        return int.from_bytes(xxhash.xxh3_64_digest(self._open_bytes or self._bytes()), signed=True)

    def _bytes(self) -> bytes:
        """In few system calls, since each gives up the GIL."""
        descriptor = os.open(f"{self._root}/{self.path}", os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                self.check_regular()
            if status.st_size > decoding.MAX_FILE_BYTES:
                raise self.refusal("is over the limit of 1 GiB. Save it smaller.")
            data = os.read(descriptor, status.st_size)
            while len(data) < status.st_size and (more := os.read(descriptor, 1 << 20)):
                data += more
            return data
        finally:
            os.close(descriptor)

    def _decode(self, fitting: Fitting) -> tuple[Frames, bytes]:
        try:
            data = self._bytes()
            return decoding.decode(data, fitting, self._pixel_range)[None], data
        except decoding.BadImage as error:
            raise self.refusal(str(error)) from error
        except OSError:
            with self.naming_the_file():
                raise
