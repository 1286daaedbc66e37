"""dSprites: pixels of 0 and 1, six factors, and the subsets in which one factor varies."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...common.rows import Array, Arrays
from ...errors import PylatentError
from ...images.pixels import UNIT
from ...io.files import File
from ..arrays.input import ArrayInput
from ..arrays.storage import StoredArray
from ..dataset import Dataset
from ..format import Format, Options
from ..input import CLASS_COLUMN, Column
from ..listing.files import Listing, name_of
from ..listing.splits import select_splits
from . import npz

FACTORS = ("color", "shape", "scale", "orientation", "x", "y")


class _Subset(NamedTuple):
    fixed: dict[str, int]  # by class
    targets: Callable[[Array], Array]  # from `latents_values`, as ebm labels the subset
    width: int


SUBSETS = {
    "shape": _Subset(
        {"scale": 0, "orientation": 15, "x": 16, "y": 16},
        lambda values: np.eye(3)[values[:, 1].astype(int) - 1],
        3,
    ),
    "position": _Subset({"shape": 0, "scale": 0, "orientation": 15}, lambda v: v[:, 4:] + 0.5, 2),
    "scale": _Subset({"shape": 0, "orientation": 15, "x": 16, "y": 16}, lambda v: v[:, 2:3], 1),
    "orientation": _Subset(
        {"shape": 0, "scale": 0, "x": 16, "y": 16},
        lambda values: np.stack([np.cos(values[:, 3]), np.sin(values[:, 3])], 1),
        2,
    ),
    "restricted": _Subset({"shape": 0, "orientation": 0}, lambda values: values, 6),
}


def _find(listing: Listing, options: Options) -> list[str]:
    paths = [] if options.key else listing.with_suffix(".npz")
    named = [path for path in paths if "dsprite" in name_of(path).lower()]
    wanted = {"imgs"} if named else {"imgs", "latents_classes", "latents_values"}
    likely = named or paths[:1] * (len(paths) == 1)
    return [path for path in likely if wanted <= set(npz.names_in(listing.root / path))]


def _open(listing: Listing, paths: list[str], options: Options) -> Dataset:
    if len(paths) > 1:
        raise PylatentError(f"{listing.source}: holds both {paths[0]} and {paths[1]}. Name one.")
    (path,) = select_splits(listing.source, paths, {}, options.split)
    array = _DSprites(File(listing.root / path), path, options)
    has_factors = {"latents_classes", "latents_values"} <= set(npz.names_in(array.file.path))
    columns = CLASS_COLUMN | {
        "latents_classes": Column("int64", (6,)),
        "latents_values": Column("float64", (6,)),
    }
    if options.subset is not None:
        if options.subset not in SUBSETS:
            raise PylatentError(f"`subset` is {options.subset!r}. Use one of {', '.join(SUBSETS)}.")
        if not has_factors:
            raise array.file.error(
                "has no latents_classes, so it has no subsets. Leave out `subset`."
            )
        columns["targets"] = Column("float64", (SUBSETS[options.subset].width,))
    array.label_columns = columns if has_factors else {}
    dataset = _DSprites.infer_dataset(listing.source, [array])
    dataset.classes = ("square", "ellipse", "heart") if has_factors else ()
    if options.subset is None:
        return dataset
    fixed, classes = SUBSETS[options.subset].fixed, dataset.columns["latents_classes"]
    axes = [FACTORS.index(factor) for factor in fixed]
    return dataset.subset((classes[:, axes] == list(fixed.values())).all(1))


class _DSprites(ArrayInput):
    """Its `metadata` is a pickle, and is never loaded."""

    axes, pixel_range = "NHW", UNIT

    def find_frames(self) -> StoredArray:
        return npz.locate_arrays(self.file.path)["imgs"]

    def find_labels(self) -> Arrays:
        if not self.label_columns:
            return {}
        arrays = npz.locate_arrays(self.file.path)
        found = {name: arrays[name].whole() for name in ("latents_classes", "latents_values")}
        found["labels"] = found["latents_classes"][:, FACTORS.index("shape")]
        if self.options.subset:
            found["targets"] = SUBSETS[self.options.subset].targets(found["latents_values"])
        return found


DSPRITES = Format(
    "dsprites", "dsprites*.npz", _find, _open, ("subset", "pixel_range"), is_distinct=True
)
