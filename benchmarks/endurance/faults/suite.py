"""The `faults` command: which faults meet which changes, and the count of those that struck."""

import gc
import itertools
import math
import random
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated
from unittest.mock import patch

import typer

from ..proxy import Proxy, proxy_to
from ..server import BUCKET, Weed, s3_server
from . import jobs
from .kinds import ON_DISK, ON_S3, kill_at
from .reader import Violation
from .trial import FIRST_RUN, UPDATES, Trial

_UPDATES_PER_TRIAL = 4
_EVERY_WRITE = "First kill each kind of change at each of its writes, renames and deletes in turn."


class Storage(StrEnum):
    """Where the stores are."""

    DISK = "disk"
    S3 = "s3"


def faults(
    count: Annotated[int, typer.Option(min=0, help="How many random faults must strike.")] = 100,
    storage: Storage = Storage.DISK,
    weed: Weed = None,
    seed: int = 0,
    every_write: Annotated[bool, typer.Option("--every-write", help=_EVERY_WRITE)] = False,
    minutes: Annotated[float, typer.Option(help="Stop after about this long.")] = math.inf,
) -> None:
    """Break extractions in seeded ways, with locks disabled, while a reader checks every row."""
    start = time.monotonic()
    jobs.prepare(has_s3=storage == Storage.S3)
    with ExitStack() as stack:
        scratch, proxy, name = stack.enter_context(tempfile.TemporaryDirectory()), None, "disk"
        # Without locks, downloads in the usual place would look abandoned to other programs.
        stack.enter_context(patch.object(tempfile, "tempdir", scratch))
        if storage == Storage.S3:
            server = stack.enter_context(s3_server(weed))
            proxy, name = stack.enter_context(proxy_to(server.port)), server.name
        suite = _Suite(Path(scratch), proxy, start + 60 * minutes)
        with suite.trial(seed) as trial:
            trial.command.run()  # so that what is imported on first use is there for every fork
        gc.freeze()  # or each fork's collector would copy all the memory
        if every_write:
            suite.kill_at_every_write(seed)
        suite.run_random(count, seed)
    print(
        f"{suite.kinds.total():,} faults on {name} in {time.monotonic() - start:.0f} s, with "
        f"{suite.reads:,} readings of the whole store. No row was lost, doubled or stale."
    )
    for title, counts in ("Faults", suite.kinds), ("During", suite.changes):
        print(f"{title}: {', '.join(f'{key} {n}' for key, n in sorted(counts.items()))}")


class _Suite:
    def __init__(self, scratch: Path, proxy: Proxy | None, deadline: float) -> None:
        self._deadline = deadline
        self._scratch, self._proxy, self._numbers = scratch, proxy, itertools.count()
        self.kinds, self.changes, self.reads = Counter[str](), Counter[str](), 0

    @contextmanager
    def trial(self, seed: int) -> Iterator[Trial]:
        """Yield a new trial. Of those on S3, half have their source there too."""
        folder = self._scratch / str(next(self._numbers))
        root = f"{BUCKET}/{folder.name}" if self._proxy else str(folder)
        trial = Trial(root, root if seed % 2 else str(folder), self._proxy, seed)
        try:
            yield trial
        except Violation as violation:
            history = "".join(f"\n  {step}" for step in trial.history)
            raise SystemExit(f"error: {violation}\nThe trial of seed {seed}:{history}") from None
        self.reads += trial.reader.reads
        shutil.rmtree(folder, ignore_errors=True)

    def kill_at_every_write(self, seed: int) -> None:
        """Repeat each change from the same start, killed one write later each time."""
        for number, change in enumerate([FIRST_RUN, *UPDATES]):
            for write in itertools.count():
                if time.monotonic() > self._deadline:
                    return
                with self.trial(seed + number) as trial:
                    if change != FIRST_RUN:
                        trial.rerun()
                    trial.change(change)
                    has_struck = kill_at(trial, write)
                    trial.rerun()
                if not has_struck:
                    break
                self.kinds["kill at each write"] += 1
                self.changes[change] += 1

    def run_random(self, count: int, seed: int) -> None:
        """Strike with each kind equally often, and often again before the store is put right."""
        draws, kinds = random.Random(seed), ON_S3 if self._proxy else ON_DISK
        goal = self.kinds.total() + count

        def is_done() -> bool:
            return self.kinds.total() == goal or time.monotonic() > self._deadline

        while not is_done():
            with self.trial(draws.getrandbits(32)) as trial:
                changes = FIRST_RUN, *draws.choices(UPDATES, k=_UPDATES_PER_TRIAL)
                for step, change in enumerate(changes):
                    trial.change(change)
                    while not is_done():
                        kind = min(draws.sample(list(kinds), 3), key=self.kinds.__getitem__)
                        if kinds[kind](trial):
                            self.kinds[kind] += 1
                            self.changes[change] += 1
                        # After a job that finished, another would find nothing to do.
                        if trial.reader.newest() == trial.source.state(trial.command.recipe):
                            break
                        if (draw := draws.random()) < 0.3:
                            break
                        if draw < 0.55:
                            trial.change(change := draws.choice(UPDATES))
                    is_last = step == _UPDATES_PER_TRIAL or is_done()
                    if is_last or draws.random() < 0.8:
                        trial.rerun()
                    if is_last:
                        break
