"""Workers as processes on this machine.

Not multiprocessing's spawn, which would run the user's script again in each of them.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection
from queue import SimpleQueue

from ...common.interrupts import exit_now
from ...models.inference.precision import own_tf32_switches
from ..encoders import DeviceSpec
from .worker import WorkerSlot, serve, stop_on_signals

_WORKER = "from pylatent.extraction.distributed.processes import main; main()"


def local_slots(devices: Sequence[str], threads: int) -> list[WorkerSlot]:
    """Return a slot for each device, with an equal share of the threads."""
    each = max(threads // len(devices), 1)
    return [WorkerSlot(device, DeviceSpec(device, each), _Process) for device in devices]


class _Process:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _WORKER, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the parent, which then stops its workers
            )
        ours.setblocking(True)
        self._connection = Connection(ours.detach())

    def send(self, data: bytes) -> None:
        self._connection.send_bytes(data)

    def receive(self) -> bytes:
        try:
            return self._connection.recv_bytes()
        except (EOFError, OSError) as error:
            status = self._process.wait()
            reason = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise ConnectionError(reason) from error

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def main() -> None:
    """Run a worker process, whose argument is its socket's descriptor."""
    os.set_inheritable(int(sys.argv[1]), False)
    connection, inbox = Connection(int(sys.argv[1])), SimpleQueue[bytes]()

    def listen_until_the_parent_is_gone() -> None:
        try:
            while True:
                inbox.put(connection.recv_bytes())
        finally:
            exit_now(1)

    threading.Thread(target=listen_until_the_parent_is_gone, daemon=True).start()
    own_tf32_switches()
    try:
        serve(inbox.get, connection.send_bytes, stop_on_signals())
    finally:
        exit_now(1)
