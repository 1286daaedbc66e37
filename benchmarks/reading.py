"""Reading random rows of a store, against the same rows in one .npy memory map for each field.

A row is a World Models latent and a label. Each shard has been read once before the timing.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import numpy as np
import torch

import pylatent
from pylatent import _cpu
from pylatent.common.rows import Arrays, Kind
from pylatent.store import Store
from pylatent.store.files import INDEX, SHARDS, checksum_of
from pylatent.store.manifest import FORMAT, FORMAT_VERSION, Manifest, write_manifest
from pylatent.store.tensors import serialize, text_arrays

from .harness.contest import OURS, Table, Ways, side_by_side
from .reporting.targets import MEMORY_MAP

BATCH = 256
_CALLS = 4096  # in a turn of single reads
_TENSORS = {"mu": "mu", "logvar": "logvar", "labels": "labels/labels"}


def _columns(rows: int) -> Arrays:
    random = np.random.default_rng(0)
    latents = {name: random.random((rows, 32), np.float32) for name in ("mu", "logvar")}
    return latents | {"labels": random.integers(1000, size=rows)}


def _store(folder: Path, columns: Arrays, shards: int) -> Store:
    """Write a store of image files, with only what readers use. Extracting would take too long."""
    rows, names = len(columns["mu"]), []
    (folder / SHARDS).mkdir(parents=True)
    for start in range(0, rows, step := rows // shards):
        arrays = {_TENSORS[name]: values[start : start + step] for name, values in columns.items()}
        names.append(checksum_of([data := b"".join(serialize(arrays))]))
        (folder / SHARDS / f"{names[-1]}.safetensors").write_bytes(data)
    each, bounds = np.arange(rows), np.arange(rows + 1)
    index = {
        **dict.fromkeys(["piece_starts", "input_starts", "input_pieces"], bounds),
        **dict.fromkeys(["piece_number_in_shard", "piece_row_in_shard"], each % step),
        "piece_shard": each // step,
        "piece_input": each,
        "piece_row_in_input": np.zeros_like(each),
        "input_kind": np.full_like(each, Kind.FILES),
        **text_arrays("input_path", map("{}.jpg".format, range(rows))),
        **text_arrays("input_layout", [""] * rows),
        **text_arrays("shard_name", names),
    }
    (folder / INDEX).write_bytes(b"".join(serialize(index)))
    kinds = {name: {"dtype": x.dtype.name, "shape": x.shape[1:]} for name, x in columns.items()}
    manifest: dict[str, Any] = {key: {} for key in Manifest.__required_keys__}
    manifest |= {"format": FORMAT, "format_version": FORMAT_VERSION, "complete": True}
    manifest |= {"label_fields": {"labels": kinds.pop("labels")}, "fields": kinds}
    write_manifest(folder, cast(Manifest, manifest))
    return pylatent.open_store(folder)


def _each(read: Callable[[Any], object], keys: Sequence[Any]) -> None:
    for key in keys:
        read(key)


def _job(ours: Callable[[Any], Any], peer: Callable[[Any], Any], keys: Sequence[Any]) -> Ways:
    for key in keys[:16]:
        torch.testing.assert_close(ours(key), peer(key), rtol=0, atol=0)
    return {OURS: partial(_each, ours, keys), MEMORY_MAP: partial(_each, peer, keys)}


def _jobs(store: Store, maps: Arrays) -> dict[str, tuple[Ways, int]]:
    def as_tensors(row: int) -> dict[str, torch.Tensor]:
        return {name: torch.from_numpy(np.array(values[row])) for name, values in maps.items()}

    def ours(key: Any) -> Any:
        return store["mu"][key]

    def peer(key: Any) -> Any:
        return maps["mu"][key]

    for name, values in maps.items():
        np.testing.assert_array_equal(store[name][:], values)
    random = np.random.default_rng(1)
    rows = random.integers(len(store), size=_CALLS).tolist()
    batches = list(random.integers(len(store), size=(_CALLS // 16, BATCH)))
    return {
        "`store[i]`": (_job(store.__getitem__, as_tensors, rows), len(rows)),
        '`store["mu"][i]`': (_job(ours, lambda row: np.array(maps["mu"][row]), rows), len(rows)),
        f'`store["mu"][{BATCH} rows]`': (_job(ours, peer, batches), len(batches) * BATCH),
    }


def _finding_ids(store: Store) -> tuple[Ways, int]:
    rows = np.random.default_rng(2).integers(len(store), size=32).tolist()
    ids = [f"{row}.jpg" for row in rows]
    np.testing.assert_array_equal([store.ids.index(name) for name in ids], rows)
    return {OURS: partial(_each, store.ids.index, ids)}, len(ids)


def _tables(store: Store, maps: Arrays, rounds: int) -> dict[str, Table]:
    return {
        "reading": side_by_side(_jobs(store, maps), rounds, {}),
        "ids": side_by_side({f"{len(store):,}": _finding_ids(store)}, rounds, {}),
    }


def measure(rounds: int) -> dict[str, Table]:
    rows, few, many = (1_000_000, 125, [10_000, 100_000]) if rounds > 1 else (10_000, 2, [100])
    columns, by_shards = _columns(rows), Table()
    with TemporaryDirectory() as scratch:
        for name, values in columns.items():
            np.save(Path(scratch, f"{name}.npy"), values)
        maps = {name: np.load(Path(scratch, f"{name}.npy"), mmap_mode="r") for name in columns}
        # No store outlives its table, since all the stores of a process share its maps.
        tables = _tables(_store(Path(scratch, "few"), columns, few), maps, rounds)
        for shards in many:
            folder = Path(scratch, str(shards))
            table = side_by_side(_jobs(_store(folder, columns, shards), maps), rounds, {})
            by_shards |= {f"{shards:,} shards, {job}": contest for job, contest in table.items()}
        # As if the shards were too large to be kept in memory, where they cannot be mapped.
        spare_bytes = _cpu.set_spare_bytes(0)
        table = side_by_side(_jobs(pylatent.open_store(folder), maps), rounds, {})
        _cpu.set_spare_bytes(spare_bytes)
        by_shards |= {f"{shards:,} shards, none kept, {job}": x for job, x in table.items()}
    return tables | {"many shards": by_shards}
