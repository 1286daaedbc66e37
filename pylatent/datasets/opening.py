"""`open_dataset`: from a path or an array to a dataset."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy.typing as npt
import torch

from ..common.accounting import ANOTHER_FORMAT, with_examples
from ..common.messages import notes_log
from ..errors import PylatentError
from ..images.fit import Fitting
from ..io.files import local_path
from .dataset import Dataset
from .detection import open_files, refuse_unused
from .downloads import download_into
from .formats.memory import open_array
from .listing.exclusion import Exclusion, Globs
from .listing.files import list_files
from .listing.splits import split_parts
from .options import Options, parse_folders, parse_layout, parse_range


def open_dataset(
    path: str | os.PathLike[str] | npt.NDArray[Any] | torch.Tensor,
    *,
    split: str | None = None,
    subset: str | None = None,
    format: str | None = None,
    key: str | None = None,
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
    channels: int | None = None,
    channel_order: str | None = None,
    download: str | bool | None = None,
    download_from: str | None = None,
) -> Dataset:
    """Open a folder with its subfolders, a single file, or an array. The format is found.

    split: such as "test" or "train+test". Without it, every split is read.
    subset: one of dSprites' factor subsets.
    format, key, label_key, layout, pixel_range, folders: say what the files leave open.
    exclude: globs on relative paths, for files to leave out.
    background: the colour under transparent pixels, white by default; "none" drops alpha.
    labels: for an array in memory.
    size, fit, resize, channels, channel_order: how frames are fitted. They override a model's rule.
    download: "mnist", "cifar10", "cifar100" or "svhn", to fetch what the folder lacks.
    """
    options = Options(
        split=None if split is None else "+".join(split_parts(split)),
        subset=subset,
        key=key,
        label_key=label_key,
        layout=None if layout is None else parse_layout(layout),
        pixel_range=None if pixel_range is None else parse_range(pixel_range),
        folders=None if folders is None else parse_folders(folders),
    )
    asked: dict[str, Any] = {"size": size, "channels": channels, "fit": fit, "resize": resize}
    asked |= {"channel_order": channel_order, "background": background}
    asked = {name: value for name, value in asked.items() if value is not None}
    fitting = Fitting().overridden(**asked)
    if download_from and not download:
        raise PylatentError("download_from is given, but not what to fetch. Add `download`.")
    if isinstance(path, str | os.PathLike):
        if labels is not None:
            raise TypeError("labels is for an array in memory; a file's are found by label_key")
        source = local_path(path)
        if download:
            download_into(source, download, options.split, download_from)
        dataset = _open_path(source, format, options, Exclusion(exclude or ()))
    else:
        if format or download or exclude:
            raise TypeError(
                "format, download and exclude are for a path, not for an array in memory"
            )
        refuse_unused("array", "an array", options, ("layout", "pixel_range"))
        dataset = open_array(path, labels, options)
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


def _open_path(source: Path, format: str | None, options: Options, excludes: Exclusion) -> Dataset:
    if not source.exists():
        raise PylatentError(f"{source}: no such file or folder. Check the source's path.")
    if (source / "manifest.json").is_file() and any(source.glob("shards/*.safetensors")):
        raise PylatentError(f"{source}: is a store of latents. Name a source of images.")
    return open_files(list_files(source, excludes), format, options)
