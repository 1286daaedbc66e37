"""What the manifest says about a store and about each run."""

import dataclasses
import json
import time
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from typing import Any

import torch

from ..common.accounting import METADATA, ignored_in, merged, some_of
from ..common.rows import natural_order
from ..datasets import Dataset
from ..models import Model
from ..store.manifest import FORMAT, FORMAT_VERSION, Manifest
from ..store.shard import Piece
from .augment import Views
from .encoders import Checked
from .job import Failure, UnitResult
from .settings import Settings

_installed_version = cache(version)
_RENUMBERED = "The labels were renumbered"


def new_manifest(
    dataset: Dataset,
    model: Model,
    settings: Settings,
    views: Views | None,
    source_options: dict[str, Any] | None,
    model_origin: dict[str, Any],
) -> Manifest:
    """Return the manifest of a store that has no rows and no `fields` yet."""
    preprocessing = dataclasses.asdict(model.input) | {"max_value": dataset.max_value}
    if dataset.is_encoded:
        preprocessing["background"] = dataset.fitting.background
    recipe = {
        "model": model.recipe(),
        "reading": dataset.recipe,
        "preprocessing": preprocessing,
        "views": views and dataclasses.asdict(views),
        "precision": settings.precision,
        "store_dtype": settings.store_dtype,
    }
    manifest = Manifest(
        format=FORMAT,
        format_version=FORMAT_VERSION,
        complete=False,
        rows=0,
        inputs=0,
        episodes=0,
        fields={},
        label_fields={name: column._asdict() for name, column in dataset.label_columns.items()},
        classes=list(dataset.classes),
        source={
            "path": str(dataset.source.resolve()) if dataset.source else "",
            "format": dataset.format,
            "options": source_options,
        },
        model=model_origin,
        recipe=recipe,
        failures={},
        splits=list(dataset.splits),
        ignored=ignored_in(dataset.unread),
        metadata=dataset.unread.get(METADATA),
        notes=[*model.notes, *dataset.notes],
        action_orders={},
        shares={},
        runs=[],
        index_checksum="",
        checksum="",
    )
    stored: Manifest = as_json(manifest)
    return stored


def record_unread(manifest: Manifest, dataset: Dataset, pieces: Iterable[Piece]) -> None:
    """Record what the source and the stored inputs hold besides rows."""
    some = sorted((p for p in pieces if p.unread), key=lambda p: (natural_order(p.path), p.start))
    unread = merged([dataset.unread, *(json.loads(piece.unread) for piece in some)])
    manifest["ignored"], manifest["metadata"] = ignored_in(unread), unread.get(METADATA)


def renumbering_notes(previous: Manifest, wanted: Manifest) -> list[str]:
    """Return a note if stored labels change their meaning, or did in an unfinished run."""
    numbers = {name: number for number, name in enumerate(wanted["classes"])}
    changes = [
        f"{name} was {old} and is {numbers.get(name, 'no class')}"
        for old, name in enumerate(previous["classes"])
        if numbers.get(name) != old and (name in numbers or old < len(numbers) or not numbers)
    ]
    earlier = [] if previous["complete"] else previous.get("notes", [])
    notes = [note for note in earlier if note.startswith(_RENUMBERED)]
    if changes:
        notes.append(f"{_RENUMBERED}: {some_of(changes)}.")
    return notes


def as_json(value: Any) -> Any:
    """Return a value as it will read back, so that it compares equal to what a manifest holds."""
    return json.loads(json.dumps(value, default=_to_json))


def _to_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


class RunRecord:
    """What one process did, for the manifest's `runs`."""

    def __init__(self, settings: Settings) -> None:
        self._start = time.perf_counter()
        self._started = datetime.now(UTC).isoformat(timespec="seconds")
        self._settings = settings
        self.checks: list[Checked] = []
        self.failures: list[Failure] = []
        self.frames = 0
        self.inputs_dropped = 0
        self.seconds = dict.fromkeys(("prepare", "read", "decode", "encode", "write"), 0.0)

    @property
    def elapsed(self) -> float:
        """The seconds since the run started."""
        return time.perf_counter() - self._start

    def add(self, result: UnitResult, seconds: dict[str, float]) -> None:
        """Count a unit that is done."""
        self.failures += result.failures
        self.frames += result.rows
        for stage, spent in seconds.items():
            self.seconds[stage] += spent

    def to_json(self) -> dict[str, Any]:
        """Return the entry for the manifest."""
        settings = self._settings
        record = {
            "started": self._started,
            "versions": {
                "pylatent": _installed_version("pylatent"),
                "torch": str(torch.__version__),
            },
            "settings": as_json(dataclasses.asdict(settings)) | {"share": str(settings.share)},
            "frames_encoded": self.frames,
            "inputs_dropped": self.inputs_dropped,
            "seconds": round(self.elapsed, 4),
            "stage_seconds": {stage: round(spent, 4) for stage, spent in self.seconds.items()},
        }
        if self.checks:
            record["encoder"] = ", ".join(dict.fromkeys(check.encoder for check in self.checks))
            reasons = (reason for check in self.checks for reason in check.fallbacks)
            record["encoder_fallbacks"] = list(dict.fromkeys(reasons))
            record["batch_size_used"] = int(min(check.batch_size for check in self.checks))
            record["error_from_float32"] = max(check.error for check in self.checks)
        return record
