"""The table of formats, and telling which one a source is in."""

from collections.abc import Callable
from typing import NamedTuple

from ..errors import PylatentError
from ..messages import log
from . import (
    cifar,
    containers,
    dsprites,
    idx,
    images,
    npy,
    rollouts,
    sprites,
    svhn,
    tfrecords,
    webdataset,
)
from .base import Dataset
from .files import Listing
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

# Each is offered the files that those above it left. Images come first, as they may be millions.
FORMATS = {
    "images": Format("image files", images.find_images, images.open_images, ("pixel_range",)),
    "idx": Format("MNIST's *-idx3-ubyte", idx.find_idx, idx.open_idx, _ARRAY, True),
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
    "npz": Format(".npz", containers.find_npz, containers.NpzFile.open_all, _NAMED_ARRAY),
    "npy": Format(".npy", npy.find_npy, npy.open_npy, _ARRAY),
    "hdf5": Format(".h5", containers.find_hdf5, containers.Hdf5File.open_all, _NAMED_ARRAY),
    "pt": Format(".pt tensors", sprites.find_tensors, sprites.open_tensors, _NAMED_ARRAY),
    "webdataset": Format(".tar shards", webdataset.find_tars, webdataset.open_tars, _SHARD),
}


def open_files(listing: Listing, format: str | None, options: Options) -> Dataset:
    if format is not None and format not in FORMATS:
        raise PylatentError(f"format is {format!r}. Use one of {', '.join(FORMATS)}.")
    candidates = {format: FORMATS[format]} if format else FORMATS
    found: dict[str, list[str]] = {}
    left = listing
    for name, candidate in candidates.items():
        if paths := candidate.find(left, options):
            found[name], taken = paths, set(paths)
            left = left._replace(paths=[path for path in left.paths if path not in taken])
    if len(found) > 1 and "webdataset" in found:
        others = [path for name in found if name != "webdataset" for path in found[name]]
        if not webdataset.hold_other_images(listing.root, found["webdataset"], others):
            del found["webdataset"]
    if not found:
        problem = "holds nothing that pylatent reads" if listing.paths else "is empty"
        if archives := listing.ending_in(".zip", ".7z", ".rar", ".xz", ".bz2"):
            raise PylatentError(f"{listing.source}: {problem}. Unpack {archives[0]} first.")
        wanted = "; ".join(candidate.looks_for for candidate in candidates.values())
        raise PylatentError(f"{listing.source}: {problem}. Name a folder with one of: {wanted}.")
    name = _only_one(listing, found)
    refuse_unused(str(listing.source), name, options, ("split", *FORMATS[name].options))
    return FORMATS[name].open(listing, found[name], options)


def refuse_unused(source: str, format: str, options: Options, used: tuple[str, ...]) -> None:
    if unused := options.given().keys() - used:
        raise PylatentError(
            f"{source}: is read as {format}, which takes no --{min(unused).replace('_', '-')}. "
            "Leave that out."
        )


def _only_one(listing: Listing, found: dict[str, list[str]]) -> str:
    first, *others = sorted(found, key=lambda name: not FORMATS[name].is_distinct)
    if not others:
        return first
    strays = [path for name in others for path in found[name]]
    distinct = [name for name in found if FORMATS[name].is_distinct]
    if distinct != [first] or len(strays) > len(found[first]):
        each = (f"{name} ({len(paths):,}, such as {paths[0]})" for name, paths in found.items())
        raise PylatentError(
            f"{listing.source}: holds files of several formats: {' and '.join(each)}. "
            "Choose one with --format, or name a folder that has only one."
        )
    log.warning(
        "%s: is read as %s. Passed over: %s%s.",
        listing.source,
        first,
        ", ".join(strays[:3]),
        f" and {len(strays) - 3:,} more" * (len(strays) > 3),
    )
    return first
