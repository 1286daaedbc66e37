"""Where a job's units run: in this process, in one process a device, or on Ray."""

import threading
from collections.abc import Callable

from ...common.rows import Arrays
from ...io.locations import Location
from ...models.inference.reference import GpuCaller
from ..encoders import DeviceSpec
from ..job import Job
from ..options.settings import Settings
from ..pipeline import Listener, UnitQueue, store_units
from ..plan import Task, unit_rows
from .assignment import assign_units
from .processes import local_slots
from .ray_actors import ray_slots
from .scheduler import run_on_workers
from .worker import WorkerSlot, call_on


def launch(job: Job, tasks: list[Task], listener: Listener, stop: threading.Event) -> None:
    """Encode and store `tasks`, and return when each has a result or the work has been stopped."""
    if not tasks:
        return
    settings, most = job.settings, unit_rows(job)
    slots = _slots(settings, job.destination.folder)
    units = assign_units(tasks, most, max(len(slots), 1))
    listener.planned(tasks := [task for unit in units for task in unit])
    total_rows = None
    if all(task.is_counted for task in tasks):
        rows = [sum(task.rows for task in unit) for unit in units]
        most, total_rows = min(most, max(1, *rows)), sum(rows)  # a small job needs small batches
    if slots:
        run_on_workers(job, units, most, slots, listener, stop)
    else:
        queue, device = UnitQueue(), DeviceSpec(settings.devices[0], settings.threads)
        for item in (*enumerate(units), None):
            queue.put(item)
        store_units(job, device, most, queue, listener, stop, total_rows)


def gpu_caller(settings: Settings, folder: Location) -> GpuCaller | None:
    """Return a way to run a function on the job's first GPU, if it has one.

    Where workers encode, so does one for this: a card may take only one process at a time.
    """
    gpus = tuple(name for name in settings.devices if name != "cpu")

    def call(function: Callable[[str], Arrays]) -> Arrays:
        slots = [slot for slot in _slots(settings, folder) if slot.device.name != "cpu"]
        return call_on(slots[0], function) if slots else function(gpus[0])

    return call if gpus else None


def _slots(settings: Settings, folder: Location) -> list[WorkerSlot]:
    """Return where workers run. One local device has none, since this process drives it."""
    if settings.ray:
        return ray_slots(settings.devices[0], folder)
    return local_slots(settings.devices, settings.threads) if len(settings.devices) > 1 else []
