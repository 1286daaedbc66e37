"""Encoding a few stored rows again, which shows any change to a model that its weights do not."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from ...common.episodes import camera_field, cameras_in
from ...common.rows import Array, Arrays, Int64s, Kind
from ...common.tensors import CPU
from ...datasets import Dataset
from ...datasets.gather import read_frames
from ...errors import PylatentError
from ...images.fit import Frames
from ...models.inference.precision import PRECISIONS
from ...models.inference.reference import Reference
from ..encoders.self_check import SAMPLE_FRAMES, relative_error
from .valid import ValidPieces

_FLOAT16_ROUNDING = 1e-3
# Reading an archive takes a pass over it, and a compressed file is inflated up to the row.
_MOST_INPUTS = 2


def tolerance_of(recipe: Mapping[str, Any], reference: Reference) -> float:
    """Return how far stored latents may be from the plain float32 model's."""
    rounding = _FLOAT16_ROUNDING if recipe["store_dtype"] == "float16" else 0
    precision = PRECISIONS[recipe["precision"]]
    return max(precision.tolerance, reference.model.least_tolerance) + rounding


def stored_error(stored: Array, fresh: Array) -> float:
    """Return the relative error, after the rounding that float16 gives very small values."""
    with np.errstate(over="ignore"):
        return relative_error(stored, fresh.astype(stored.dtype))


def changed_output(
    valid: ValidPieces, dataset: Dataset, reference: Reference, recipe: Mapping[str, Any]
) -> str | None:
    """Return how the model's latents differ from those of the valid pieces."""
    count = min(max(reference.model.batch_size_on(CPU), 2), SAMPLE_FRAMES)
    by_shape: dict[tuple[int, ...], list[tuple[Frames, Arrays]]] = {}
    for frame, stored in _samples(valid, dataset, count):
        by_shape.setdefault(frame.shape, []).append((frame, stored))
    for some in by_shape.values():
        now = reference.latents(np.stack([frame for frame, _ in some]), dataset.max_value)
        stored = {name: np.stack([row[name] for _, row in some]) for name in some[0][1]}
        if change := _difference(stored, now, recipe, tolerance_of(recipe, reference)):
            return change
    return None


def _difference(
    stored: Arrays, now: Arrays, recipe: Mapping[str, Any], tolerance: float
) -> str | None:
    if recipe["views"]:
        stored = {name: values[:, 0] for name, values in stored.items()}
    if cameras := cameras_in(recipe["reading"]):  # the frames are the first one's
        fields = {camera_field(cameras[0], name): name for name in now}
        stored = {fields[name]: values for name, values in stored.items() if name in fields}
    if _shapes(stored) != _shapes(now):
        return f"it gave {_shapes(stored)}, and now gives {_shapes(now)}"
    for name, values in now.items():
        if not (error := stored_error(stored[name], values)) <= tolerance:
            return (
                f"{name} of stored rows now differs by {error:.1e}, where "
                f"{tolerance:.0e} is allowed"
            )
    return None


def _shapes(latents: Arrays) -> str:
    return ", ".join(f"{name} {latents[name].shape[1:]}" for name in sorted(latents))


def _samples(valid: ValidPieces, dataset: Dataset, count: int) -> Iterator[tuple[Frames, Arrays]]:
    """Yield frames of a few inputs, first and last included, each with its stored latents."""
    owners = np.flatnonzero(valid.paths_with_rows())
    are_files = all(piece.kind == Kind.FILES for piece in valid.described() if piece.rows)
    chosen = owners[spread(len(owners), count if are_files else min(count, _MOST_INPUTS))]
    found = valid.read(
        lambda state: state.is_valid & state.has_rows & np.isin(state.owners, chosen)
    )
    earliest = {x.piece.path: x for x in sorted(found, key=lambda x: -x.piece.start)}
    for path in valid.inputs.table.paths[chosen]:
        name, number, piece = earliest[path]
        offsets = spread(piece.rows, count // len(chosen))
        with suppress(PylatentError):
            shard = valid.open(name)
            stored = shard.take_latents(shard.piece_starts[number] + offsets)
            parts = read_frames(valid.inputs[path], piece.start + offsets, dataset.fitting)
            for at, frame in enumerate(list(chain.from_iterable(parts))):
                yield frame, {name: values[at] for name, values in stored.items()}


def spread(length: int, most: int) -> Int64s:
    """Return at most that many evenly spread rows, the last one among them."""
    return np.unique(np.linspace(length - 1, 0, min(most, length)).round().astype(np.int64))
