"""Reading the present labels and captions of rows that are stored already."""

import numpy as np

from ...common.rows import Array, Arrays, Int64s, Kind, by_owner
from ...common.widening import join_widened
from ...datasets import Dataset
from ...datasets.input import BadRows
from ...store.shard import Pieces


def present_labels(dataset: Dataset, pieces: Pieces) -> Arrays:
    """Return the source's columns for the pieces' rows. Image files are read a group at a time."""
    inputs, counts = dataset.by_path, pieces["stop"] - pieces["start"]
    starts = np.append(0, counts.cumsum())
    parts, places = [], []
    for owner, at, paths in by_owner(inputs.table.numbers(pieces["path"]), inputs.starts):
        source = dataset.inputs[owner]
        place = np.concatenate([np.arange(starts[n], starts[n + 1]) for n in at.tolist()])
        shifts = paths if source.kind == Kind.FILES else pieces["start"][at]
        rows = place + (shifts - starts[at]).repeat(counts[at])
        order = rows.argsort()
        with source.file.wrap_errors():
            parts.append(source.columns(rows[order]))
        places.append(place[order])
    order = np.concatenate(places).argsort()
    return {name: x[order] for name, x in join_widened(parts, [*map(len, places)]).items()}


def are_readable(dataset: Dataset, numbers: Int64s) -> Array:
    """Return whether each of those paths is anything but an image file with a bad sidecar."""
    found = np.ones(len(numbers), bool)
    for owner, at, rows in by_owner(numbers, dataset.by_path.starts):
        if (source := dataset.inputs[owner]).kind == Kind.FILES:
            order = rows.argsort()
            try:
                source.columns(rows[order])
            except BadRows as error:
                found[at[order][list(error.errors)]] = False
    return found
