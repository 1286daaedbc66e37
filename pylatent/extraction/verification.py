"""`verify`: a store against its own files, its source and its model."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from itertools import chain

import numpy as np

from ..common import accounting
from ..common.episodes import camera_field
from ..common.messages import counted
from ..common.progress import status
from ..common.rows import Array, Int64s, by_owner, row_id
from ..common.threads import serial_if_forked
from ..common.widening import join_widened
from ..datasets import Dataset
from ..datasets.gather import read_frames
from ..datasets.opening import source_exists
from ..errors import PylatentError, failed
from ..io.files import UNKNOWN
from ..io.locations import wrap_outages
from ..kernels.backends.cuda import gpu_problem
from ..models import InputSpec, Model
from ..models.inference.reference import Reference
from ..store import Store, open_store
from ..store.index import Index
from ..store.shard import Shard
from ..store.verification import store_problems
from ..store.versions import pending_manifest
from .options.arguments import Name, Source, as_dataset, cpu_eval_model
from .options.augment import Views
from .options.model import as_model
from .record import as_json, record_unread
from .resume import migration
from .resume.recheck import spread, stored_error, tolerance_of
from .resume.scan import differences
from .resume.valid import ValidPieces, valid_pieces

_PRUNE = "Restore it, or run the extraction again with `prune=True`."


@serial_if_forked()
@wrap_outages()
def verify(
    store: Store | Name,
    source: Source | None = None,
    model: Model | Name | None = None,
    *,
    sample: int = 32,
) -> list[str]:
    """Check that a store is valid and whole, or raise. Return a line for each check.

    The source and the model are those that the manifest names, if they are still there.
    """
    store = open_store(store.path if isinstance(store, Store) else store)
    manifest = store.manifest
    with status("Checking the store"):
        _raise_any(store_problems(store))
    shards = list(Index(store.version.index.file).shard_name)
    lines = [
        f"Checksums: {counted(len(shards), 'shard')} valid, with no NaN or infinity",
        f"Counts and ids: {counted(len(store), 'row')} of "
        f"{counted(manifest['inputs'], 'input')}, each once",
    ]
    if pending_manifest(store.path, store.version.number):
        lines.append("Unfinished: a later extraction, whose rows readers do not see yet")
    if manifest["failures"]:
        lines.append(f"Skipped: {counted(len(manifest['failures']), 'input')}, as was allowed")
    path, options = manifest["source"]["path"], manifest["source"]["options"]
    if source is None and (options is None or not source_exists(path)):
        lines += accounting.describe(manifest.get("ignored", {}), manifest.get("metadata"))
        return [*lines, "Source: not available, so not compared. Name it with `source`"]
    named = not isinstance(source, Dataset) and options
    with status("Checking the source"):
        dataset, _ = as_dataset(path if source is None else source, options if named else {})
        new = [name for name in dataset.label_columns if name not in store.label_fields]
        if manifest["format_version"] == 1 and {*new} - {"labels", "attributes"}:
            dataset = migration.without_metadata(dataset, manifest)
            lines.append(f"Not stored yet: {', '.join(new)}. A rerun adds that without encoding")
        opener = partial(Shard, store.path)
        valid = valid_pieces(store.path, dataset, shards, opener, trust_stamps=False, migrate=False)
    _raise_any(_source_problems(store, dataset, valid))
    now = manifest.copy()
    record_unread(now, dataset, valid.described())
    lines += accounting.describe(now["ignored"], now["metadata"])
    lines.append("Source: every input is accounted for, and has the content that was encoded")
    try:
        reference = _matching_model(store, model)
    except PylatentError as error:
        if model is not None:
            raise
        return [*lines, f"Model: not available, so nothing was encoded again. {error}"]
    count = min(max(sample, 0), len(store))
    with status("Encoding a sample again"):
        worst = _sample_error(store, dataset, reference, count)
    return [*lines, f"Sample: {counted(count, 'row')} encoded again, within {worst:.1e}"]


def _raise_any(problems: Iterator[str]) -> None:
    if found := {problem: problem for problem in problems}:
        raise failed(found)


def _source_problems(store: Store, dataset: Dataset, valid: ValidPieces) -> Iterator[str]:
    remedy, failures = "Run the extraction again.", store.manifest["failures"]
    for difference in differences(store.manifest["recipe"]["reading"], as_json(dataset.recipe)):
        yield f"{store.path}: was read with {difference}. Open the source as the extraction did."
    if new := [name for name in dataset.label_columns if name not in store.label_fields]:
        yield f"{store.path}: lacks {', '.join(new)}, which the source now gives each row. {remedy}"
    for shard, number, piece in valid.read(lambda state: ~state.is_valid | state.is_relabelled):
        state = valid.shards[shard]
        if state.owners[number] < 0:
            yield f"{piece.path}: is in the store, but not in the source. {_PRUNE}"
        elif not state.is_valid[number] and piece.ctime_inode == UNKNOWN:
            yield f"{piece.path}: has changed, or version 1 found other rows in it. {remedy}"
        elif state.is_valid[number]:
            yield f"{piece.path}: its captions or its labels have changed. {remedy}"
        else:
            yield f"{piece.path}: it, its rows or its labels have changed. {remedy}"
    for path in valid.inputs.table.paths[~valid.paths_with(lambda state: state.owners >= 0)]:
        if not (path in failures or row_id(path, 0) in failures):
            yield f"{path}: is in the source, but not in the store. {remedy}"


def _matching_model(store: Store, model: Model | Name | None) -> Reference:
    recipe, origin = store.manifest["recipe"], store.manifest["model"]
    if model is None and not origin["name"]:
        raise PylatentError("It did not come from a file: name it with `model`")
    options = {} if isinstance(model, Model) else origin["options"]
    loaded, _ = as_model(origin["name"] if model is None else model, options, [origin])
    outputs = recipe["model"].get("kept_fields"), recipe["model"].get("normalize")
    network = cpu_eval_model(loaded).fitted().with_outputs(*outputs)
    if found := list(
        differences(migration.comparable(recipe, False)["model"], as_json(network.recipe()))
    ):
        raise PylatentError(f"{store.path}: was made with {'; '.join(found)}. Name that model.")
    rule = recipe["preprocessing"]
    names = {field.name for field in dataclasses.fields(InputSpec)} & rule.keys()
    network.input = InputSpec(**{name: rule[name] for name in names})
    gpu = str(loaded.device) if loaded.device.type == "cuda" else "cuda"
    return Reference(network, None if gpu_problem() else lambda function: function(gpu))


def _sampled_rows(store: Store, count: int) -> list[tuple[str, Int64s, Int64s]]:
    """Return rows from all over the store by input: its path, their numbers, and those in it."""
    index, rows = Index(store.version.index.file), spread(len(store), count)
    pieces = np.searchsorted(index.piece_starts, rows, "right") - 1
    in_input = rows - index.piece_starts[pieces] + index.piece_row_in_input[pieces]
    owners = by_owner(rows, index.input_starts)
    return [(index.input_path[owner], rows[at], in_input[at]) for owner, at, _ in owners]


def _is_same(stored: Array, present: Array) -> bool:
    """Compare one row of a column, whose type the other rows may have widened."""
    if stored.shape != present.shape:
        return False
    both = join_widened([{"": stored}, {"": present}], [1, 1])[""]
    return np.array_equal(both[0], both[1], equal_nan=both.dtype.kind == "f")


def _sample_error(store: Store, dataset: Dataset, reference: Reference, count: int) -> float:
    """Encode rows from all over the store again, and return the largest error."""
    recipe = store.manifest["recipe"]
    views = recipe["views"] and Views(**recipe["views"])
    tolerance = tolerance_of(recipe, reference)
    background = recipe["preprocessing"].get("background", "none")
    fitting = dataclasses.replace(reference.model.input.fitting, background=background)
    inputs, worst = dataset.by_path, 0.0
    for path, rows, in_input in _sampled_rows(store, count):
        source = inputs[path]
        reads = (chain.from_iterable(read_frames(x, in_input, fitting)) for x in source.cameras)
        ids, columns = source.ids(in_input), source.columns(in_input)
        for at, (row, *frames) in enumerate(zip(rows.tolist(), *reads, strict=True)):
            images = [views.apply(x[None], [ids[at]]) if views else x[None] for x in frames]
            error = max(
                stored_error(store[camera_field(camera, name)][row].reshape(values.shape), values)
                for camera, image in zip(store.cameras or [""], images, strict=True)
                for name, values in reference.latents(image, dataset.max_value).items()
            )
            is_same = store.ids[row] == ids[at] and all(
                _is_same(store[name].take([row]), values[[at]])
                for name, values in columns.items()
                if name in store.label_fields
            )
            if not (error <= tolerance and is_same):
                fault = f"its latents differ by {error:.1e}, where {tolerance:.0e} is allowed"
                raise PylatentError(
                    f"{store.path}: row {row} is not what {ids[at]} gives now "
                    f"({'its id or labels differ' if error <= tolerance else fault}). "
                    "Extract again with `overwrite=True`."
                )
            worst = max(worst, error)
    return worst
