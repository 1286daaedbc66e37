"""Where a run starts: an unfinished overwrite, the store as it is, or nothing."""

from typing import NamedTuple

from ...common.messages import notes_log
from ...datasets import Dataset
from ...io.locations import Location
from ...models.inference.reference import Reference
from ...store.files import list_shards
from ...store.manifest import Manifest, json_hash
from ...store.writing.base import read_base
from ...store.writing.checks import Checks
from ...store.writing.writer import StoreWriter
from ..options.settings import Settings
from ..record import renumbering_notes
from . import migration
from .scan import OtherStore, gone_rows, refuse_to_drop_rows, scan_store
from .valid import ValidPieces


class Start(NamedTuple):
    """A job, with the rows that it need not encode."""

    manifest: Manifest
    dataset: Dataset
    writer: StoreWriter
    valid: ValidPieces
    drops_rows: bool = False  # committed ones, of files or members that have gone


def find_start(
    folder: Location,
    number: int,
    checks: Checks,
    wanted: Manifest,
    dataset: Dataset,
    reference: Reference,
    settings: Settings,
) -> Start:
    """Take over the store's valid rows and records, or raise if it is not this job's.

    `number` is what `newest_number` has just returned.
    """
    # Listed first, or another rank's shards could pass for those of the manifest that it replaces.
    is_empty = number < 0 and not list_shards(folder)
    base = read_base(folder, number)
    pending, attempt = base.pending, base.pending.get("attempt", 0) if base.pending else 0

    def resume(previous: Manifest | None, attempt: int) -> Start:
        manifest, stored = migration.as_stored(
            folder, previous, wanted, dataset, settings.overwrite
        )
        writer = StoreWriter(folder, base, checks, json_hash(manifest["recipe"]), attempt)
        valid = scan_store(writer, previous, manifest, stored, reference)
        if not (may_drop := settings.prune or settings.overwrite):
            refuse_to_drop_rows(valid)
        drops_rows = may_drop and bool(gone_rows(valid, writer.committed or valid.shards))
        notes = []
        if stored.is_encoded and migration.drops_alpha(manifest["recipe"]):
            notes.append(migration.ALPHA_NOTE)
        if previous:
            is_same_job = pending and pending.get("attempt", 0) == attempt
            manifest["fields"] = previous["fields"]
            manifest["runs"] = (pending if pending and is_same_job else previous)["runs"]
            manifest["action_orders"] = previous.get("action_orders", {})
            notes += renumbering_notes(previous, manifest)
        for note in notes:
            notes_log.warning("%s: %s", folder, note)
        manifest["notes"] = manifest["notes"] + notes
        return Start(manifest, stored, writer, valid, drops_rows)

    choices: list[tuple[Manifest | None, int]] = []
    if pending and attempt and (not base.manifest or pending["source"] == wanted["source"]):
        choices.append((pending, attempt))
    if base.manifest or not attempt:
        choices.append((base.manifest or pending, 0))
    if pending and is_empty and not base.manifest:
        choices = [(None, attempt)]  # it ended before its first shard, so anything may follow
    # A rank cannot tell an old store from the others' work, so it keeps all that fits.
    if settings.overwrite and settings.share.world_size == 1:
        choices = [choice for choice in choices if choice[1]]
    for choice in choices:
        try:
            return resume(*choice)
        except OtherStore:
            if choice is choices[-1] and not settings.overwrite:
                raise
    writer = StoreWriter(folder, base, checks, json_hash(wanted["recipe"]), attempt + 1)
    return Start(wanted.copy(), dataset, writer, ValidPieces(folder, dataset, writer.open))
