"""`extract`: bring a store up to date with its source."""

import dataclasses
import os
import time
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from ..datasets import Dataset, open_dataset
from ..errors import PylatentError
from ..kernels.cpu import INSTRUCTION_SETS
from ..models import Model, load_model
from ..store import Store, open_store
from ..store.manifest import FORMAT, FORMAT_VERSION, Manifest
from ..store.tensors import Arrays
from ..store.writer import StoreWriter, existing_manifest, locked
from .pipeline import Pipeline, Stopwatch
from .plan import Plan, plan_work
from .progress import progress_bar
from .resume import check_recipe, check_source, standing_pieces

_FAILURES_SHOWN = 10


def extract(
    source: Dataset | str | os.PathLike[str],
    model: Model | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    batch_size: int | None = None,
    overwrite: bool = False,
    allow_skips: bool = False,
    quiet: bool = False,
) -> Store:
    """Encode every frame of `source` into the store `out`, and return it.

    Running it again encodes only what is missing or has changed. An input that cannot be read does
    not stop the others, but is an error at the end unless `allow_skips` is set. `overwrite` starts
    an existing store afresh; a folder of other files is refused even then.
    """
    if batch_size is not None and batch_size < 1:
        raise PylatentError(f"the batch size must be at least 1, got {batch_size}.")
    folder = Path(out).expanduser()
    existing_manifest(folder)
    dataset = source if isinstance(source, Dataset) else open_dataset(source)
    network = model if isinstance(model, Model) else load_model(model)
    settings = {
        "source": str(dataset.source.resolve()),
        "model": None if isinstance(model, Model) else str(Path(model).expanduser().resolve()),
        "batch_size": batch_size or network.batch_size,
        "overwrite": overwrite,
        "allow_skips": allow_skips,
        "device": str(network.device),
        "threads": torch.get_num_threads(),
        "instruction_set": INSTRUCTION_SETS[0],
    }
    with locked(folder):
        failures = _update(folder, dataset, network, settings, quiet)
    if failures and not allow_skips:
        raise _failed(failures, " All else is stored; --allow-skips finishes without it.")
    return open_store(folder)


def _update(
    folder: Path, dataset: Dataset, model: Model, settings: dict[str, Any], quiet: bool
) -> dict[str, str]:
    start, timed = time.perf_counter(), Stopwatch()
    pipeline = Pipeline(model, dataset.max_value, settings["batch_size"], timed)
    run: dict[str, Any] = {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"pylatent": version("pylatent"), "torch": str(torch.__version__)},
        "settings": settings,
    }
    with timed("plan"):
        manifest = _new_manifest(dataset, model, pipeline.encode_nothing(), run)
        writer, plan = _prepare(folder, manifest, dataset, model, settings["overwrite"])
    with progress_bar(plan.frames, quiet) as advance:
        pipeline.run(plan.units, writer, advance)

    failures = manifest["failures"]
    with timed("write"):
        writer.retain(lambda _, piece: None if piece.path in failures else piece)
    run |= {
        "frames_encoded": pipeline.frames_encoded,
        "seconds": round(time.perf_counter() - start, 4),
        "stage_seconds": {stage: round(seconds, 4) for stage, seconds in timed.seconds.items()},
    }
    inputs = {one.path for one in dataset.inputs} - failures.keys()
    writer.finish(inputs, complete=settings["allow_skips"] or not failures)
    return failures


def _prepare(
    folder: Path, manifest: Manifest, dataset: Dataset, model: Model, overwrite: bool
) -> tuple[StoreWriter, Plan]:
    """Make every check, and only then begin to change the store."""
    previous = None if overwrite else existing_manifest(folder)
    writer = StoreWriter(folder, manifest, reuse=not overwrite)
    moved = previous is not None and previous["source"] != manifest["source"]
    if previous:
        check_recipe(folder, previous, manifest)
        manifest["runs"][:0] = previous["runs"]
    standing = standing_pieces(dataset, writer.shards, trust_stamps=not moved)
    if previous and moved:
        check_source(folder, previous, writer.shards, standing)
    plan = plan_work(dataset, model.input, standing.values())
    if not plan.frames and not any(piece.rows for piece in standing.values()):
        if plan.failures:
            raise _failed(plan.failures)
        raise PylatentError(f"{dataset.source}: its episodes hold no frames. Name another source.")

    manifest["failures"] |= plan.failures
    writer.begin()
    writer.retain(lambda shard, piece: standing.get((shard, piece)))
    return writer, plan


def _new_manifest(dataset: Dataset, model: Model, fields: Arrays, run: dict[str, Any]) -> Manifest:
    return Manifest(
        format=FORMAT,
        format_version=FORMAT_VERSION,
        complete=False,
        rows=0,
        episodes=0,
        fields={
            name: {"dtype": values.dtype.name, "shape": list(values.shape[1:])}
            for name, values in fields.items()
        },
        source={"path": run["settings"]["source"], "format": dataset.format},
        recipe={
            "model": {"architecture": model.architecture, "weights": model.weights_hash()},
            "preprocessing": dataclasses.asdict(model.input) | {"max_value": dataset.max_value},
            "precision": "fp32",
        },
        failures={},
        runs=[run],
    )


def _failed(failures: dict[str, str], outcome: str = "") -> PylatentError:
    lines = list(failures.values())[:_FAILURES_SHOWN]
    if len(failures) > len(lines):
        lines.append(f"{len(failures) - len(lines):,} more inputs failed too.")
    return PylatentError("\n".join(lines) + outcome)
