"""One run: bring a locked store up to date with its source."""

import dataclasses
import time
from contextlib import ExitStack
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..datasets import Dataset
from ..kernels.backends import resolve_backend
from ..models import Model
from ..progress import progress_bar
from ..store.manifest import FORMAT, FORMAT_VERSION, Manifest
from ..store.writer import StoreWriter, existing_manifest
from . import resume
from .encoder import CpuEncoder, Encoder
from .gpu_encoder import GpuEncoder
from .pipeline import store_units
from .plan import Plan, plan_work
from .self_check import measure_error, plain_latents, sample_frames
from .settings import Settings
from .stopwatch import Stopwatch

ENCODERS = {"cpu": CpuEncoder, "cuda": GpuEncoder}


def update_store(
    folder: Path, dataset: Dataset, model: Model, settings: Settings, quiet: bool
) -> dict[str, str]:
    """Return the failures. Every check is made before the store is changed."""
    start, timed = time.perf_counter(), Stopwatch()
    run = _new_run(dataset, model, settings)
    with ExitStack() as stack:
        with timed("prepare"):
            manifest = _new_manifest(dataset, model, settings, run)
            previous = None if settings.overwrite else existing_manifest(folder)
            writer = StoreWriter(folder, manifest, reuse=not settings.overwrite)
            standing, run["inputs_dropped"] = resume.survey(
                writer, previous, dataset, settings.allow_skips
            )
            plan = plan_work(dataset, model.input, standing.values())
            encoder = None
            if plan.units:
                encoder = stack.enter_context(_encoder_for(plan, model, settings, dataset))
                run |= _self_check(encoder, plan)

            manifest["runs"][:0] = previous["runs"] if previous else []
            manifest["failures"] |= plan.failures
            writer.begin()
            writer.retain(lambda shard, piece: standing.get((shard, piece)))
        frames = 0
        if encoder is not None:
            with progress_bar("Encoding", plan.frames, "frames", quiet) as advance:
                frames = store_units(plan.units, encoder, writer, timed, advance)

    failures = manifest["failures"]
    with timed("write"):
        writer.retain(lambda _, piece: None if piece.path in failures else piece)
    run |= {
        "frames_encoded": frames,
        "seconds": round(time.perf_counter() - start, 4),
        "stage_seconds": {stage: round(seconds, 4) for stage, seconds in timed.seconds.items()},
    }
    inputs = {one.path for one in dataset.inputs} - failures.keys()
    writer.finish(inputs, complete=settings.allow_skips or not failures)
    return failures


def _encoder_for(plan: Plan, model: Model, settings: Settings, dataset: Dataset) -> Encoder:
    batch_size = min(settings.batch_size, max(plan.frames, 1))
    kind = ENCODERS[torch.device(settings.device).type]
    return kind(model, dataclasses.replace(settings, batch_size=batch_size), dataset.max_value)


def _self_check(encoder: Encoder, plan: Plan) -> dict[str, float]:
    """What the run's record says about its encoder."""
    record: dict[str, float] = {"batch_size_used": encoder.batch_size}
    inputs = (task.input for unit in plan.units for task in unit)
    if (sample := sample_frames(inputs, encoder.model.input)) is not None:
        record["error_from_float32"] = measure_error(encoder, sample)
    return record


def _new_run(dataset: Dataset, model: Model, settings: Settings) -> dict[str, Any]:
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"pylatent": version("pylatent"), "torch": str(torch.__version__)},
        "settings": {
            "source": str(dataset.source.resolve()) if dataset.source else "",
            "model": model.file and str(model.file),
            **dataclasses.asdict(settings),
        },
        "backend": resolve_backend("auto", torch.device(settings.device)),
    }


def _new_manifest(
    dataset: Dataset, model: Model, settings: Settings, run: dict[str, Any]
) -> Manifest:
    blank = plain_latents(model, np.zeros((1, *model.input.shape), np.uint8), dataset.max_value)
    return Manifest(
        format=FORMAT,
        format_version=FORMAT_VERSION,
        complete=False,
        rows=0,
        episodes=0,
        fields={
            name: {"dtype": "float32", "shape": list(x.shape[1:])} for name, x in blank.items()
        },
        source={"path": run["settings"]["source"], "format": dataset.format},
        recipe={
            "model": model.recipe(),
            "preprocessing": dataclasses.asdict(model.input) | {"max_value": dataset.max_value},
            "precision": settings.precision,
        },
        failures={},
        runs=[run],
    )
