"""Ranks, which share a store: each leaves its failures for the last one, which finishes it."""

from ...common.ranks import Rank
from ...common.rows import Kind
from ...datasets import Dataset, Input
from ...store.manifest import Manifest
from ...store.writer import StoreWriter
from ..job import Failure
from ..plan import plan_work
from ..resume.valid import ValidPieces, valid_pieces


def note_failures(
    manifest: Manifest, share: Rank, dataset: Dataset, failures: list[Failure]
) -> None:
    """Put a rank's failures in the manifest, each with the stamp of the file that failed."""
    inputs, suffix = dataset.by_path, f"/{share.world_size}"
    same_job = {key: notes for key, notes in manifest["shares"].items() if key.endswith(suffix)}
    same_job[str(share)] = [[*failure, _stamp(inputs[failure.path])] for failure in failures]
    manifest["shares"] = {key: notes for key, notes in same_job.items() if notes}


def work_of_all(
    writer: StoreWriter, manifest: Manifest, dataset: Dataset
) -> tuple[ValidPieces, list[Failure]] | None:
    """Return what all ranks stored and what failed; None if one has yet to start, or has died."""
    writer.read_shards(checksums=False)
    valid = valid_pieces(writer.folder, dataset, writer.shards, trust_stamps=True, migrate=True)
    tasks, failures = plan_work(dataset, valid, Rank())
    inputs = dataset.by_path
    noted = {
        (path, row): Failure(path, row, message, is_transient)
        for notes in manifest["shares"].values()
        for path, row, message, is_transient, stamp in notes
        if path in inputs and stamp == _stamp(inputs[path])
    }
    for source, start, stop, *_ in tasks:
        missing: list[tuple[str, int | None]] = [(source.path, None)]
        if source.kind == Kind.FILES:
            missing = [(path, None) for path in source.paths[start:stop]]
        elif missing[0] not in noted and start < stop:
            missing = [(source.path, row) for row in range(start, stop)]
        if not all(key in noted for key in missing):
            return None
        failures += [noted[key] for key in missing]
    return valid, failures


def _stamp(source: Input) -> list[int] | None:
    try:
        return list(source.stamp().portable)
    except OSError:
        return None
