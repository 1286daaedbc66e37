"""Both ends of a worker: the scheduler's handle, which never waits, and the worker's loop."""

import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import cloudpickle
import torch

from ...datasets import Input
from ...errors import PylatentError, cause
from ..encoders import DeviceFailed, DeviceSpec
from ..pipeline import UnitQueue, store_units
from ..plan import Unit

T = TypeVar("T")

_CALL_SECONDS = 300.0


class Channel(Protocol):
    """A connection to a process that runs `serve`.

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
        self, slot: WorkerSlot, job: bytes, most_rows: int, events: Events, deaths: int
    ) -> None:
        self.slot = slot
        self.deaths = deaths  # in this slot, since a unit was last finished there
        self.is_ready = False
        self.held: dict[int, Unit] = {}  # what it has left of each
        self.heard = time.monotonic()
        self._channel = slot.connect()
        self._last_input: Input | None = None
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._outbox.put(job)
        self._outbox.put(pickle.dumps((slot.device, most_rows)))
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
        self.held[number] = unit
        # The worker keeps its last input, which may be open or be a large array.
        first = unit[0]._replace(input=None) if unit[0].input is self._last_input else unit[0]  # type: ignore[arg-type]
        self._last_input = unit[-1].input
        try:
            self._outbox.put(cloudpickle.dumps((number, [first, *unit[1:]])))
        except Exception as error:  # a user's dataset may hold an open file or a lock
            raise PylatentError(
                f"the source cannot be sent to other processes ({cause(error)}). Use one device."
            ) from error

    def stop(self) -> None:
        """Tell it to store what it has encoded, and to do no more."""
        self._outbox.put(pickle.dumps(None))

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


def call_on(slot: WorkerSlot, function: Callable[[str], T]) -> T:
    """Call a function with a device's name, in a worker there that ends afterwards."""
    events = Events()
    worker = RemoteWorker(slot, cloudpickle.dumps(function), 0, events, 0)
    try:
        name = "advanced"
        while name == "advanced":  # a heartbeat
            _, name, (value,) = events.get(timeout=_CALL_SECONDS)
    except Empty:
        raise TimeoutError(f"{slot.name} does not answer") from None
    finally:
        worker.close()
    if name != "returned":
        raise RuntimeError(value)
    return cast(T, value)


def stop_on_signals() -> threading.Event:
    """Return an event that SIGINT and SIGTERM set, since Slurm sends them to workers too."""
    stop = threading.Event()
    with suppress(ValueError):  # only the main thread can have handlers
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, lambda *_: stop.set())
    return stop


_HEARTBEAT_SECONDS = 4.0
_BUSY = 0.02  # the share of a core below which a worker counts as stuck


class _Messenger:
    """A listener in another process."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send, self._sending = send, threading.Lock()

    def __getattr__(self, name: str) -> Callable[..., None]:
        def tell(*arguments: Any) -> None:
            with self._sending:
                self._send(pickle.dumps((name, arguments)))

        return tell


def serve(
    receive: Callable[[], bytes], send: Callable[[bytes], None], stop: threading.Event
) -> None:
    """Do the units that a `RemoteWorker` sends, until `stop` or an error; or `call_on`'s call."""
    messenger, units, ended = _Messenger(send), UnitQueue(), threading.Event()

    def take_units() -> None:
        previous = None
        try:
            while message := pickle.loads(receive()):
                number, unit = message
                if unit[0].input is None:
                    unit[0] = unit[0]._replace(input=previous)
                previous = unit[-1].input
                units.put((number, unit))
        finally:
            stop.set()

    def reporting_errors(function: Callable[[], None]) -> None:
        try:
            function()
        except DeviceFailed as error:
            messenger.died(str(error))
        except PylatentError as error:
            messenger.refused(str(error))
        except Exception as error:
            messenger.died(" ".join(traceback.format_exception_only(error)[0].split())[:300])

    def send_heartbeats() -> None:
        """Hashing a huge file, say, encodes nothing for a long time."""
        before = time.process_time()
        while not ended.wait(_HEARTBEAT_SECONDS):
            if time.process_time() - before > _HEARTBEAT_SECONDS * _BUSY:
                messenger.advanced(0)
            before = time.process_time()

    def run() -> None:
        job, (device, most_rows) = pickle.loads(receive()), pickle.loads(receive())
        torch.set_num_threads(device.threads)
        if callable(job):
            messenger.returned(job(device.name))
            return
        threading.Thread(target=reporting_errors, args=[take_units], daemon=True).start()
        store_units(job, device, most_rows, units, messenger, stop)

    threading.Thread(target=send_heartbeats, daemon=True).start()
    reporting_errors(run)
    ended.set()
