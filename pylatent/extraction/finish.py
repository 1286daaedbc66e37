"""The end of a run: drop what no longer stands, and prove that the rest is whole."""

import json
from collections.abc import Container, Iterable
from pathlib import PurePosixPath

from ..common.accounting import METADATA, ignored_in, merged
from ..common.rows import natural_order
from ..datasets import Dataset, Input
from ..images.fit import Fitting
from ..store.manifest import Manifest
from ..store.shard import Part, Piece
from ..store.writer import StoreWriter
from .distributed.shares import Share
from .job import Failure
from .plan import missing_work
from .resume import Standing, reusable_pieces, stored_paths


def listed(failures: Iterable[Failure]) -> dict[str, str]:
    """As the manifest has them: one line for an input that failed whole."""
    failures = sorted(failures, key=lambda failure: (failure.path, failure.row or 0))
    whole = {failure.path for failure in failures if failure.row is None}
    lines: dict[str, str] = {}
    for failure in failures:
        if failure.row is None or failure.path not in whole:
            lines.setdefault(failure.key, failure.message)
    return lines


def unskippable(
    writer: StoreWriter, pruned: Container[str], failures: Iterable[Failure]
) -> list[Failure]:
    """Return the transient failures of inputs that have stored rows, which skipping would lose."""
    passing = [failure for failure in failures if failure.is_passing and failure.path not in pruned]
    stored = stored_paths(writer.shards) if passing else set()
    # A broken link to a folder is listed in the place of that folder's files.
    stored |= {str(folder) for path in stored for folder in PurePosixPath(path).parents}
    return [failure for failure in passing if failure.path in stored]


def has_rows(standing: Standing, failures: Iterable[Failure]) -> bool:
    failed = {failure.path for failure in failures if failure.row is None}
    return any(piece.rows and piece.path not in failed for piece in standing.values())


def drop_what_is_stale(
    writer: StoreWriter, dataset: Dataset, standing: Standing, failures: Iterable[Failure]
) -> int:
    """Return how many stored inputs the source has lost."""
    inputs = {one.path: one for one in dataset.inputs}
    failed = {failure.path for failure in failures if failure.row is None}
    gone = len(stored_paths(writer.shards) - inputs.keys())

    def update(shard: str, piece: Piece) -> Piece | None:
        return None if piece.path in failed else standing.get((shard, piece))

    def relabel(part: Part) -> Part:
        one = inputs[part.piece.path]
        with one.naming_the_file():
            return part._replace(labels=one.labels(part.piece.start, part.piece.stop))

    writer.retain(update, relabel)
    return gone


def account(manifest: Manifest, dataset: Dataset, pieces: Iterable[Piece]) -> None:
    """Record what the source and the stored inputs hold besides rows."""
    telling = sorted(
        (p for p in pieces if p.unread), key=lambda p: (natural_order(p.path), p.start)
    )
    unread = merged([dataset.unread, *(json.loads(piece.unread) for piece in telling)])
    manifest["ignored"], manifest["metadata"] = ignored_in(unread), unread.get(METADATA)


def note_share(manifest: Manifest, share: Share, dataset: Dataset, failures: list[Failure]) -> None:
    """Leave a rank's failures for the last one, each with the stamp of the file that failed."""
    inputs = {one.path: one for one in dataset.inputs} if failures else {}
    same_job = {key: v for key, v in manifest["shares"].items() if key.endswith(f"/{share.ranks}")}
    same_job[str(share)] = [[*failure, _stamp(inputs[failure.path])] for failure in failures]
    manifest["shares"] = {key: notes for key, notes in same_job.items() if notes}


def work_of_all_ranks(
    writer: StoreWriter, manifest: Manifest, dataset: Dataset, fitting: Fitting
) -> tuple[Standing, list[Failure]] | None:
    """None if a rank has yet to start, or has died: some rows are neither stored nor failed."""
    writer.read_shards(checksums=False)
    standing = reusable_pieces(writer, dataset, trust_stamps=True)
    tasks, failures = missing_work(dataset, fitting, standing.values(), Share())
    inputs = {task.input.path: task.input for task in tasks}
    noted = {
        (path, row): Failure(path, row, message, is_passing)
        for notes in manifest["shares"].values()
        for path, row, message, is_passing, stamp in notes
        if path in inputs and stamp == _stamp(inputs[path])
    }
    for one, _, start, stop, _ in tasks:
        whole = (one.path, None) in noted
        for row in [None] if whole or start == stop else range(start, stop):
            if (one.path, row) not in noted:
                return None
            failures.append(noted[one.path, row])
    return standing, failures


def _stamp(one: Input) -> list[int] | None:
    try:
        return list(one.stamp().portable)
    except OSError:
        return None
