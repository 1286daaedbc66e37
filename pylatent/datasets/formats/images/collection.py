"""A collection of images: loose files, tars and zips, read together."""

import os
from collections import Counter
from collections.abc import Iterable

import numpy as np

from ....common.accounting import some_of
from ....errors import Ambiguous, PylatentError
from ....images.decode import looks_like_mask
from ....images.pixels import maybe_a_mask
from ....io import archives
from ...dataset import Dataset
from ...input import Input
from ...listing.files import Listing, folder_of, in_source_order, joined, name_of
from ...listing.numbered import is_shard
from ...listing.splits import by_split, choose, chosen_splits, split_in_name
from ...options import Options
from .archive import ImageArchive
from .celeba import CelebA, stem_of
from .labels import ImageLabels
from .lists import find_celeba, read_dtd_splits
from .loose import ImageFile

# A source that has this many masks and no other image, as far as is looked, is one of masks.
_MASKS_SAMPLED = 64


def collection_format(paths: list[str]) -> str:
    """Return the value of `format` that reads these files."""
    tars = sum(path.lower().endswith(archives.TAR_SUFFIXES) for path in paths)
    return "+".join(["images"] * (tars < len(paths)) + ["webdataset"] * (tars > 0))


def open_collection(listing: Listing, paths: list[str], options: Options) -> Dataset:
    if (options.key or options.label_key) and not any(map(archives.is_archive, paths)):
        option = "`key`" if options.key else "`label_key`"
        raise PylatentError(
            f"{listing.source}: is read as images, which takes no {option}. Leave that out."
        )
    packed = {
        path: ImageArchive(listing.root / path, path, options, listing)
        for path in filter(archives.is_archive, paths)
    }
    loose = [path for path in paths if path not in packed]
    celeba = find_celeba(listing)
    labels = ImageLabels(listing, loose, list(packed.values()), celeba, options)
    dtd_splits = {} if celeba.partitions else read_dtd_splits(listing, loose)
    absent = [*_absent(listing, celeba, loose, labels.read), *listing.broken_links]
    paths = in_source_order(paths, absent + [p for some in dtd_splits.values() for p in some])
    if dtd_splits:
        splits, chosen = dtd_splits, choose(listing.source, paths, dtd_splits, options.split)
    else:
        splits, chosen = _choose(listing, paths, packed, labels, options.split)
    for one in packed.values():
        one.has_label_members, one.listed = labels.has_label_members, labels.labels_in(one)
    root, pixel_range = os.fspath(listing.root), options.pixel_range
    inputs: list[ImageFile | ImageArchive] = [
        packed.get(path) or ImageFile(root, path, pixel_range, *labels.labels_of(path))
        for path in chosen
    ]
    if pixel_range is None:
        _refuse_masks(inputs)
    dataset = Dataset(listing.source, collection_format([*loose, *packed]), inputs)
    dataset.splits, dataset.classes, dataset.label_columns = (
        list(splits),
        labels.classes,
        labels.columns,
    )
    dataset.attribute_names, dataset.is_encoded = celeba.attribute_names, True
    listing.notes.extend(_notes(labels))
    for one in labels.read:
        for kind, member in one.index.other_data.items():
            listing.packed_data.setdefault(kind, []).append(f"{one.path}/{member}")
    return dataset


def _absent(
    listing: Listing, celeba: CelebA, loose: list[str], packed: Iterable[ImageArchive]
) -> list[str]:
    """Return where the images would lie that CelebA's lists name and the source lacks."""
    if not celeba.names:
        return []
    present = {*map(stem_of, loose), *(stem_of(key) for one in packed for key in one.index.keys)}
    listed = (path for path in loose if stem_of(path) in celeba.names)
    like = next(listed, "")
    names = (
        stem + name_of(like).removeprefix(stem_of(like)) if like else name_of(name)
        for stem, name in celeba.names.items()
        if stem not in present
    )
    paths = (joined(folder_of(like), name) for name in names)
    return [path for path in paths if not listing.excludes(path)]


def _choose(
    listing: Listing,
    paths: list[str],
    packed: dict[str, ImageArchive],
    labels: ImageLabels,
    split: str | None,
) -> tuple[dict[str, list[str]], list[str]]:
    """Return the splits and the chosen paths. An archive of several splits is told its rows."""
    rows = {path: labels.splits_in(one) for path, one in packed.items()}
    splits: dict[str, list[str]] = {}
    unknown = []  # what cannot be read may hold any split, so it fails whichever is chosen
    for path in paths:
        names = dict.fromkeys(rows.get(path) or [labels.split_of(path)])
        for name in filter(None, names):
            splits.setdefault(name, []).append(path)
        is_damaged = path in packed and not packed[path].is_flat and packed[path] not in labels.read
        if not any(names) and (is_damaged or path in listing.broken_links):
            unknown.append(path)
    if split is None:
        return splits, paths
    wanted = chosen_splits(listing.source, by_split(unknown) | splits, split)
    for path, names_in in rows.items():
        if len(set(names_in)) > 1:
            each = [np.flatnonzero(np.array(names_in, object) == name) for name in wanted]
            packed[path].chosen = np.concatenate(each)
    chosen = [path for name in wanted for path in splits.get(name, ())]
    chosen += [path for path in unknown if split_in_name(path) in (None, *wanted)]
    return splits, list(dict.fromkeys(chosen))


def _refuse_masks(inputs: list[ImageFile | ImageArchive]) -> None:
    """Raise if the images are all 0 and 1. One dark frame or mask among others is no such sign."""
    mask: Input | None = None
    step = -(-len(inputs) // _MASKS_SAMPLED) or 1
    # Both of each pair, since masks often alternate with their photos.
    sampled = [one for start in range(0, len(inputs), step) for one in inputs[start : start + 2]]
    for one in dict.fromkeys(sampled):
        try:
            for data in one.first_encoded(max(_MASKS_SAMPLED // len(inputs), 2)):
                if (is_mask := looks_like_mask(data)) is False:
                    return
                mask = mask or (one if is_mask else None)
        except PylatentError:  # it fails when it is read
            continue
    if mask:
        raise Ambiguous(f"{mask.file}: {maybe_a_mask()}")


def _notes(labels: ImageLabels) -> Iterable[str]:
    if empty := labels.empty_classes:
        yield f"These classes have no images, but keep their numbers: {some_of(empty)}."
    if folders := [folder or "the top one" for folder in labels.unlabelled_folders]:
        yield f"The label is -1 in these folders, which are not classes: {some_of(folders)}."
    cases = Counter(map(str.casefold, labels.classes))
    if twins := [name for name in labels.classes if cases[name.casefold()] > 1]:
        yield f"These are separate classes, though they differ only in case: {some_of(twins)}."
    named = [one.path for one in labels.read if not is_shard(one.path) and not any(one.folders)]
    if len(named := [p for p in named if not split_in_name(p)]) > 1 and not labels.columns:
        yield (
            f"The names of {named[0]} and {named[1]} are not taken for classes. If they are "
            "classes, put each in a folder of its name."
        )
