"""Encoding a few stored rows again, which shows any change to a model that its weights do not."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any

import numpy as np

from ...common.rows import Array, Arrays, Int64s, Kind
from ...common.tensors import CPU
from ...datasets import Dataset
from ...datasets.gather import read_frames
from ...errors import PylatentError
from ...images.fit import Frames
from ...models import Model
from ...models.inference.precision import PRECISIONS
from ...store.shard import Piece, Shard
from ...store.writer import StoreWriter
from ..encoders import SAMPLE_FRAMES, reference_latents, relative_error

_FLOAT16_ROUNDING = 1e-3
# Reading an archive takes a pass over it, and a compressed file is inflated up to the row.
_MOST_INPUTS = 2


def tolerance_of(recipe: Mapping[str, Any]) -> float:
    """Return how far stored latents may be from the plain float32 model's."""
    rounding = _FLOAT16_ROUNDING if recipe["store_dtype"] == "float16" else 0
    return PRECISIONS[recipe["precision"]].tolerance + rounding


def stored_error(stored: Array, fresh: Array) -> float:
    """Return the relative error, after the rounding that float16 gives very small values."""
    with np.errstate(over="ignore"):
        return relative_error(stored, fresh.astype(stored.dtype))


def changed_output(
    writer: StoreWriter,
    pieces: list[tuple[str, Piece]],
    dataset: Dataset,
    model: Model,
    recipe: Mapping[str, Any],
) -> str | None:
    """Return how the model's latents differ from those of `pieces`, each with its shard."""
    count = min(max(model.batch_size_on(CPU), 2), SAMPLE_FRAMES)
    samples = list(_samples(writer, pieces, dataset, count))
    if not samples:
        return None
    now = reference_latents(
        model, np.concatenate([frames for frames, _ in samples]), dataset.max_value
    )
    stored = {name: np.concatenate([x[name] for _, x in samples]) for name in samples[0][1]}
    if recipe["views"]:
        stored = {name: values[:, 0] for name, values in stored.items()}
    if _shapes(stored) != _shapes(now):
        return f"it gave {_shapes(stored)}, and now gives {_shapes(now)}"
    for name, values in now.items():
        if not (error := stored_error(stored[name], values)) <= tolerance_of(recipe):
            return (
                f"{name} of stored rows now differs by {error:.1e}, where "
                f"{tolerance_of(recipe):.0e} is allowed"
            )
    return None


def _shapes(latents: Arrays) -> str:
    return ", ".join(f"{name} {latents[name].shape[1:]}" for name in sorted(latents))


def _samples(
    writer: StoreWriter, pieces: list[tuple[str, Piece]], dataset: Dataset, count: int
) -> Iterator[tuple[Frames, Arrays]]:
    """Yield frames of a few inputs, first and last included, with their stored latents."""
    earliest: dict[str, tuple[str, Piece]] = {}
    for name, piece in sorted(pieces, key=lambda entry: entry[1].start):
        if piece.rows:
            earliest.setdefault(piece.path, (name, piece))
    inputs = dataset.by_path
    paths = [path for path in inputs if path in earliest]
    are_files = all(piece.kind == Kind.FILES for _, piece in earliest.values())
    chosen = [
        paths[n] for n in spread(len(paths), count if are_files else min(count, _MOST_INPUTS))
    ]
    for path in chosen:
        name, piece = earliest[path]
        offsets = spread(piece.rows, count // len(chosen))
        with suppress(PylatentError):
            earlier = takewhile(piece.__ne__, writer.shards[name])
            rows = sum(other.rows for other in earlier) + offsets
            latents = Shard(writer.folder, name).latents()
            stored = {field: values[rows] for field, values in latents.items()}
            frames = read_frames(inputs[path], piece.start + offsets, dataset.fitting)
            yield np.concatenate(list(frames)), stored


def spread(length: int, most: int) -> Int64s:
    """Return at most that many evenly spread rows, the last one among them."""
    return np.unique(np.linspace(length - 1, 0, min(most, length)).round().astype(np.int64))
