"""Running the check's steps against a deadline, and saving each result as it comes.

Each step has a process of its own, so a hang, a crash or a broken CUDA context ends with it.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from pylatent.errors import cause

from ..harness.record import Section, Step, save
from .cases import Case
from .checks import Check

CHECK_SECONDS = 240
_WORTH_STARTING = 10  # seconds

# The server imports torch once for all steps. It never starts CUDA, which no fork survives.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload([__name__])


def run_check(
    checks: Mapping[str, Check],
    cases: Sequence[Case],
    device: torch.device,
    section: Section,
    out: Path,
    seconds: float,
) -> bool:
    """Run the checks side by side, then each case alone. Return whether no check failed."""
    deadline = time.monotonic() + seconds
    names = *checks, *(case.name for case in cases)
    steps = {name: Step(outcome="not run", seconds=0, note="Time ran out.") for name in names}
    section["steps"] = steps

    def record(name: str, step: Step) -> None:
        steps[name] = step
        save({"gpu": section}, out)
        print(f"gpu-check: {name}: {step['outcome']}, {step['seconds']} s. {step['note']}")

    save({"gpu": section}, out)
    for name, step, answer in _side_by_side(checks, min(CHECK_SECONDS, seconds)):
        if answer:
            step["outcome"], step["note"] = answer
        record(name, step)
    for case in cases:
        if (left := deadline - time.monotonic()) < _WORTH_STARTING:
            break
        call = {case.name: partial(case, device)}
        for name, step, tables in _side_by_side(call, min(case.seconds, left)):
            for key, table in (tables or {}).items():
                section["tables"].setdefault(key, {}).update(table)
            record(name, step)
    return all(steps[name]["outcome"] in ("passed", "not run") for name in checks)


def _side_by_side(
    calls: Mapping[str, Callable[[], Any]], seconds: float
) -> Iterator[tuple[str, Step, Any]]:
    """Yield each call's name, step and result as it ends. The result is None unless it is done."""
    start, running = time.monotonic(), []
    try:
        running += [_Process(name, call) for name, call in calls.items()]
        while running:
            ready = wait([x.answers for x in running], start + seconds - time.monotonic())
            process = next((x for x in running if x.answers in ready), running[0])
            step = Step(outcome="timed out", seconds=round(time.monotonic() - start), note="")
            result = None
            if ready:
                step["outcome"], step["note"], result = process.answer()
            running.remove(process)
            process.end()
            yield process.name, step, result
    finally:
        for process in running:
            process.end()


class _Process:
    """A call that runs in a process group of its own. Its output is printed once it has ended."""

    def __init__(self, name: str, call: Callable[[], Any]) -> None:
        self.name, self._folder = name, tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "log")
        self._log.touch()
        self.answers, theirs = _PROCESSES.Pipe(duplex=False)
        self._process = _PROCESSES.Process(target=_serve, args=(call, self._log, theirs))
        with theirs:
            self._process.start()

    def answer(self) -> Any:
        try:
            return self.answers.recv()
        except EOFError:
            self._process.join()
            return "error", f"Its process ended with status {self._process.exitcode}.", None

    def end(self) -> None:
        """End it and all that it started, so that the next step has the card to itself."""
        assert self._process.pid
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()  # in case it has no group yet
        self._process.join()
        self.answers.close()
        print(self._log.read_text(errors="replace"), end="")
        self._folder.cleanup()


def _serve(call: Callable[[], Any], log: Path, answers: Connection) -> None:
    os.setpgid(0, 0)
    tempfile.tempdir = str(log.parent)  # so that its files are removed even if it is killed
    with log.open("ab") as file:
        for stream in sys.stdout, sys.stderr:
            os.dup2(file.fileno(), stream.fileno())
    try:
        answer = "done", "", call()
    except Exception as error:  # whatever a step raises is its result
        traceback.print_exc()
        answer = "error", f"{type(error).__name__}: {cause(error)}", None
    sys.stdout.flush()
    answers.send(answer)
