"""A list of image files, which are read as those of a folder are."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...common.rows import Int64s
from ...errors import PylatentError
from ...images.pixels import Range
from ..dataset import Dataset
from ..formats.images.loose import GROUP_FILES, ImageFiles
from ..gather import InputTable
from ..input import CLASS_COLUMN

FORMAT = "paths"


def open_paths(
    names: Sequence[str | os.PathLike[str]],
    labels: Int64s | None,
    classes: Sequence[str],
    pixel_range: Range | None,
) -> Dataset:
    """Return the files in this order. Each one's id is its absolute path."""
    # Not `abspath`, which drops a `..` that follows a link. A Path is slow to make.
    here = Path.cwd()
    paths = [os.path.expanduser(os.fspath(name)) for name in names]  # noqa: PTH111
    paths = [path if path.startswith("/") else str(here / path) for path in paths]
    if len(set(paths)) < len(paths):
        raise PylatentError(
            f"{Counter(paths).most_common(1)[0][0]}: is in the list more than once, but a store "
            "holds each file once. List it once, and index the store."
        )
    inputs = []
    for start in range(0, len(paths), GROUP_FILES):
        rows = slice(start, start + GROUP_FILES)
        columns = {} if labels is None else {"labels": labels[rows]}
        inputs.append(ImageFiles("/", paths[rows], columns, pixel_range))
    return Dataset(
        None,
        InputTable(inputs),
        format=FORMAT,
        is_encoded=True,
        label_columns={} if labels is None else CLASS_COLUMN,
        classes=list(classes),
    )


def given_labels(labels: Any, count: int) -> tuple[Int64s, list[str]]:
    """Return the class of each of that many images, and the classes' names if they are text."""
    values = np.asarray(labels.tolist() if hasattr(labels, "tolist") else labels)
    if values.shape == (count,) and values.dtype.kind == "U":
        classes, numbers = np.unique(values, return_inverse=True)
        return numbers.astype(np.int64), classes.tolist()
    if values.shape != (count,) or values.dtype.kind not in "biu" or values.min() < -1:
        raise PylatentError(
            f"`labels` is {values.dtype} {values.shape}. Give each of the {count:,} images a "
            "class: a name, or an integer from 0, with -1 for none."
        )
    return values.astype(np.int64), []
