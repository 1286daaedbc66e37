"""What the manifest says about a store."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

from ..common.accounting import METADATA, ignored_in, merged, some_of
from ..common.rows import natural_order
from ..datasets import Dataset
from ..io.remote import resolved
from ..models import Model
from ..store.manifest import CROP_COLUMNS, FORMAT, FORMAT_VERSION, Manifest
from ..store.shard import Piece
from .options.augment import Views
from .options.settings import Settings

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
    preprocessing = model.input.to_json() | {"max_value": dataset.max_value}
    if dataset.is_encoded:
        preprocessing["background"] = dataset.fitting.background
    label_fields = {name: column._asdict() for name, column in dataset.label_columns.items()}
    if (model.records_crops and not dataset.cameras) or dataset.fitting.buckets:
        preprocessing["records_crops"] = True
        label_fields |= CROP_COLUMNS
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
        label_fields=label_fields,
        classes=list(dataset.classes),
        source={
            "path": str(resolved(dataset.source)) if dataset.source else "",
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
