"""A worker: one device's pipeline at the far end of a channel."""

import pickle
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

import torch

from ...errors import PylatentError
from ..pipeline import UnitQueue, store_units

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


def serve(receive: Callable[[], bytes], send: Callable[[bytes], None]) -> None:
    """Do the units that a `RemoteWorker` sends. It returns only after reporting an error."""
    messenger, units, ended = _Messenger(send), UnitQueue(), threading.Event()

    def take_units() -> None:
        previous = None
        try:
            while True:
                number, unit = pickle.loads(receive())
                if unit[0].input is None:
                    unit[0] = unit[0]._replace(input=previous)
                previous = unit[-1].input
                units.put((number, unit))
        finally:
            units.put(None)

    def reporting_errors(function: Callable[[], None]) -> None:
        try:
            function()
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
        job, (device, max_batch) = pickle.loads(receive()), pickle.loads(receive())
        threading.Thread(target=reporting_errors, args=[take_units], daemon=True).start()
        torch.set_num_threads(device.threads)
        store_units(job, device, max_batch, units, messenger)

    threading.Thread(target=send_heartbeats, daemon=True).start()
    reporting_errors(run)
    ended.set()
