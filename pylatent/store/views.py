"""Taking one view of each row, with the crop that belongs to that view."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch

from ..common.ragged import ragged
from ..common.rows import Array, Arrays, Int64s, LazyIds
from ..errors import PylatentError
from ..images.fit import Fitting
from ..io.locations import Location
from ..kernels.draws import Augmentation, draw, id_numbers
from .manifest import Manifest


class ViewPicker:
    """Takes the view that has a number or a name, or for "random" one drawn for each row."""

    def __init__(self, folder: Location, manifest: Manifest, ids: LazyIds, view: int | str) -> None:
        self._recipe, self._fields, self._ids = manifest["recipe"], list(manifest["fields"]), ids
        views = self._recipe.get("views")
        self._names: Sequence[str] = views["names"] if views else ["plain"]
        self._number = _view_number(folder, self._names, view)

    def __call__(self, columns: Arrays, rows: Int64s) -> Arrays:
        """Return those rows' columns, without the latents' axis of views."""
        if not self._recipe.get("views"):
            return columns
        if self._number is None:  # torch's generator, unlike NumPy's, differs by worker and epoch
            views = torch.randint(len(self._names), (rows.size,), device="cpu").numpy()
        else:
            views = np.full(rows.size, self._number)
        picked = {name: _pick(columns[name], views, rows.shape) for name in self._fields}
        if self._recipe["preprocessing"].get("records_crops"):
            sizes, corners = columns["original_size"], columns["crop_top_left"].copy()
            fitting = self._fitting()
            for at in np.flatnonzero(self._are_mirrored(rows.ravel(), views)):
                height, width = sizes.reshape(-1, 2)[at].tolist()
                corners.reshape(-1, 2)[at] = fitting.crop_top_left(height, width, mirrored=True)
            picked["crop_top_left"] = corners
        return columns | picked

    def _fitting(self) -> Fitting:
        rule, names = self._recipe["preprocessing"], (x.name for x in dataclasses.fields(Fitting))
        return Fitting(**{name: rule[name] for name in names if name in rule})

    def _are_mirrored(self, rows: Int64s, views: Int64s) -> Array:
        mirrored = np.array(["mirror" in name for name in self._names])[views]
        by_coin = np.flatnonzero(np.array(self._names)[views] == "random")
        seed, nothing = self._recipe["views"]["seed"], Augmentation(0, 1.0, False, 0)
        for at, name in zip(by_coin, self._ids[rows[by_coin]], strict=True):
            # The extraction's own draw, which the image's size has no part in.
            mirrored[at] = draw(id_numbers(name), 1, 1, int(views[at]), seed, nothing)[2].item()
        return mirrored


def _view_number(folder: Location, names: Sequence[str], view: int | str) -> int | None:
    if isinstance(view, str):
        if view == "random":
            return None
        if view in names:
            return names.index(view)
    elif isinstance(view, int | np.integer) and type(view) is not bool and 0 <= view < len(names):
        return int(view)
    choices = ", ".join(map(repr, dict.fromkeys([*names, "random"])))
    raise PylatentError(
        f"{folder}: has no view {view!r}. Give {choices}, or a number below {len(names)}."
    )


def _pick(values: Array, views: Int64s, shape: tuple[int, ...]) -> Array:
    """Take a view from each row of an array whose first axes, of that shape, are its rows."""
    if values.dtype.hasobject:
        pairs = zip(values.flat, views, strict=True)
        return ragged(row[view] for row, view in pairs).reshape(shape)
    flat = values.reshape(len(views), *values.shape[len(shape) :])
    return flat[np.arange(len(views)), views].reshape(shape + flat.shape[2:])
