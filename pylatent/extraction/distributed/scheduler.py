"""Dispatching units to several workers, any of which may be slow, hang or die."""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty
from typing import Any

import cloudpickle

from ...common.interrupts import STORING_SECONDS
from ...common.messages import log
from ...common.rows import Kind
from ...datasets.gather import row_error
from ...errors import PylatentError, cause
from ..job import Failure, Job, UnitResult
from ..pipeline import POLL_SECONDS, Listener
from ..plan import Rest, Task, Unit
from .worker import Events, RemoteWorker, WorkerSlot

# After this much silence from a worker, idle ones do its units too. The first result counts.
STALL_SECONDS = 10.0
# After this much, it is taken for dead.
SILENCE_SECONDS = 1200.0
_START_SECONDS, _COMPILE_SECONDS = 60.0, 600.0
# How often the smallest unit must kill a worker that holds nothing else, to be blamed for it.
_KILLS = 2
# Enough for halving to find the one row of a unit that kills workers.
_DEATHS_IN_A_ROW = 20


def run_on_workers(
    job: Job,
    units: Sequence[Unit],
    most_rows: int,
    slots: Sequence[WorkerSlot],
    listener: Listener,
    stop: threading.Event,
) -> None:
    """Start workers in as many slots as there are units, and run them to the end or to `stop`."""
    try:
        pickled = cloudpickle.dumps(job)
    except Exception as error:
        raise PylatentError(
            f"the model cannot be sent to other processes ({cause(error)}). Use one device."
        ) from error
    scheduler = _Scheduler(pickled, units, most_rows, listener, slots[len(units) :])
    try:
        for slot in slots[: len(units)]:
            scheduler.start(slot)
        scheduler.run(_COMPILE_SECONDS if job.settings.compile else _START_SECONDS, stop)
        if stop.is_set():
            scheduler.stop_workers()
            listener.stopped()
    finally:
        for worker in scheduler.workers:
            worker.close()


class _Scheduler:
    """Shrinks each unit as its shards arrive.

    Two workers with one unit may cut it at different rows. So a shard counts only if its worker
    began it where the unit now begins, and the shards that count never overlap.
    """

    def __init__(
        self,
        job: bytes,
        units: Sequence[Unit],
        most_rows: int,
        listener: Listener,
        spare_slots: Sequence[WorkerSlot],
    ) -> None:
        self._spare_slots = deque(spare_slots)
        self._job, self._most_rows, self._listener = job, most_rows, listener
        self._unfinished = dict(enumerate(units))
        self._numbers = itertools.count(len(units))
        self._waiting = deque(self._unfinished)
        # Units that a worker held when it died run alone. This counts the deaths that they caused.
        self._suspects: dict[int, int] = {}
        self._events = Events()
        self.workers: list[RemoteWorker] = []

    def start(self, slot: WorkerSlot, deaths: int = 0) -> None:
        self.workers.append(RemoteWorker(slot, self._job, self._most_rows, self._events, deaths))

    def run(self, start_seconds: float, stop: threading.Event) -> None:
        warn_at = time.monotonic() + start_seconds
        while self._unfinished and not stop.is_set():
            if time.monotonic() > warn_at:
                warn_at = math.inf
                for late in (worker for worker in self.workers if not worker.is_ready):
                    log.warning("%s: has not started yet. Is it busy?", late.slot.name)
            self._dispatch()
            try:
                worker, name, arguments = self._events.get(timeout=POLL_SECONDS)
            except Empty:
                pass
            else:
                if worker in self.workers:
                    worker.heard = time.monotonic()
                    self._handle(worker, name, arguments)
            for worker in self._silent_for(SILENCE_SECONDS) if self._events.empty() else ():
                self._on_worker_death(worker, f"no sign of life for {SILENCE_SECONDS:.0f} s")

    def stop_workers(self) -> None:
        """Take in the shards of what the workers have encoded, but do not wait long for any."""
        busy = {worker for worker in self.workers if worker.held}
        for worker in busy:
            worker.stop()
        deadline = time.monotonic() + STORING_SECONDS
        with suppress(Empty):
            while busy:
                worker, name, arguments = self._events.get(
                    timeout=max(deadline - time.monotonic(), 0)
                )
                if worker in busy and name in ("stopped", "died"):
                    busy.remove(worker)
                elif worker in busy:
                    self._handle(worker, name, arguments)

    def _handle(self, worker: RemoteWorker, name: str, arguments: tuple[Any, ...]) -> None:
        if name == "ready":
            worker.is_ready = True
            device, checked = arguments
            self._listener.ready(device._replace(name=worker.slot.name), checked)
        elif name == "advanced":
            self._listener.advanced(*arguments)
        elif name == "counted":
            self._on_count(worker, *arguments)
        elif name == "done":
            self._on_shard(worker, *arguments)
        elif name == "stopped":
            self._on_worker_death(worker, "it was told to stop")
        elif name == "died":
            self._on_worker_death(worker, *arguments)
        elif worker.is_ready:  # a full disk, say, which the others would meet too
            raise PylatentError(*arguments)
        else:
            self._remove(worker)
            self._disable_slot(*arguments)

    def _on_count(self, worker: RemoteWorker, number: int, later: int, rows: int) -> None:
        """Note a task's rows, so that it can be cut and halved."""
        unit = worker.held[number]
        if not (task := unit[-1 - later]).is_counted:
            unit[-1 - later] = task._replace(stop=rows)
            if number in self._current(worker):
                self._listener.counted(number, later, rows)

    def _on_shard(
        self, worker: RemoteWorker, rest: Rest, result: UnitResult, seconds: dict[str, float]
    ) -> None:
        number, worker.deaths = rest.unit, 0
        counts = number in self._current(worker)
        left = rest.of(worker.held[number])
        for units in (worker.held, self._unfinished) if counts else (worker.held,):
            if left:
                units[number] = left
            else:
                del units[number]
        if counts:
            self._listener.done(rest, result, seconds)

    def _current(self, worker: RemoteWorker) -> list[int]:
        """Return those of a worker's units in which no other worker has overtaken it."""
        return [n for n, unit in worker.held.items() if self._unfinished.get(n) is unit]

    def _silent_for(self, seconds: float) -> list[RemoteWorker]:
        due = [worker for worker in self.workers if worker.held or not worker.is_ready]
        return [worker for worker in due if time.monotonic() - worker.heard > seconds]

    def _dispatch(self) -> None:
        ready = sorted((w for w in self.workers if w.is_ready), key=lambda w: len(w.held))
        for worker in ready * 2:
            while self._waiting and self._waiting[0] not in self._unfinished:
                self._waiting.popleft()
            if not self._waiting:
                if not worker.held and (stalled := self._stalled_units()):
                    worker.give(stalled[0], self._unfinished[stalled[0]])
            elif not worker.held or self._may_queue_behind(worker):
                number = self._waiting.popleft()
                worker.give(number, self._unfinished[number])

    def _may_queue_behind(self, worker: RemoteWorker) -> bool:
        """A second unit keeps a device busy, but the last ones go to whoever is free first."""
        return (
            len(worker.held) == 1
            and len(self._waiting) >= len(self.workers)
            and self._waiting[0] not in worker.held
            and self._suspects.keys().isdisjoint([*worker.held, self._waiting[0]])
        )

    def _stalled_units(self) -> list[int]:
        stalled = self._silent_for(STALL_SECONDS)
        elsewhere = {n for w in self.workers if w not in stalled for n in self._current(w)}
        return [n for worker in stalled for n in self._current(worker) if n not in elsewhere]

    def _on_worker_death(self, worker: RemoteWorker, reason: str) -> None:
        self._remove(worker)
        name = worker.slot.name
        for number in reversed(self._current(worker)):
            self._blame(number, len(worker.held) == 1, reason)
        # A worker that dies before its first unit says nothing about any unit.
        deaths = worker.deaths + (1 if worker.is_ready else _DEATHS_IN_A_ROW // 2)
        if deaths >= _DEATHS_IN_A_ROW:
            self._disable_slot(f"{name}: its workers keep dying ({reason}). Use other `devices`.")
        elif self._unfinished:
            log.warning("%s: a worker died (%s). Its units will be done again.", name, reason)
            self.start(worker.slot, deaths)

    def _blame(self, number: int, held_alone: bool, reason: str) -> None:
        """Halve a unit that kills workers, so that as little as possible is given up."""
        is_cause = held_alone and number in self._suspects
        self._suspects[number] = self._suspects.get(number, 0) + is_cause
        unit = self._unfinished[number]
        if is_cause and (halves := _halves(unit)):
            del self._unfinished[number]
            for half in reversed(halves):
                number = next(self._numbers)
                self._unfinished[number], self._suspects[number] = half, 0
                self._waiting.appendleft(number)
        elif self._suspects[number] < _KILLS:
            if number not in self._waiting:
                self._waiting.appendleft(number)
        else:
            del self._unfinished[number]
            failure = _failure_of_killer(unit[0], reason)
            self._listener.done(Rest(number, 0), UnitResult({}, [failure], 0), {})

    def _remove(self, worker: RemoteWorker) -> None:
        self.workers.remove(worker)
        worker.close()

    def _disable_slot(self, message: str) -> None:
        if self._spare_slots and self._unfinished:
            self.start(self._spare_slots.popleft())
        if not self.workers and self._unfinished:
            raise PylatentError(message)
        log.warning("%s The other devices go on.", message)


def _failure_of_killer(task: Task, reason: str) -> Failure:
    source = task.input
    problem = (
        f"keeps killing workers ({reason}). "
        "Move it out of the source, or try a smaller `batch_size`."
    )
    if source.kind != Kind.EPISODE and task.rows:
        with suppress(PylatentError):  # naming the row opens the input
            return Failure.of(source, row_error(source, task.start, problem), task.start)
    return Failure.of(source, source.file.error(problem))


def _halves(unit: Unit) -> list[Unit]:
    if len(unit) > 1:
        return [unit[: len(unit) // 2], unit[len(unit) // 2 :]]
    (task,) = unit
    if task.input.kind == Kind.EPISODE or task.rows < 2:
        return []
    middle = (task.start + task.stop) // 2
    return [[task._replace(stop=middle)], [task._replace(start=middle)]]
