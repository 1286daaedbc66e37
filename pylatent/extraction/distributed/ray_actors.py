"""Workers as the actors of a Ray cluster whose nodes all reach the source and the store."""

import os
import pickle
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any
from urllib.parse import urlsplit

from ...errors import PylatentError, cause, import_extra
from ...io.locations import Location
from ...models.inference.precision import own_tf32_switches
from ...store.files import LOCK
from ..encoders import DeviceSpec
from ..options.devices import Devices, device_names
from .worker import WorkerSlot, serve, stop_on_signals


@contextmanager
def connected(address: str, devices: Devices | None) -> Iterator[str]:
    """Connect to a cluster, and give the kind of device that the actors will use."""
    ray = import_extra("ray", "ray")
    names = None if devices is None else device_names(devices)
    if names not in (None, ["cpu"], ["cuda"]):
        raise PylatentError("`devices`: Ray places the workers itself. Give cpu, cuda or nothing.")
    with ExitStack() as stack:
        if not ray.is_initialized():
            if address == "local":
                raise PylatentError("`ray='local'`: is not a running cluster. Use `devices` here.")
            try:
                if (url := urlsplit(address if "//" in address else f"//{address}")).port:
                    # Ray itself would retry for many minutes.
                    socket.create_connection((url.hostname, url.port), timeout=10).close()
                with _keeping_sigterm_handler():
                    ray.init(address, logging_level="error")
            except (OSError, ValueError) as error:
                raise PylatentError(
                    f"`ray={address!r}`: no cluster answers ({cause(error)}). "
                    "Give the HOST:PORT that `ray start --head` printed."
                ) from error
            stack.callback(ray.shutdown)
        yield names[0] if names else "cuda" if ray.cluster_resources().get("GPU") else "cpu"


@contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """Ray sets a handler of its own, which prints a stack trace and exits with status 15."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def ray_slots(device: str, folder: Location) -> list[WorkerSlot]:
    """Return a slot for each GPU, with its share of its node's cores; or one for each node."""
    strategies = import_extra("ray.util.scheduling_strategies", "ray")
    slots: list[WorkerSlot] = []
    for node in import_extra("ray", "ray").nodes():
        cores, gpus = (int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
        count = node["Alive"] * (gpus if device == "cuda" else min(cores, 1))
        for _ in range(count):
            spec = DeviceSpec("cuda:0" if device == "cuda" else "cpu", max(cores // count, 1))
            needs = {
                # To ask for all its cores would be to wait for ever if one is in use.
                "num_cpus": int(device == "cpu"),
                "num_gpus": int(device == "cuda"),
                "scheduling_strategy": strategies.NodeAffinitySchedulingStrategy(
                    node["NodeID"], False
                ),
            }
            name = f"Ray actor {len(slots)} on {node['NodeManagerAddress']}"
            slots.append(WorkerSlot(name, spec, partial(_Handle, folder, needs)))
    if not slots:
        raise PylatentError(f"`ray`: the cluster has no node that offers {device}. Add one.")
    return slots


class _Handle:
    def __init__(self, folder: Location, needs: dict[str, Any]) -> None:
        self._ray = import_extra("ray", "ray")
        # A send and a receive may be waiting at once.
        actor = self._ray.remote(max_concurrency=2, **needs)(_Actor)
        self._actor = actor.remote(Path.cwd(), folder)

    def send(self, data: bytes) -> None:
        self._call("put", data)

    def receive(self) -> bytes:
        data: bytes = self._call("get")
        return data

    def close(self) -> None:
        self._ray.kill(self._actor)

    def _call(self, method: str, *arguments: bytes) -> Any:
        try:
            return self._ray.get(getattr(self._actor, method).remote(*arguments))
        except self._ray.exceptions.RayError as error:
            raise ConnectionError(cause(error)) from error


class _Actor:
    def __init__(self, working_folder: Path, store: Location) -> None:
        self._inbox, self._outbox = SimpleQueue[bytes](), SimpleQueue[bytes]()
        own_tf32_switches()
        with suppress(OSError):
            os.chdir(working_folder)  # for a dataset that was opened by a relative path
        if not isinstance(store, Path) or (store / LOCK).exists():
            arguments = self._inbox.get, self._outbox.put, stop_on_signals()
            threading.Thread(target=serve, args=arguments, daemon=True).start()
        else:
            message = (
                f"{store}: is not on {socket.gethostname()}. Use a folder that all nodes share."
            )
            self._outbox.put(pickle.dumps(("refused", (message,))))

    def put(self, data: bytes) -> None:
        self._inbox.put(data)

    def get(self) -> bytes:
        return self._outbox.get()
