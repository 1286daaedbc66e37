"""Ranks, which share a store. Each leaves a report, and one that finds them all finishes it."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch

from ...common.ranks import Rank
from ...common.rows import Kind
from ...datasets import Dataset, Input
from ...io.concurrency import concurrently
from ...io.locations import list_files, read_file, write_file
from ...store.files import REPORTS
from ...store.writing.writer import StoreWriter
from ..job import Failure
from ..options.settings import Settings
from ..plan import plan_work
from ..resume.valid import ValidPieces, valid_pieces

_POLL_SECONDS = 1.0


class Work(NamedTuple):
    """What all ranks did."""

    valid: ValidPieces
    failures: list[Failure]
    runs: list[dict[str, Any]]


def _report_name(writer: StoreWriter, share: Rank) -> str:
    recipe = writer.destination.metadata["recipe"][:8]
    return f"{writer.job}-{recipe}-{share.rank}-of-{share.world_size}.json"


def report(
    writer: StoreWriter, share: Rank, dataset: Dataset, failures: list[Failure], run: dict[str, Any]
) -> None:
    """Save a rank's run and its failures, each with the stamp of the file that failed."""
    notes = [[*failure, _stamp(dataset.by_path[failure.path])] for failure in failures]
    text = json.dumps({"run": run, "failures": notes})
    write_file(writer.folder / REPORTS / _report_name(writer, share), [text.encode()])


def work_of_all(writer: StoreWriter, settings: Settings, dataset: Dataset) -> Work | None:
    """Return what all ranks stored and what failed; None if one has yet to end, or has died."""
    folder, inputs, ranks = writer.folder / REPORTS, dataset.by_path, settings.share.world_size
    names = [_report_name(writer, Rank(rank, ranks)) for rank in range(ranks)]
    if not list_files(folder).keys() >= set(names):
        return None
    try:
        files = concurrently(read_file, [folder / name for name in names])
        reports = [json.loads(data or "") for data in files]
    except ValueError:  # another rank has finished the store and cleared them away
        return None
    # A failure from an earlier launch, without that option, is yet to be tried again.
    if settings.allow_skips and any(
        found["failures"] and not found["run"]["settings"]["allow_skips"] for found in reports
    ):
        return None
    noted = {
        (path, row): Failure(path, row, message, is_transient)
        for found in reports
        for path, row, message, is_transient, stamp in found["failures"]
        if path in inputs and stamp == _stamp(inputs[path])
    }
    return _whole(writer, dataset, noted, [found["run"] for found in reports])


def recovered_work(
    writer: StoreWriter, dataset: Dataset, own: list[Failure], recovered: set[str]
) -> Work | None:
    """Return the store's rows, if all that they lack was skipped already or is among `own`.

    Another rank may have committed a skip from this one's earlier report, and then reports no more.
    """
    noted = {(failure.path, failure.row): failure for failure in own}
    for name, message in writer.base.manifest["failures"].items() if writer.base.manifest else ():
        path, _, row = name.rpartition(":")
        key = (path, int(row)) if name not in dataset.by_path and row.isdecimal() else (name, None)
        if name not in recovered:  # or another rank still has its other rows to store
            noted.setdefault(key, Failure(key[0], key[1], message))
    return _whole(writer, dataset, noted, [])


def _whole(
    writer: StoreWriter,
    dataset: Dataset,
    noted: dict[tuple[str, int | None], Failure],
    runs: list[dict[str, Any]],
) -> Work | None:
    """Return the work, if each row is in a shard or among the `noted` failures."""
    writer.read_shards()
    valid = valid_pieces(writer.folder, dataset, writer.shards, writer.open, True, migrate=True)
    tasks, failures = plan_work(dataset, valid, Rank())
    with_bad_rows = {path for path, row in noted if row is not None}
    for task in tasks:
        source, start, stop, *_ = task.counted()[0] if task.input.path in with_bad_rows else task
        missing: list[tuple[str, int | None]] = [(source.path, None)]
        if source.kind == Kind.FILES:
            missing = [(path, None) for path in source.paths[start:stop]]
        elif missing[0] not in noted and start < stop:
            missing = [(source.path, row) for row in range(start, stop)]
        if not all(key in noted for key in missing):
            return None
        failures += [noted[key] for key in missing]
    return Work(valid, failures, runs)


def _stamp(source: Input) -> list[int] | None:
    try:
        return list(source.stamp().portable)
    except OSError:
        return None


@contextmanager
def at_work(is_rank: bool) -> Iterator[Callable[[], None]]:
    """Count a rank of torchrun as at work. Yield a function that makes it wait for the rest.

    The count is in torchrun's own key-value store, so this needs no shared file system.
    """
    if not is_rank or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        yield lambda: None
        return
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    key = f"pylatent/at-work/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    must_wait: list[bool] = []
    counts = None
    with suppress(torch.distributed.DistError):  # its host has ended, so no one waits for us
        counts = torch.distributed.TCPStore(  # type: ignore[attr-defined]
            address, port, timeout=timedelta(seconds=20)
        )
        counts.add(key, 1)
    try:
        yield lambda: must_wait.append(True)
    finally:
        with suppress(torch.distributed.DistError):
            working = counts.add(key, -1) if counts else 0
            while counts and working and must_wait:
                time.sleep(_POLL_SECONDS)
                working = counts.add(key, 0)
