"""`open_dataset`: from a path or a Python object to a dataset."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, Protocol

import numpy.typing as npt
import torch

from ..common.accounting import ANOTHER_FORMAT, with_examples
from ..common.messages import notes_log
from ..errors import PylatentError
from ..images.fit import Fitting
from ..images.pixels import Range
from ..io.files import local_path
from ..io.locations import locate
from ..io.remote import AnyPath, RemotePath, find_path, strictly
from ..io.urls import Url
from .dataset import Dataset
from .detection import open_files
from .downloads import download_into
from .format import Options
from .listing.exclusion import Exclusion, Globs
from .listing.files import list_files
from .listing.patterns import Pattern, split_pattern
from .listing.splits import split_parts
from .objects.opening import open_object

Name = str | os.PathLike[str] | Url


class Indexable(Protocol):
    """An array, a list, or a map-style dataset of torch or of Hugging Face's `datasets`."""

    def __getitem__(self, position: int, /) -> Any: ...


def open_dataset(
    path: Name | Indexable,
    *,
    split: str | None = None,
    subset: str | None = None,
    format: str | None = None,
    key: str | Sequence[str] | None = None,
    fps: float | None = None,
    label_key: str | None = None,
    labels: npt.ArrayLike | torch.Tensor | None = None,
    layout: str | None = None,
    pixel_range: str | Sequence[float] | None = None,
    folders: str | None = None,
    exclude: Globs | None = None,
    background: str | Sequence[int] | None = None,
    size: int | str | Sequence[int] | None = None,
    fit: str | None = None,
    resize: str | None = None,
    crop_fraction: float | None = None,
    bucket_step: int | None = None,
    min_side: int | None = None,
    max_side: int | None = None,
    upscale: bool | None = None,
    channels: int | None = None,
    channel_order: str | None = None,
    download: str | bool | None = None,
    download_from: str | None = None,
) -> Dataset:
    """Open a folder with its subfolders, a single file, or an object. The format is found.

    The path may be a URL such as s3://bucket/shards, and may hold braces and globs. An object is an
    array, a list of paths, a `datasets.Dataset`, or a map-style dataset of images.

    split: such as "test" or "train+test". Without it, every split is read.
    subset: one of dSprites' factor subsets.
    format, key, label_key, layout, pixel_range, folders: say what the files do not show. Of
        robot episodes, `key` picks one or more cameras.
    fps: of a video, take only this many frames each second.
    exclude: globs on relative paths, for files to leave out.
    background: the colour under transparent pixels, white by default; "none" drops alpha.
    labels: for an array or a list.
    size, fit, resize, channels, channel_order: how frames are fitted. They override a model's rule.
    crop_fraction: resize to `size` over this, and keep the centre: 0.875 is ImageNet's 224 of 256.
    bucket_step, min_side, max_side, upscale: the shapes that `fit="buckets"` chooses among.
    download: "mnist", "cifar10", "cifar100" or "svhn", to fetch what the folder lacks.
    """
    options = Options(
        split=None if split is None else "+".join(split_parts(split)),
        subset=subset,
        key=key if key is None or isinstance(key, str) else ",".join(key),
        fps=None if fps is None else _parse_fps(fps),
        label_key=label_key,
        layout=None if layout is None else _parse_layout(layout),
        pixel_range=None if pixel_range is None else _parse_range(pixel_range),
        folders=None if folders is None else _parse_folders(folders),
    )
    asked: dict[str, Any] = {"size": size, "channels": channels, "fit": fit, "resize": resize}
    asked |= {
        "channel_order": channel_order,
        "background": background,
        "crop_fraction": crop_fraction,
        "bucket_step": bucket_step,
        "min_side": min_side,
        "max_side": max_side,
        "upscale": upscale,
    }
    asked = {name: value for name, value in asked.items() if value is not None}
    fitting = Fitting().overridden(**asked)
    if download_from and not download:
        raise PylatentError("`download_from` is given, but not what to fetch. Add `download`.")
    if isinstance(path, str | os.PathLike | Url):
        if labels is not None:
            raise TypeError("labels is for an array or a list; a file's are found by label_key")
        if download:
            download_into(local_path(str(locate(path))), download, options.split, download_from)
        dataset = _open_path(path, exclude or (), format, options)
    else:
        if format or download or exclude:
            raise TypeError("format, download and exclude are for a path, not for an object")
        dataset = open_object(path, labels, options)
    # Folders decide only labels and which files are read, and a rerun follows both.
    recipe = {**dataset.recipe, **replace(options, folders=None).given()}
    dataset = replace(
        dataset, fitting=fitting, asked_fitting=asked, split=options.split, recipe=recipe
    )
    for note in dataset.notes:
        notes_log.warning("%s", note)
    if ANOTHER_FORMAT in dataset.unread and not format:
        others = with_examples(dataset.unread[ANOTHER_FORMAT])
        notes_log.warning("%s: is read as %s. Ignored: %s.", dataset.source, dataset.format, others)
    return dataset


def source_exists(name: Name) -> bool:
    """Tell whether the source is there, or for a pattern its folder. An outage raises."""
    return split_pattern(name) is not None


def check_source(name: Name) -> None:
    """Raise if nothing is at the path, or if a store is."""
    _find_source(name)


def _find_source(name: Name) -> tuple[AnyPath, str | None]:
    if (found := split_pattern(name)) is None:
        raise PylatentError(f"{locate(name)}: no such file or folder. Check the source's path.")
    source = found[0]
    if find_path(source / "manifest.json") and any((source / "shards").glob("*.safetensors")):
        raise PylatentError(f"{source}: is a store of latents. Name a source of images.")
    return found


def _open_path(name: Name, exclude: Globs, format: str | None, options: Options) -> Dataset:
    source, pattern = _find_source(name)
    with strictly(source):
        listing = list_files(source, Exclusion(exclude), Pattern(pattern) if pattern else None)
        dataset = open_files(listing, format, options)
    place = Url(str(source)) if isinstance(source, RemotePath) else source
    return replace(dataset, source=place, pattern=pattern)


def _parse_fps(fps: float) -> float:
    if not (isinstance(fps, Real) and 0 < float(fps) < math.inf):
        raise PylatentError(f"`fps` is {fps!r}. Give a positive number of frames each second.")
    return float(fps)


def _parse_layout(layout: str) -> str:
    """Return the names of an array's axes in upper case."""
    axes = layout.upper()
    if len(set(axes)) != len(axes) or not set("HW") <= set(axes) <= set("NHWC"):
        raise PylatentError(
            f"`layout` is {layout!r}. Name each axis with one of N, H, W and C, as in NCHW or NHW."
        )
    return axes


def _parse_folders(folders: str) -> tuple[str, ...]:
    """Return what each level of folders is, from the source down."""
    levels = tuple(level.strip() for level in folders.lower().strip("/").split("/"))
    if levels == ("none",):
        return ()
    named = [level for level in levels if level != "any"]
    if not named or len(set(named)) < len(named) or not set(named) <= {"split", "class"}:
        raise PylatentError(
            f"`folders` is {folders!r}. Name each level split, class or any, as in split/class; or "
            "say none."
        )
    return levels


def _parse_range(given: str | Sequence[float]) -> Range:
    """Return the values of black and white."""
    try:
        parts = re.split(r",|(?<=\d)-", given) if isinstance(given, str) else given
        low, high = map(float, parts)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise PylatentError(
            f"`pixel_range` is {given!r}. Give the values of black and white, as in 0,255 or -1,1."
        )
    return low, high
