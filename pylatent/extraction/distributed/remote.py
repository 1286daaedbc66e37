"""The scheduler's handle on a worker elsewhere. It never waits for that worker."""

import pickle
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol

import cloudpickle

from ...datasets import Input
from ..encoders import DeviceSpec
from ..plan import Unit


class Channel(Protocol):
    """A connection to a process that runs `worker.serve`.

    Once that process has ended, sending and receiving raise ConnectionError.
    """

    def send(self, data: bytes) -> None:
        """Send one message."""

    def receive(self) -> bytes:
        """Wait for one message."""

    def close(self) -> None:
        """End the process."""


class WorkerSlot(NamedTuple):
    """A device, and how to start a worker on it. It has one worker at a time."""

    name: str
    device: DeviceSpec
    connect: Callable[[], Channel]


Events = SimpleQueue[tuple["RemoteWorker", str, tuple[Any, ...]]]


class RemoteWorker:
    """Sends units to a worker, and puts what it reports among `events`."""

    def __init__(
        self, slot: WorkerSlot, job: bytes, max_batch: int, events: Events, deaths: int
    ) -> None:
        self.slot = slot
        self.deaths = deaths  # in this slot, since a unit was last finished there
        self.is_ready = False
        self.held: list[int] = []
        self.heard = time.monotonic()
        self._channel = slot.connect()
        self._last_input: Input | None = None
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._outbox.put(job)
        self._outbox.put(pickle.dumps((slot.device, max_batch)))
        self._threads = [
            threading.Thread(target=self._send, daemon=True),
            threading.Thread(target=self._receive, args=[events], daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def give(self, number: int, unit: Unit) -> None:
        """Send it a unit."""
        if not self.held:
            self.heard = time.monotonic()
        self.held.append(number)
        # The worker keeps its last input, which may be open or be a large array.
        first = unit[0]._replace(input=None) if unit[0].input is self._last_input else unit[0]  # type: ignore[arg-type]
        self._last_input = unit[-1].input
        self._outbox.put(cloudpickle.dumps((number, [first, *unit[1:]])))

    def close(self) -> None:
        """End the worker."""
        self._outbox.put(None)
        self._channel.close()
        for thread in self._threads:
            thread.join(timeout=10)

    def _send(self) -> None:
        try:
            for data in iter(self._outbox.get, None):
                self._channel.send(data)
        except ConnectionError:
            pass  # the receiving side reports it

    def _receive(self, events: Events) -> None:
        try:
            while True:
                name, arguments = pickle.loads(self._channel.receive())
                events.put((self, name, arguments))
        except ConnectionError as error:
            events.put((self, "died", (str(error),)))
