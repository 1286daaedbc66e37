"""Dealing units to several workers, any of which may be slow, hang or die."""

import itertools
import math
import time
from collections import deque
from collections.abc import Sequence
from queue import Empty
from typing import Any

import cloudpickle

from ...common.messages import log
from ...errors import PylatentError, cause
from ..job import Failure, Job, Outcome
from ..pipeline import Listener
from ..plan import Unit
from .remote import Events, RemoteWorker, Seat

# After this much silence from a worker, idle ones do its units too. The first result counts.
STALL_SECONDS = 10.0
# After this much, it is taken for dead.
SILENCE_SECONDS = 1200.0
_START_SECONDS = 60.0
# How often the smallest unit must kill a worker that holds nothing else, to be blamed for it.
_KILLS = 2
# Enough for halving to find the one guilty row in a unit.
_DEATHS_IN_A_ROW = 20


def run_on_workers(
    job: Job, units: Sequence[Unit], frames: int, seats: Sequence[Seat], listener: Listener
) -> None:
    try:
        pickled = cloudpickle.dumps(job)
    except Exception as error:
        raise PylatentError(
            f"the model cannot be sent to other processes ({cause(error)}). Use one device."
        ) from error
    scheduler = _Scheduler(pickled, units, frames, listener)
    try:
        for seat in seats:
            scheduler.start(seat)
        scheduler.run()
    finally:
        for worker in scheduler.workers:
            worker.close()


class _Scheduler:
    def __init__(self, job: bytes, units: Sequence[Unit], frames: int, listener: Listener) -> None:
        self._job, self._frames, self._listener = job, frames, listener
        self._unfinished = dict(enumerate(units))
        self._numbers = itertools.count(len(units))
        self._waiting = deque(self._unfinished)
        # Units that a worker held when it died run alone. This counts the deaths that they caused.
        self._suspects: dict[int, int] = {}
        self._events = Events()
        self.workers: list[RemoteWorker] = []

    def start(self, seat: Seat, deaths: int = 0) -> None:
        self.workers.append(RemoteWorker(seat, self._job, self._frames, self._events, deaths))

    def run(self) -> None:
        warn_at = time.monotonic() + _START_SECONDS
        while self._unfinished:
            if time.monotonic() > warn_at:
                warn_at = math.inf
                for late in (worker for worker in self.workers if not worker.is_ready):
                    log.warning("%s: has not started yet. Is it busy?", late.seat.name)
            self._deal()
            try:
                worker, name, arguments = self._events.get(timeout=0.5)
            except Empty:
                pass
            else:
                if worker in self.workers:
                    worker.heard = time.monotonic()
                    self._handle(worker, name, arguments)
            for worker in self._silent_for(SILENCE_SECONDS) if self._events.empty() else ():
                self._bury(worker, f"no sign of life for {SILENCE_SECONDS:.0f} s")

    def _handle(self, worker: RemoteWorker, name: str, arguments: tuple[Any, ...]) -> None:
        if name == "ready":
            worker.is_ready = True
            self._listener.ready(*arguments)
        elif name == "advanced":
            self._listener.advanced(*arguments)
        elif name == "done":
            worker.held.remove(arguments[0])
            worker.deaths = 0
            if self._unfinished.pop(arguments[0], None):
                self._listener.done(*arguments)
        elif name == "died":
            self._bury(worker, *arguments)
        elif worker.is_ready:  # a full disk, say, which the others would meet too
            raise PylatentError(*arguments)
        else:
            self._remove(worker)
            self._retire(*arguments)

    def _silent_for(self, seconds: float) -> list[RemoteWorker]:
        due = [worker for worker in self.workers if worker.held or not worker.is_ready]
        return [worker for worker in due if time.monotonic() - worker.heard > seconds]

    def _deal(self) -> None:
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
            and self._suspects.keys().isdisjoint([*worker.held, self._waiting[0]])
        )

    def _stalled_units(self) -> list[int]:
        stalled = self._silent_for(STALL_SECONDS)
        elsewhere = {n for worker in self.workers if worker not in stalled for n in worker.held}
        held = (number for worker in stalled for number in worker.held)
        return [number for number in held if number in self._unfinished and number not in elsewhere]

    def _bury(self, worker: RemoteWorker, reason: str) -> None:
        self._remove(worker)
        name = worker.seat.name
        for number in reversed(worker.held):
            if number in self._unfinished:
                self._blame(number, len(worker.held) == 1, reason)
        # A worker that dies before its first unit says nothing about any unit.
        deaths = worker.deaths + (1 if worker.is_ready else _DEATHS_IN_A_ROW // 2)
        if deaths >= _DEATHS_IN_A_ROW:
            self._retire(f"{name}: its workers keep dying ({reason}). Use other `devices`.")
        elif self._unfinished:
            log.warning("%s: a worker died (%s). Its units will be done again.", name, reason)
            self.start(worker.seat, deaths)

    def _blame(self, number: int, held_alone: bool, reason: str) -> None:
        """Halve a unit that kills workers, so that as little as possible is given up."""
        guilty = held_alone and number in self._suspects
        self._suspects[number] = self._suspects.get(number, 0) + guilty
        unit = self._unfinished[number]
        if guilty and (halves := _halves(unit)):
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
            one, start = unit[0].input, unit[0].start
            row = None if one.is_episode or one.is_single or not one.rows else start
            message = (
                f"{one.file}:{'' if row is None else f' frame {row}'} keeps killing workers "
                f"({reason}). Move it out of the source, or try a smaller `batch_size`."
            )
            self._listener.done(number, Outcome({}, [Failure(one.path, row, message)], 0), {})

    def _remove(self, worker: RemoteWorker) -> None:
        self.workers.remove(worker)
        worker.close()

    def _retire(self, message: str) -> None:
        if not self.workers and self._unfinished:
            raise PylatentError(message)
        log.warning("%s The other devices go on.", message)


def _halves(unit: Unit) -> list[Unit]:
    if len(unit) > 1:
        return [unit[: len(unit) // 2], unit[len(unit) // 2 :]]
    (task,) = unit
    if task.input.is_episode or task.stop - task.start < 2:
        return []
    middle = (task.start + task.stop) // 2
    return [[task._replace(stop=middle)], [task._replace(start=middle)]]
