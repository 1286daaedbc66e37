"""Stores of any layout, written without a model, beside the values that they must give."""

import numpy as np

from pylatent.common.paths import PathTable
from pylatent.common.rows import Kind
from pylatent.store.files import list_shards
from pylatent.store.manifest import FORMAT, FORMAT_VERSION, Manifest, json_hash
from pylatent.store.shard import Part, Piece, as_columns
from pylatent.store.shard import write_shard as write
from pylatent.store.versions import newest_number
from pylatent.store.writing.base import read_base
from pylatent.store.writing.checks import Checks
from pylatent.store.writing.writer import StoreWriter


def make_store(
    folder, lengths, shard_of, width=4, seed=0, kind=Kind.NUMBERED, source=None, columns=None
):
    """Store inputs of those lengths, each in the shard that `shard_of` gives for its number.

    Return every field's values, and the ids, in the store's order.
    """
    random, starts = np.random.default_rng(seed), np.cumsum([0, *lengths])
    paths = [f"{seed}/{number}.bin" for number in range(len(lengths))]
    owners = np.repeat(np.arange(len(lengths)), lengths)
    numbers = (np.arange(starts[-1]) - starts[owners]).tolist()
    names = np.array([f"é{x}" if kind == Kind.NAMED else str(x) for x in numbers], object)
    expected = {
        "mu": random.random((starts[-1], width), np.float32),
        "labels": random.integers(1000, size=starts[-1]),
        "caption": np.array(["ü\udcff"[: x % 3] * (x % 5) for x in range(starts[-1])], object),
    } | (columns or {})
    label_fields = {
        name: {"dtype": "str" if x.dtype == object else x.dtype.name, "shape": list(x.shape[1:])}
        for name, x in expected.items()
        if name != "mu"
    }
    writer = StoreWriter(
        folder, read_base(folder, newest_number(folder)), Checks(folder), json_hash({}), 0
    )
    shards = np.array([shard_of(number) for number in range(len(lengths))])
    for shard in np.unique(shards):
        inputs, rows = np.flatnonzero(shards == shard).tolist(), shards[owners] == shard
        pieces = [
            Piece(paths[n], "zhoubin", kind, 0, lengths[n], lengths[n], 0, 0, 0, 0, 1, "")
            for n in inputs
        ]
        labels = {name: expected[name][rows] for name in label_fields}
        episodes = inputs if kind == Kind.EPISODE else []
        sides = {at: {"ax": np.arange(*starts[n : n + 2])} for at, n in enumerate(episodes)}
        named = list(names[rows]) if kind == Kind.NAMED else []
        part = Part(as_columns(pieces), {"mu": expected["mu"][rows]}, labels, named, sides)
        writer.add(write(writer.destination, [part])[0])
    manifest = {key: {} for key in Manifest.__required_keys__} | {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "fields": {"mu": {"dtype": "float32", "shape": [width]}},
        "label_fields": label_fields,
        "source": {"path": source, "options": None},
        "runs": [],
    }
    writer.commit(manifest, PathTable(paths), True)
    return expected, [f"{paths[owner]}:{name}" for owner, name in zip(owners, names, strict=True)]


def shard_sizes(folder):
    """Return each shard's size, by its file's name."""
    return {f"{name}.safetensors": x.stamp.size for name, x in list_shards(folder).items()}


def assert_reads(store, expected, rows):
    for name, values in expected.items():
        found = store[name][rows]
        assert type(found) is type(values[rows])
        np.testing.assert_array_equal(found, values[rows], strict=True)
