"""CIFAR-10, CIFAR-100 and downsampled ImageNet: pickled batches of planar rows."""

import io
import math
import re
import tarfile
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from ...common.accounting import METADATA, UNPACKED
from ...common.rows import Array, Arrays, natural_order
from ...errors import PylatentError
from ...images.pixels import BYTES
from ...io.compression import open_decompressed
from ...io.files import File
from ...io.pickles import read_dict, to_array
from ...io.remote import AnyPath
from ..arrays.input import ArrayInput
from ..arrays.storage import MAX_LOADED_BYTES, LoadedArray, StoredArray
from ..cache import cached_property
from ..dataset import Dataset
from ..format import Format, Options
from ..gather import InputTable
from ..input import Column
from ..listing.files import Listing, folder_of, group_paths, join_path, name_of
from ..listing.splits import select_splits, split_in_name
from . import npz

_NUMBERED = re.compile(r"(.*_)(\d\d?)(\.npz|)")


@dataclass(frozen=True)
class _Family:
    """One of the data sets that are saved this way."""

    batch: str  # patterns of file names
    archive: str
    labels: Mapping[str, str]  # from each column to its key
    files: int  # how many the whole set has, with the one that names the classes
    meta: str = ""
    names_key: str = ""
    first_label: int = 0
    training_batches: int = 0  # if they are numbered

    @property
    def columns(self) -> dict[str, Column]:
        return dict.fromkeys(self.labels, Column("int64"))

    def find(self, listing: Listing, options: Options) -> list[str]:
        named = re.compile(f"(?:^|/)(?:{self.batch}|{self.archive})$", re.IGNORECASE)
        paths = list(filter(named.search, listing.paths))
        # Nothing else distinguishes CIFAR-100's `train` and `test` from any other file.
        bare = [path for path in paths if name_of(path).lower() in ("train", "test")]
        folders = {path: (listing.root / path).absolute().parent for path in bare}
        others = {p for p, folder in folders.items() if "cifar" not in folder.name.lower()}
        return [p for p in paths if p not in others or (folders[p] / self.meta).exists()]

    def open(self, listing: Listing, paths: list[str], options: Options) -> Dataset:
        files = self._files(listing, paths)
        batches = sorted((p for p in files if name_of(p) != self.meta), key=natural_order)
        if not batches:
            raise PylatentError(f"{listing.root / paths[0]}: holds no batches. Download it again.")
        names = [name_of(path).removesuffix(".npz") for path in batches]
        if twice := [p for p, name in zip(batches, names, strict=True) if names.count(name) > 1]:
            raise PylatentError(
                f"{listing.source}: holds a batch twice ({', '.join(twice[:3])}). "
                "Name the folder of one copy."
            )
        splits = group_paths(batches, lambda path: split_in_name(name_of(path)) or "train")
        chosen = select_splits(listing.source, batches, splits, options.split)
        table = InputTable([files[path] for path in chosen])
        dataset = Dataset(listing.source, table, splits=list(splits), label_columns=self.columns)
        for meta in (batch for path, batch in files.items() if path not in batches):
            try:
                with meta.file.wrap_errors():
                    dataset.classes = to_array(meta.read()[self.names_key]).astype(str).tolist()
                listing.mark_ignored(METADATA, [meta.path])
            except PylatentError as error:
                listing.notes.append(f"{error} Until then the classes have no names.")
        return dataset

    def _files(self, listing: Listing, paths: list[str]) -> dict[str, "_Batch"]:
        """Return the batches by path: unpacked if they are, and otherwise in their archive."""
        archives = [p for p in paths if re.fullmatch(self.archive, name_of(p), re.IGNORECASE)]
        loose = [path for path in paths if path not in archives]
        metas = {f"{folder_of(path)}/{self.meta}".lstrip("/") for path in loose if self.meta}
        loose += [path for path in sorted(metas) if (listing.root / path).is_file()]
        files = {path: _Batch(self, listing.root / path, path) for path in loose}
        unpacked = set(map(name_of, loose))
        for archive in archives:
            file, before = listing.root / archive, len(files)
            members = _members(file) if len(loose) < self.files else {}
            for member, offset in members.items():
                name = name_of(member)
                if re.fullmatch(f"{self.batch}|{self.meta}", name) and name not in unpacked:
                    path = join_path(folder_of(archive), member.removeprefix("./"))
                    files[path] = _Batch(self, file, path, member, offset)
            listing.mark_ignored(UNPACKED, [archive] if len(files) == before else [])
        names = set(map(name_of, files))
        numbered = [match for path in files if (match := _NUMBERED.fullmatch(path))]
        for match in numbered:
            # A batch that the training split lacks fails by name.
            last = max(int(match[2]), self.training_batches)
            for path in (f"{match[1]}{n}{match[3]}" for n in range(1, last + 1)):
                if name_of(path) not in names and listing.would_hold(path):
                    names.add(name_of(path))
                    files[path] = _Batch(self, listing.root / path, path)
        return {path: batch for path, batch in files.items() if not listing.excludes(path)}


_CIFAR10 = _Family(
    batch=r"data_batch_\d+|test_batch",
    archive=r"cifar-10-python\.tar(\.gz)?",
    labels={"labels": "labels"},
    files=7,
    meta="batches.meta",
    names_key="label_names",
    training_batches=5,
)
_CIFAR100 = _Family(
    batch="train|test",
    archive=r"cifar-100-python\.tar(\.gz)?",
    labels={"labels": "fine_labels", "coarse_labels": "coarse_labels"},
    files=3,
    meta="meta",
    names_key="fine_label_names",
)
_IMAGENET = _Family(
    batch=r"(train_data_batch_\d+|val_data)(\.npz)?",
    archive=r"imagenet\d+_(train|val)\w*\.zip",
    labels={"labels": "labels"},
    files=11,
    first_label=1,
    training_batches=10,
)
CIFAR10 = Format("cifar10", "CIFAR-10", _CIFAR10.find, _CIFAR10.open, is_distinct=True)
CIFAR100 = Format("cifar100", "CIFAR-100", _CIFAR100.find, _CIFAR100.open, is_distinct=True)
IMAGENET = Format(
    "imagenet32", "downsampled ImageNet", _IMAGENET.find, _IMAGENET.open, is_distinct=True
)


def _members(archive: AnyPath) -> dict[str, int]:
    """Return each file in an archive, with its offset if that is a tar."""
    with File(archive).wrap_errors():
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                return {info.filename: 0 for info in zipped.infolist() if not info.is_dir()}
        with open_decompressed(archive) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
            members = {member.name: member.offset_data for member in tar if member.isfile()}
            while stream.read(1 << 20):  # gzip's checksum is at the end
                pass
    return members


class _Batch(ArrayInput):
    axes, pixel_range = "NCHW", BYTES

    def __init__(
        self, family: _Family, file: AnyPath, path: str, member: str = "", offset: int = 0
    ):
        super().__init__(File(file), path, Options())
        self.file.is_shared = bool(member)
        self._family, self._member, self._offset = family, member, offset
        self.label_columns = family.columns

    def find_frames(self) -> StoredArray:
        return LoadedArray(self._summary[0], np.uint8, self._load_frames)

    def find_labels(self) -> Arrays:
        return self._summary[1]

    def read(self) -> dict[str, Any]:
        if self.file.path.stat().st_size > MAX_LOADED_BYTES:
            raise self.file.error("is over the limit of 8 GiB for a batch. Split it.")
        if self._member and not self._offset:
            with zipfile.ZipFile(self.file.path) as archive, archive.open(self._member) as stream:
                return self._parse(stream)
        with open_decompressed(self.file.path) as stream:
            stream.seek(self._offset)
            return self._parse(stream)

    def _parse(self, stream: IO[bytes]) -> dict[str, Any]:
        if not self.path.lower().endswith(".npz"):
            return read_dict(stream)
        with zipfile.ZipFile(io.BytesIO(stream.read())) as archive:
            members = {name: npz.describe(archive, name) for name in ("data", "labels")}
            return {name: npz.read_whole(archive, x) for name, x in members.items()}

    def _load_frames(self) -> Array:
        return _planes(self.read())

    @cached_property
    def _summary(self) -> tuple[tuple[int, ...], Arrays]:
        """Its shape and labels. A pickle has no header, so all of it is read for them."""
        saved, family = self.read(), self._family
        shape = _planes(saved).shape
        if family.labels["labels"] not in saved:
            raise ValueError(f"it has no {family.labels['labels']}")
        labels = {
            name: to_array(saved[key]).astype(np.int64) if key in saved else np.full(shape[0], -1)
            for name, key in family.labels.items()
        }
        if labels["labels"].min(initial=1) < family.first_label:
            raise ValueError(f"its labels do not count from {family.first_label}")
        labels["labels"] -= family.first_label
        return shape, labels


def _planes(saved: dict[str, Any]) -> Array:
    data = to_array(saved.get("data"))
    if not isinstance(data, np.ndarray) or data.dtype != np.uint8 or data.ndim != 2:
        raise ValueError("its data is not a uint8 array with an image a row")
    side = math.isqrt(data.shape[1] // 3)
    return data.reshape(len(data), 3, side, side)
