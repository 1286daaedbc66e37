"""One store's life: its source changes, jobs meet faults, and a rerun must put it right."""

import random
import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import safetensors.numpy

import pylatent

from ..proxy import Proxy
from ..server import file_system
from .jobs import Command, Job, Process
from .reader import Reader, Violation
from .source import Source, model_of

UPDATES = "addition", "edit", "relabelling", "prune", "merge", "overwrite"
FIRST_RUN = "first run"
_HUNG_SECONDS = 120.0


class Trial:
    """A source and its store under `root`. A source under `source_root` may be on other storage."""

    def __init__(self, root: str, source_root: str, proxy: Proxy | None, seed: int) -> None:
        self.draws, self.proxy = random.Random(seed), proxy
        self.source = Source(f"{source_root}/in", self.draws.random() < 0.4, self.draws)
        self.command = Command(self.source.location, f"{root}/out", recipe=1)
        self.reader = Reader(self.command.out, seed)
        self.history: list[object] = []
        self._recipes = 1

    def new_recipe(self) -> int:
        """Return a recipe that no job has had."""
        self._recipes += 1
        return self._recipes

    def change(self, update: str) -> None:
        """Change the source, and the command to match."""
        self.history.append(update)
        if update in ("addition", "merge"):
            self.source.add()
        if update == "edit":
            self.source.edit()
        elif update == "relabelling":
            self.source.relabel()
        elif update == "prune":
            self.source.remove()
            self.command = self.command._replace(prune=True)
        elif update == "merge":  # shards that were full now count as small
            self.command = self.command._replace(shard_rows=100)
        elif update == "overwrite":
            recipe = self.new_recipe() if self.draws.random() < 0.7 else self.command.recipe
            self.command = self.command._replace(overwrite=True, recipe=recipe)

    def run(self, jobs: Sequence[Job], expected_error: str | None = None) -> list[Process]:
        """Run jobs at once while reading. Only a kill, or an error with that text, may end one."""
        self.history.append(jobs)
        commands = [job.command for job in jobs]
        self._announce(commands)
        processes = [Process(job, self.proxy and self.proxy.port) for job in jobs]
        try:
            self._read_until(lambda: all(process.has_ended() for process in processes))
        finally:
            for process in processes:
                process.end()
        for process in processes:
            is_killed = process.status == -signal.SIGKILL and process.has_struck
            is_expected = expected_error is not None and expected_error in process.error
            if process.status and not (is_killed or (process.status == 1 and is_expected)):
                raise Violation(f"a job ended with status {process.status}: {process.error}")
        self.reader.look()
        state = self.reader.newest()
        done = [process.job.command for process in processes if process.status == 0]
        if commands[0].share != "0/1" and len(done) < len(commands):
            return processes  # a rank answers only for its own share
        recipes = {x.job.command.recipe for x in processes if x.status != 1 or not done}
        if done and state not in {self.source.state(recipe) for recipe in recipes}:
            raise Violation(f"every job that had to has exited with 0, but the store has {state}")
        return processes

    def rerun(self) -> None:
        """Run the command with no fault, and check that the store is exactly the source's."""
        command, state = self.command, self.reader.newest()
        if state and state[0].recipe == command.recipe and self.draws.random() < 0.7:
            command = command._replace(overwrite=False, prune=command.prune or command.overwrite)
        self.history.append(command)
        self._announce([command])
        try:
            with ThreadPoolExecutor(1) as pool:
                job = pool.submit(command.run)
                self._read_until(job.done)
                job.result()
            if (state := self.reader.newest()) != self.source.state(command.recipe):
                raise Violation(f"after a rerun, the store has {state}")
            pylatent.verify(command.out, model=model_of(command.recipe), sample=2)
        except pylatent.PylatentError as error:
            raise Violation(f"a rerun or verify has failed: {error}") from error
        self._check_files()
        self.reader.settle()
        self.command = Command(command.source, command.out, command.recipe)

    def _announce(self, commands: Sequence[Command]) -> None:
        states = {self.source.state(command.recipe) for command in commands}
        self.reader.allow(states, any(command.prune or command.overwrite for command in commands))

    def _read_until(self, has_ended: Callable[[], bool]) -> None:
        """Read for about a seventh of the time, which leaves the jobs most of a core."""
        next_look = start = time.monotonic()
        while not has_ended():
            if (now := time.monotonic()) > start + _HUNG_SECONDS:
                raise Violation("a job does not end")
            if now > next_look:
                self.reader.look()
                next_look = time.monotonic() + 6 * (time.monotonic() - now)
            time.sleep(0.002)

    def _check_files(self) -> None:
        out = self.command.out
        storage = file_system(out)
        index = safetensors.numpy.load(storage.cat_file(f"{out}/index.safetensors"))
        spans = pairwise(index["shard_name_offsets"])
        names = (index["shard_name_bytes"][start:stop].tobytes().decode() for start, stop in spans)
        wanted = {f"shards/{name}.safetensors" for name in names}
        files = {path.partition("/out/")[2] for path in storage.find(out)}
        found = {name for name in files if name.startswith(("shards/", "pending", "reports/"))}
        if found != wanted:
            raise Violation(f"after a rerun, these are stray or missing: {sorted(found ^ wanted)}")
