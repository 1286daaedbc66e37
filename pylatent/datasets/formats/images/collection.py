"""A collection of images: loose files, tars and zips, read together."""

import re
from collections.abc import Container, Iterable, Iterator
from itertools import groupby

import numpy as np

from ....common.accounting import METADATA
from ....images import signatures
from ....images.batch import Encoded
from ....images.decode import looks_like_mask
from ....images.files import read_file
from ....io import archives
from ....io.files import File
from ...dataset import Dataset
from ...format import Format, Options, by_suffix
from ...gather import InputTable, refuse_masks
from ...input import Input
from ...listing.files import Listing, folder_of, join_path, merge_sorted, name_of, without
from ...listing.splits import by_split, resolve_splits, select_splits, split_in_name
from .archive import ImageArchive
from .celeba import CelebA, find_celeba, read_lines, stem_of
from .collection_metadata import Metadata
from .labels import ImageLabels
from .loose import GROUP_FILES, image_files

# About this many images are sampled to see whether the source holds only masks.
_MASKS_SAMPLED = 64
_DTD_LIST = re.compile(r"(.*/|)labels/(train|val|test)(\d+)\.txt")


def collection_format(paths: list[str]) -> str:
    """Return the value of `format` that reads these files."""
    tars = sum(path.lower().endswith(archives.TAR_SUFFIXES) for path in paths)
    return "+".join(["images"] * (tars < len(paths)) + ["webdataset"] * (tars > 0))


def _open(listing: Listing, paths: list[str], options: Options) -> Dataset:
    archive_paths = listing._replace(paths=paths).with_suffix(*archives.SUFFIXES)
    if not archive_paths:
        used = "split", "label_key", "pixel_range", "folders"
        options.refuse_unused(listing.source, "images", used)
    packed = {
        path: ImageArchive(File(listing.root / path), path, options, listing)
        for path in archive_paths
    }
    loose = without(paths, archive_paths)
    celeba = find_celeba(listing)
    labels = ImageLabels(listing, loose, list(packed.values()), celeba, options)
    dtd_splits = {} if celeba.partitions else _read_dtd_splits(listing, loose)
    metadata = Metadata(listing, loose, list(packed.values()), labels, options.label_key)
    absent = [*_absent(listing, celeba, loose, labels.read), *metadata.absent]
    absent += listing.broken_links
    paths = merge_sorted(paths, absent + [p for listed in dtd_splits.values() for p in listed])
    if dtd_splits:
        splits, chosen = dtd_splits, select_splits(listing.source, paths, dtd_splits, options.split)
    else:
        splits, chosen = _select_paths(listing, paths, packed, labels, options.split)
    for archive in packed.values():
        archive.has_label_members = labels.has_label_members
        archive.listed = labels.labels_in(archive) | metadata.labels_in(archive)

    def as_inputs(paths: list[str], group_files: int) -> Iterator[Input]:
        for is_packed, run in _packed_runs(paths, packed):
            if is_packed:
                yield from map(packed.__getitem__, run)
                continue
            for start in range(0, len(run), group_files):
                group = run[start : start + group_files]
                columns = labels.labels_of(group) | metadata.labels_of(group)
                files = image_files(listing.root, group, columns, options.pixel_range)
                files.metadata = metadata.of(group)
                yield files

    if options.pixel_range is None and chosen:
        step = -(-len(chosen) // _MASKS_SAMPLED)
        # Both of each pair, since masks often alternate with their photos.
        sampled = {path: None for at in range(0, len(chosen), step) for path in chosen[at : at + 2]}
        rows = max(_MASKS_SAMPLED // len(chosen), 2)
        refuse_masks(as_inputs(list(sampled), 1), lambda source: _find_masks(source, rows))
    listing.notes.extend(() if metadata.class_column else labels.notes())
    metadata.account(chosen)
    for archive in labels.read:
        for kind, member in archive.index.other_data.items():
            listing.packed_data.setdefault(kind, []).append(f"{archive.path}/{member}")
    return Dataset(
        listing.source,
        InputTable(list(as_inputs(chosen, GROUP_FILES))),
        format=collection_format([*loose[:1], *packed]),
        is_encoded=True,
        label_columns=labels.columns | metadata.class_column | metadata.columns,
        classes=metadata.classes,
        attribute_names=celeba.attribute_names,
        splits=list(splits),
    )


def _packed_runs(paths: list[str], packed: Container[str]) -> Iterator[tuple[bool, list[str]]]:
    """Yield the runs of archives and of loose images, each after whether it is of archives."""
    return ((key, list(run)) for key, run in groupby(paths, packed.__contains__))


def _read_dtd_splits(listing: Listing, paths: list[str]) -> dict[str, list[str]]:
    """Read DTD's splits. Of its ten partitions `train` is the first, `train2` the second, etc."""
    splits = {}
    for match in filter(None, map(_DTD_LIST.fullmatch, listing.with_suffix(".txt"))):
        folder, split, partition = match.groups()
        lines = read_lines(listing.root / match[0])
        named = (f"{folder}images/{line}".replace("\\", "/") for _, line in lines)
        listed = dict.fromkeys(path for path in named if not listing.excludes(path))
        found = dict.fromkeys(path for path in paths if path in listed)
        if not found:  # another kind of file, such as a detector's boxes for train1.jpg
            continue
        listing.mark_ignored(METADATA, [match[0]])
        # An image that is listed but absent fails by name.
        splits[split + partition] = list(found | listed)
        if partition == "1":
            splits[split] = splits[split + partition]
    return splits


def _absent(
    listing: Listing, celeba: CelebA, loose: list[str], packed: Iterable[ImageArchive]
) -> list[str]:
    """Return the expected paths of the images that CelebA lists and the source lacks."""
    if not celeba.names:
        return []
    present = {*map(stem_of, loose), *(stem_of(key) for x in packed for key in x.index.keys)}
    like = next((path for path in loose if stem_of(path) in celeba.names), "")
    names = (
        stem + name_of(like).removeprefix(stem_of(like)) if like else name_of(name)
        for stem, name in celeba.names.items()
        if stem not in present
    )
    paths = (join_path(folder_of(like), name) for name in names)
    return [path for path in paths if not listing.excludes(path)]


def _select_paths(
    listing: Listing,
    paths: list[str],
    packed: dict[str, ImageArchive],
    labels: ImageLabels,
    split: str | None,
) -> tuple[dict[str, list[str]], list[str]]:
    """Return the splits and the chosen paths. Set `chosen` in archives of several splits."""
    rows = {path: labels.splits_in(archive) for path, archive in packed.items()}
    splits: dict[str, list[str]] = {}
    unknown = []  # what cannot be read may hold any split, so it fails whichever is chosen
    for is_packed, run in _packed_runs(paths, packed):
        parts = ((rows[x], [x]) for x in run) if is_packed else labels.splits_of(run)
        for names, some in parts:
            for name in dict.fromkeys(filter(None, names)):
                splits.setdefault(name, []).extend(some)
            if not any(names) and (labels.damaged or listing.broken_links):
                unknown += [x for x in some if x in labels.damaged or x in listing.broken_links]
    if split is None:
        return splits, paths
    wanted = resolve_splits(listing.source, by_split(unknown) | splits, split)
    for path, names_in in rows.items():
        if len(set(names_in)) > 1:
            each = [np.flatnonzero(np.array(names_in, object) == name) for name in wanted]
            packed[path].chosen = np.concatenate(each)
    chosen = [path for name in wanted for path in splits.get(name, ())]
    chosen += [path for path in unknown if split_in_name(path) in (None, *wanted)]
    return splits, list(dict.fromkeys(chosen)) if packed else chosen  # an archive may be in two


def _find_masks(source: Input, rows: int) -> Iterator[bool | None]:
    """Yield whether each of an input's first rows is a mask."""
    with source.open() as read:
        for row in range(min(rows, source.rows)):
            (chunk,) = read(np.array([row]), False)
            assert isinstance(chunk.images, Encoded)
            (data,) = chunk.images.data
            data = read_file(data)[0] if isinstance(data, str) else data
            yield looks_like_mask(bytes(data)) if isinstance(data, bytes | memoryview) else None


# Detection adds zips, tars and images of unknown suffix to IMAGES, so that all are read together.
_OPTIONS = ("key", "label_key", "pixel_range", "folders")
IMAGES = Format("images", "image files and zips", by_suffix(*signatures.SUFFIXES), _open, _OPTIONS)
WEBDATASET = Format("webdataset", ".tar shards", by_suffix(*archives.TAR_SUFFIXES), _open, _OPTIONS)
