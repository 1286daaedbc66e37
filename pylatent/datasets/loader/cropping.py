"""The settings of a loader's random resized crops."""

from collections.abc import Sequence

import numpy as np

from ...common.rows import Int64s, occurrences
from ...images.crops import Area
from ...kernels import id_numbers
from ..dataset import Dataset

_TORCHVISIONS_AREA = 0.08, 1.0


def crop_area(option: bool | Sequence[float]) -> Area | None:
    """Return the range of areas that the option `random_resized_crop` stands for."""
    if option is None or isinstance(option, bool | np.bool_):
        return _TORCHVISIONS_AREA if option else None
    area = np.asarray(option)
    if area.shape != (2,) or area.dtype.kind not in "iuf" or not 0 < area[0] <= area[1] <= 1:
        raise ValueError(
            "Loader: random_resized_crop must be True, or the least and the most of an image's "
            f"area, as in (0.08, 1); got {option!r}"
        )
    return float(area[0]), float(area[1])


def crop_ids(data: Dataset, in_memory: bool | None) -> Int64s:
    """Return the number that decides each row's crops: its id's, and another for each repeat."""
    if in_memory:
        raise ValueError(
            "Loader: random_resized_crop reads the original images for each batch, so they cannot "
            "be kept in memory. Leave out in_memory"
        )
    if data.is_encoded and data.fitting.height is None:
        raise ValueError("Loader: random_resized_crop needs a size. Give one to open_dataset")
    numbers = id_numbers(data.ids).numpy().astype(np.int64)
    return numbers ^ occurrences(numbers)
