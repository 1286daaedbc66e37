"""Where a job's units run: in this process, in one process a device, or on Ray."""

from collections.abc import Callable
from pathlib import Path

from ...common.rows import Arrays
from ...models.inference.reference import GpuCaller
from ..encoders import DeviceSpec
from ..job import Job
from ..pipeline import Listener, UnitQueue, store_units
from ..plan import Task, pack_units
from ..settings import Settings
from .processes import local_slots
from .ray_actors import ray_slots
from .scheduler import run_on_workers
from .worker import WorkerSlot, call_on


def launch(job: Job, tasks: list[Task], listener: Listener) -> None:
    """Encode and store `tasks`, and return when each has a result."""
    settings, units = job.settings, list(pack_units(tasks, job))
    if not units:
        return
    largest = max(sum(task.rows for task in unit) for unit in units)
    max_batch = max(largest, 1) * job.frames_per_row
    if slots := _slots(settings, job.destination.folder):
        run_on_workers(job, units, max_batch, slots, listener)
    else:
        queue = UnitQueue()
        for item in (*enumerate(units), None):
            queue.put(item)
        store_units(
            job, DeviceSpec(settings.devices[0], settings.threads), max_batch, queue, listener
        )


def gpu_caller(settings: Settings, folder: Path) -> GpuCaller | None:
    """Return a way to run a function on the job's first GPU, if it has one.

    Where workers encode, so does one for this: a card may take only one process at a time.
    """
    gpus = tuple(name for name in settings.devices if name != "cpu")

    def call(function: Callable[[str], Arrays]) -> Arrays:
        slots = [slot for slot in _slots(settings, folder) if slot.device.name != "cpu"]
        return call_on(slots[0], function) if slots else function(gpus[0])

    return call if gpus else None


def _slots(settings: Settings, folder: Path) -> list[WorkerSlot]:
    """Return where workers run. One local device has none, since this process drives it."""
    if settings.ray:
        return ray_slots(settings.devices[0], folder)
    return local_slots(settings.devices, settings.threads) if len(settings.devices) > 1 else []
