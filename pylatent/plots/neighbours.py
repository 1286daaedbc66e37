"""A store of embeddings: source images beside those that are nearest to them."""

import math
from contextlib import closing

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image

from ..common.progress import status
from ..common.rows import Array, Int64s
from ..datasets import Dataset
from ..datasets.gather import read_frames
from ..images.fit import Fitting
from ..store import Store
from .captions import path_caption
from .cards import card_figure, row_card
from .samples import as_image
from .stores import unchanged_input

_BLOCK_VALUES, _BLOCK_ROWS = 1 << 22, 1 << 15


def embedding_field(store: Store) -> str | None:
    """Return the field to compare rows by: `features`, `mu`, or else the first of one shape."""
    fixed = [name for name in store.fields if None not in store[name].shape]
    return next((name for name in ("features", "mu", *fixed) if name in fixed), None)


def nearest_rows(store: Store, field: str, queries: Int64s, count: int) -> tuple[Int64s, Array]:
    """Return the `count` other rows of highest cosine for each query, and those cosines."""

    def unit_vectors(rows: slice | Int64s) -> torch.Tensor:
        values = store[field][rows, 0] if store.views else store[field][rows]
        return torch.nn.functional.normalize(torch.tensor(values).reshape(len(values), -1).float())

    wanted, count = unit_vectors(queries), min(count, len(store) - 1)
    best, nearest = torch.empty(len(queries), 0), torch.empty(len(queries), 0, dtype=torch.int64)
    step = min(max(_BLOCK_VALUES // math.prod(store[field].shape[1:]), 1), _BLOCK_ROWS)
    for start in range(0, len(store), step):
        cosines = wanted @ unit_vectors(slice(start, start + step)).T
        rows = torch.arange(start, start + cosines.shape[1]).expand_as(cosines)
        cosines[rows == torch.from_numpy(queries)[:, None]] = -math.inf
        cosines, rows = torch.cat([best, cosines], 1), torch.cat([nearest, rows], 1)
        best, places = cosines.topk(min(count, cosines.shape[1]))
        nearest = rows.gather(1, places)
    return nearest.numpy(), best.numpy()


def neighbour_figure(
    store: Store, field: str, data: Dataset, rows: int, columns: int, seed: int
) -> Figure:
    """Draw a line for each of some random rows: its image, and then its nearest neighbours."""
    random = np.random.default_rng(seed)
    queries = np.sort(random.choice(len(store), min(len(store), rows), replace=False))
    with status("Finding neighbours"):
        lines = [
            [row_card(store, row, _source_image(store, data, row))] for row in queries.tolist()
        ]
        nearest, cosines = (x.tolist() for x in nearest_rows(store, field, queries, columns - 1))
        for line, *found in zip(lines, nearest, cosines, strict=True):
            for row, cosine in zip(*found, strict=True):
                image = _source_image(store, data, row)
                line.append(row_card(store, row, image, f"{cosine:.2f}  "))
    title = f"{path_caption(store.path)}: images and their nearest of {len(store):,}, by cosine"
    return card_figure(lines, title)


def _source_image(store: Store, data: Dataset, row: int) -> Image.Image:
    source, rows = unchanged_input(store, data, row)
    whole = Fitting(background=store.manifest["recipe"]["preprocessing"].get("background", "none"))
    with closing(read_frames(source, rows, whole)) as frames:
        return as_image(torch.tensor(next(frames)[0]).permute(2, 0, 1) / data.max_value)
