"""The split and labels of each image in a collection, from its folder and from lists."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from ....common.accounting import NO_IMAGES, some_of
from ....common.rows import Arrays
from ....errors import Ambiguous, PylatentError
from ....io import archives
from ....io.concurrency import side_by_side
from ...format import Options
from ...input import CLASS_COLUMN, Column
from ...listing.files import Listing, folder_of, folder_runs, join_path, name_of
from ...listing.numbered import has_shard_name, is_shard
from ...listing.splits import by_split, split_in_name, split_of_folder
from .archive import ImageArchive
from .celeba import CelebA, stem_of
from .folders import Folders, read_folders

_WORDNET_ID = re.compile(r"n\d{8}")  # ImageNet's classes, a tar each
_MISSING = b"\xff"  # -1 as int8


class ImageLabels:
    """The splits and labels of a collection, as if every archive were unpacked where it is.

    That takes reading the archives. Of many shards only the first and last are read, unless those
    have class folders.
    """

    def __init__(
        self,
        listing: Listing,
        loose: list[str],
        packed: list[ImageArchive],
        celeba: CelebA,
        options: Options,
    ) -> None:
        self._celeba = celeba
        self.read = _read_archives(packed, options, bool(celeba.names))
        self.has_label_members = any(archive.index.has_labels for archive in self.read)
        # Where each of `index.folders` is in the source. A shard that is not read has one for all.
        self._in_archives = {x.path: _folders_in_source(x, x in self.read) for x in packed}
        self._unsharded = _without_shard_folders(listing, loose)
        self.damaged = {x.path for x in packed if not x.is_flat and x not in self.read}
        folders = set(self._unsharded.values()).union(*self._in_archives.values())
        empty = set(_empty_folders(listing, self.read))
        try:
            self._folders = found = read_folders(folders, empty, options.folders)
        except Ambiguous as error:
            raise Ambiguous(f"{listing.source}: {error}") from None
        if self.has_label_members and found.labels.keys() & self._unsharded.values():
            raise Ambiguous(
                f"{listing.source}: has class folders, and archives with labels of their own. "
                "Say `folders='none'`, or read the two separately."
            )
        if "class" in (options.folders or ()) and not found.classes:
            raise Ambiguous(
                f"{listing.source}: has no folders at the level of class. Check `folders`."
            )
        is_one_wrapper = packed and len(found.classes) == 1 and options.folders is None
        if self.has_label_members or celeba.identities or is_one_wrapper:
            self._folders = Folders([], {}, found.splits)
        self.classes = self._folders.classes
        self._has_listed_class = bool(self.classes or celeba.identities)

    @property
    def columns(self) -> dict[str, Column]:
        """The columns that the collection has."""
        columns = dict(CLASS_COLUMN) if self._has_listed_class or self.has_label_members else {}
        names = self._celeba.attribute_names
        return columns | ({"attributes": Column("int8", (len(names),))} if names else {})

    def notes(self) -> Iterator[str]:
        """Yield what a user may not expect about the classes that were found."""
        labels = self._folders.labels
        used = set(labels.values())
        if empty := [name for number, name in enumerate(self.classes) if number not in used]:
            yield f"These classes have no images, but keep their numbers: {some_of(empty)}."
        valid = (folders for path, folders in self._in_archives.items() if path not in self.damaged)
        unlabelled = set(self._unsharded.values()).union(*valid) - labels.keys()
        if self.classes and (folders := [folder or "the top one" for folder in sorted(unlabelled)]):
            yield f"The label is -1 in these folders, which are not classes: {some_of(folders)}."
        cases = Counter(map(str.casefold, self.classes))
        if twins := [name for name in self.classes if cases[name.casefold()] > 1]:
            yield f"These are separate classes, though they differ only in case: {some_of(twins)}."
        named = [x.path for x in self.read if not has_shard_name(x.path) and not any(x.folders)]
        if len(named := [p for p in named if not split_in_name(p)]) > 1 and not self.columns:
            yield (
                f"The names of {named[0]} and {named[1]} are not taken for classes. If they are "
                "classes, put each in a folder of its name."
            )

    def splits_of(self, paths: list[str]) -> Iterator[tuple[list[str | None], list[str]]]:
        """Yield the runs of loose images that are of one split, each after a list of that split."""
        for folder, run in folder_runs(paths):
            for some in ([path] for path in run) if self._celeba.partitions else [run]:
                yield [self._split(self._unsharded.get(folder, ""), some[0])], some

    def labels_of(self, paths: list[str]) -> Arrays:
        """Return the columns of some loose images."""
        has_class = self._has_listed_class or self.has_label_members
        runs = [(self._unsharded.get(folder, ""), run) for folder, run in folder_runs(paths)]
        if self._celeba.names:
            return self._columns([(x, path) for x, run in runs for path in run], has_class)
        by_run = self._columns([(folder, "") for folder, _ in runs], has_class)
        return {name: x.repeat([len(run) for _, run in runs]) for name, x in by_run.items()}

    def splits_in(self, archive: ImageArchive) -> list[str | None]:
        """Return the split of each of an archive's rows, or one for all."""
        by_name = _split_by_name(archive.path)
        return [self._split(*row) or by_name for row in self._rows(archive)]

    def labels_in(self, archive: ImageArchive) -> Arrays:
        """Return the labels of each of an archive's rows, or one row for all."""
        has_class = self._has_listed_class and not self.has_label_members
        return self._columns(self._rows(archive), has_class)

    def _columns(self, rows: list[tuple[str, str]], has_class: bool) -> Arrays:
        """Return the columns of rows, each given by its folder and its name."""
        columns = Arrays()
        if has_class:
            columns["labels"] = np.array([self._class(*row) for row in rows], np.int64)
        if count := len(self._celeba.attribute_names):
            known, missing = self._celeba.attributes, _MISSING * count
            data = b"".join(known.get(stem_of(name), missing) for _, name in rows)
            columns["attributes"] = np.frombuffer(data, np.int8).reshape(-1, count)
        return columns

    def _rows(self, archive: ImageArchive) -> list[tuple[str, str]]:
        folders = self._in_archives[archive.path]
        if len(folders) == 1 and not (self._celeba.names and archive in self.read):
            return [(folders[0], "")]
        index = archive.index
        return list(zip(map(folders.__getitem__, index.folder_numbers), index.keys, strict=True))

    def _split(self, folder: str, name: str) -> str | None:
        partitions = self._celeba.partitions
        return partitions.get(stem_of(name)) if partitions else self._folders.splits.get(folder)

    def _class(self, folder: str, name: str) -> int:
        identities = self._celeba.identities
        if identities:
            return identities.get(stem_of(name), -1)
        return self._folders.labels.get(folder, -1)


def _read_archives(
    packed: list[ImageArchive], options: Options, needs_names: bool
) -> dict[ImageArchive, None]:
    """Index the archives whose members decide labels and splits. Return those that are valid."""
    shards = {archive.path: archive for archive in packed if is_shard(archive.path, len(packed))}
    groups = [list(shards), list(shards)[::-1], *by_split(shards).values()]
    ends = (partial(_valid, map(shards.__getitem__, paths), 1) for paths in groups[:2])
    found = side_by_side(packed[0].file.path if len(shards) > 1 else None, *ends)
    found += (_valid(map(shards.__getitem__, paths), 1) for paths in groups[2:])
    samples = {archive: None for valid in found for archive in valid}
    folders = frozenset(folder for archive in samples for folder in archive.folders)
    has_label_members = any(archive.index.has_labels for archive in samples)
    has_classes = len(folders) > 1 and not has_label_members
    has_splits = any(split_of_folder(part) for folder in folders for part in folder.split("/"))
    needs_all = has_classes or has_splits if options.folders is None else any(options.folders)
    if needs_all or needs_names or (options.label_key and not has_label_members):
        return dict.fromkeys(_valid(packed))
    for archive in shards.values():
        archive.is_flat = True
        if options.folders is None and not has_label_members:
            archive.expected_folders = folders | {""}
    others = (archive for archive in packed if archive.path not in shards)
    return samples | dict.fromkeys(_valid(others))


def _valid(packed: Iterable[ImageArchive], most: int | None = None) -> list[ImageArchive]:
    """Return the first that have rows. The damaged fail when they are read."""
    found: list[ImageArchive] = []
    for archive in packed:
        try:
            found += [archive] if archive.index.keys else []
        except Ambiguous:
            raise
        except PylatentError:
            continue
        if len(found) == most:
            break
    return found


def _folders_in_source(archive: ImageArchive, is_read: bool) -> list[str]:
    inner = archive.folders if is_read and not archive.is_flat else [""]
    parent = _unpack_folder(archive.path, inner)
    return [join_path(parent, folder) for folder in inner]


def _unpack_folder(archive: str, inner: list[str]) -> str:
    """Return the folder that an archive would be unpacked in, given the folders that it holds."""
    parent, name = folder_of(archive), archives.without_suffix(name_of(archive))
    if _WORDNET_ID.fullmatch(name):
        return join_path(parent, name)
    parts = (part for folder in (parent, *inner) for part in folder.split("/"))
    if not any(inner) or any(map(split_of_folder, parts)):
        return parent
    return join_path(parent, _split_by_name(name) or "")


def _split_by_name(archive: str) -> str | None:
    """Return the split in an archive's path. `train_test.zip` is of neither."""
    named = {split_in_name(word) for word in re.split(r"[\W_]", name_of(archive))} - {None}
    return split_in_name(archive) if len(named) < 2 else None


def _empty_folders(listing: Listing, packed: Iterable[ImageArchive]) -> Iterator[str]:
    yield from listing.empty_folders
    # A broken link with no suffix most likely stands for a folder.
    yield from (path for path in listing.broken_links if "." not in name_of(path))
    yield from (
        _unpack_folder(path, [])
        for path, why in listing.reasons.items()
        if why == NO_IMAGES and _WORDNET_ID.match(name_of(path))
    )
    for archive in packed:
        parent = _unpack_folder(archive.path, archive.folders)
        inner = archive.as_unpacked(archive.index.empty_folders)
        yield from (join_path(parent, folder) for folder in inner if folder)


def _without_shard_folders(listing: Listing, loose: list[str]) -> dict[str, str]:
    """Map each folder of images to itself, or to its parent if it only keeps folders small."""
    examples = {folder: name_of(run[-1]) for folder, run in folder_runs(loose)}
    numbered = {folder for folder in examples if re.fullmatch(r"\d{5,}", name_of(folder))}
    notes = set(listing.with_suffix("_stats.json", ".parquet")) if numbered else set()

    def is_img2dataset(folder: str) -> bool:
        has_notes = not notes.isdisjoint([f"{folder}_stats.json", f"{folder}.parquet"])
        return has_notes or bool(re.match(rf"{name_of(folder)}\d{{3,}}\.", examples[folder]))

    numbers = [int(name_of(folder)) for folder in numbered]
    by_thousands = 0 in numbers and not any(number % 1000 for number in numbers)  # as FFHQ's are
    shards = {folder for folder in numbered if by_thousands or is_img2dataset(folder)}
    return {folder: folder_of(folder) if folder in shards else folder for folder in examples}
