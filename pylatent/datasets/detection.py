"""The table of formats, and telling which one a source is in."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..common import accounting
from ..common.accounting import (
    ANOTHER_FORMAT,
    BROKEN_LINK,
    EXCLUDED,
    METADATA,
    NOT_IMAGE,
    OTHER_SPLIT,
    Tally,
    some_of,
)
from ..errors import PylatentError
from ..images import signatures
from ..io import archives
from .arrays import container
from .dataset import Dataset
from .formats import cifar, dsprites, mnist, npy, pt, rollouts, svhn, tfrecords
from .formats.images.collection import collection_format, open_collection
from .listing import kinds
from .listing.files import Listing, folder_of, in_source_order, name_of
from .listing.numbered import find_gaps
from .listing.redundant import triage
from .options import Options


class Format(NamedTuple):
    looks_for: str
    find: Callable[[Listing, Options], list[str]]  # its files, among those not yet taken
    open: Callable[[Listing, list[str], Options], Dataset]
    options: tuple[str, ...] = ()  # that it takes, besides the split
    # Its files are known by more than their suffix, so a few others beside them are no rival.
    is_distinct: bool = False


_ARRAY = ("layout", "pixel_range")
_SHARD = ("key", "label_key", "pixel_range")
_NAMED_ARRAY = ("key", "label_key", *_ARRAY)
_COLLECTION = "images+webdataset"
_TO_UNPACK = (kinds.ARRAYS, kinds.UNREAD_ARCHIVE)


def _find_images(listing: Listing, options: Options) -> list[str]:
    return listing.ending_in(*signatures.SUFFIXES)


def _find_tars(listing: Listing, options: Options) -> list[str]:
    return listing.ending_in(*archives.TAR_SUFFIXES)


# Each is offered the files that those above it left. Images come first, as they may be millions.
# Zips, and images of unknown suffix, are added to them last.
FORMATS = {
    "images": Format("image files and zips", _find_images, open_collection, (*_SHARD, "folders")),
    "idx": Format("MNIST's *-idx3-ubyte", mnist.find_idx, mnist.open_idx, _ARRAY, True),
    "cifar10": Format("CIFAR-10", cifar.CIFAR10.find, cifar.CIFAR10.open, (), True),
    "cifar100": Format("CIFAR-100", cifar.CIFAR100.find, cifar.CIFAR100.open, (), True),
    "imagenet32": Format(
        "downsampled ImageNet", cifar.IMAGENET.find, cifar.IMAGENET.open, (), True
    ),
    "svhn": Format("SVHN's *_32x32.mat", svhn.find_svhn, svhn.open_svhn, (), True),
    "tfrecords": Format(
        "TFRecords", tfrecords.find_tfrecords, tfrecords.open_tfrecords, _SHARD, True
    ),
    "dsprites": Format(
        "dsprites*.npz",
        dsprites.find_dsprites,
        dsprites.open_dsprites,
        ("subset", "pixel_range"),
        True,
    ),
    "rollouts": Format(".npz episodes", rollouts.find_rollouts, rollouts.open_rollouts, (), True),
    "npz": Format(".npz", container.find_npz, container.NpzFile.open_all, _NAMED_ARRAY),
    "npy": Format(".npy", npy.find_npy, npy.open_npy, _ARRAY),
    "hdf5": Format(".h5", container.find_hdf5, container.Hdf5File.open_all, _NAMED_ARRAY),
    "pt": Format(".pt tensors", pt.find_tensors, pt.open_tensors, _NAMED_ARRAY),
    "webdataset": Format(".tar shards", _find_tars, open_collection, (*_SHARD, "folders")),
}


def open_files(listing: Listing, format: str | None, options: Options) -> Dataset:
    """Open a source in its format, and account for each of its files that is no input."""
    names = _COLLECTION.split("+") if format == _COLLECTION else [format] if format else FORMATS
    if not set(names) <= FORMATS.keys():
        raise PylatentError(
            f"format is {format!r}. Use one of {', '.join(FORMATS)} or {_COLLECTION}."
        )
    found = _files_by_format(listing, list(names), options)
    rivals = _unreadable_data(listing)
    if not found:
        raise _nothing_found(listing, names, rivals)
    name = _only_one(listing, found, {} if format else rivals)
    refuse_unused(str(listing.source), name, options, ("split", *FORMATS[name].options))
    for other, paths in found.items():
        listing.explain(ANOTHER_FORMAT, paths if other != name else ())
    paths = found[name]
    if listing.source.is_dir():
        # Those that are unpacked or hold no image belong to their sets too.
        spare = [path for path, reason in listing.reasons.items() if reason != ANOTHER_FORMAT]
        shards = list(filter(archives.is_archive, paths + spare)) if name == "images" else paths
        missing, doubtful = (
            [path for path in some if not listing.excludes(path)] for some in find_gaps(shards)
        )
        paths = in_source_order(paths, missing)
        if doubtful:
            listing.notes.append(f"The numbering of the files skips {some_of(doubtful)}.")
    dataset = FORMATS[name].open(listing, paths, options)
    if listing.packed_data and not format:
        raise _several_formats(listing, {name: paths}, listing.packed_data)
    unread = _account(listing, paths if options.split else [], dataset)
    dataset.adopt(unread=unread, notes=listing.notes)
    return dataset


def _files_by_format(listing: Listing, names: list[str], options: Options) -> dict[str, list[str]]:
    """Return the files that each format takes. The listing is told what kind the others are."""
    found: dict[str, list[str]] = {}
    left = listing
    for name in names:
        if paths := FORMATS[name].find(left, options):
            found[name], taken = paths, set(paths)
            left = left._replace(paths=[path for path in left.paths if path not in taken])
    collected = found.pop("webdataset", [])
    for path in left.paths:
        kind = kinds.kind_of_file(listing.root, path)
        is_zip = kind == kinds.ARCHIVE and path.lower().endswith(archives.ZIP_SUFFIXES)
        if "images" in names and (is_zip or kind == kinds.IMAGE):
            collected.append(path)
        else:
            is_readable = kind in (kinds.IMAGE, kinds.ARCHIVE, kinds.ARRAYS)
            listing.reasons[path] = ANOTHER_FORMAT if is_readable else kind
    packed = [path for path in collected if archives.is_archive(path)]
    triage(listing, packed, sum(map(len, found.values())) + len(collected) - len(packed))
    collected = [path for path in collected if path not in listing.reasons]
    if images := in_source_order(found.pop("images", []), collected):
        found = {"images": images} | found
    return found


def _unreadable_data(listing: Listing) -> dict[str, list[str]]:
    """Return the files that may hold images, in a form that no format reads, by their kind."""
    data: dict[str, list[str]] = {}
    for path in sorted(path for path, kind in listing.reasons.items() if kind in kinds.DATA):
        data.setdefault(listing.reasons[path], []).append(path)
    if tables := data.pop(kinds.PARQUET, None):
        # img2dataset writes a table of captions and addresses for each shard or numbered folder.
        shards = set(map(archives.without_suffix, listing.paths))
        shards |= {folder for folder in map(folder_of, listing.paths) if name_of(folder).isdigit()}
        shards |= {path.rpartition(".")[0] for path in listing.ending_in(".tfrecord")}
        tables = [path for path in tables if path.rpartition(".")[0] not in shards]
        if tables := [path for path in tables if not kinds.is_table_of_notes(path)]:
            data[kinds.PARQUET] = tables
    return data


def _nothing_found(
    listing: Listing, names: Iterable[str], rivals: dict[str, list[str]]
) -> PylatentError:
    for kind, paths in rivals.items():
        is_packed = kind in _TO_UNPACK or archives.is_archive(paths[0])
        remedy = f"Unpack {paths[0]} first" if is_packed else f"Save {paths[0]} as images first"
        return PylatentError(
            f"{listing.source}: holds nothing that pylatent reads ({kind}). {remedy}."
        )
    problem = "holds nothing that pylatent reads" if listing.paths else "is empty"
    if EXCLUDED in listing.unlisted:
        problem += " but for what is excluded"
    wanted = "; ".join(FORMATS[name].looks_for for name in names)
    return PylatentError(f"{listing.source}: {problem}. Name a folder with one of: {wanted}.")


def _account(listing: Listing, in_splits: list[str], dataset: Dataset) -> Tally:
    """Return the listing's files that are no inputs, by reason. No format can leave one out."""
    inputs = {one.path for one in dataset.inputs}
    files = [one.files for one in dataset.inputs if not one.is_single]
    read = {some[0] for some in files}
    metadata = {file for some in files for file in some[1:]}
    unchosen = set(in_splits)
    unread: Tally = {}
    for path in listing.paths:
        if path in inputs or (file := listing.root / path) in read:
            continue
        reason = OTHER_SPLIT if path in unchosen else NOT_IMAGE
        reason = BROKEN_LINK if path in listing.broken_links else listing.reasons.get(path, reason)
        accounting.add(unread, METADATA if file in metadata else reason, path)
    return accounting.merged([listing.unlisted, unread])


def refuse_unused(source: str, format: str, options: Options, used: tuple[str, ...]) -> None:
    if unused := options.given().keys() - used:
        raise PylatentError(
            f"{source}: is read as {format}, which takes no --{min(unused).replace('_', '-')}. "
            "Leave that out."
        )


def _only_one(listing: Listing, found: dict[str, list[str]], rivals: dict[str, list[str]]) -> str:
    first, *others = sorted(found, key=lambda name: not FORMATS[name].is_distinct)
    strays = [path for name in others for path in found[name]]
    distinct = [name for name in found if FORMATS[name].is_distinct]
    if rivals or (others and (distinct != [first] or len(strays) > len(found[first]))):
        raise _several_formats(listing, found, rivals)
    return first


def _several_formats(
    listing: Listing, found: dict[str, list[str]], rivals: dict[str, list[str]]
) -> PylatentError:
    named = {_format_name(name, paths): paths for name, paths in found.items()}
    each = (f"{name} ({len(x):,}, such as {x[0]})" for name, x in (named | rivals).items())
    unpack = " To read such an archive, unpack it first." * any(k in rivals for k in _TO_UNPACK)
    return PylatentError(
        f"{listing.source}: holds files of several formats: {' and '.join(each)}. Choose with "
        f"{' or '.join(f'`format={name!r}`' for name in named)}, "
        f"or leave files out with `exclude`.{unpack}"
    )


def _format_name(name: str, paths: list[str]) -> str:
    return collection_format(paths) if name == "images" else name
