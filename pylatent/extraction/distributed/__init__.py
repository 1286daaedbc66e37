"""Where a job's units run: in this process, in one process a device, or on Ray."""

from ..encoders import DeviceSpec
from ..job import Job
from ..pipeline import Listener, UnitQueue, store_units
from ..plan import Task, pack_units
from .processes import local_slots
from .ray_actors import ray_slots
from .scheduler import run_on_workers


def launch(job: Job, tasks: list[Task], listener: Listener) -> None:
    """Encode and store `tasks`, and return when each has a result."""
    settings, units = job.settings, list(pack_units(tasks, job))
    if not units:
        return
    largest = max(sum(task.rows for task in unit) for unit in units)
    max_batch = max(largest, 1) * job.frames_per_row
    if settings.ray:
        slots = ray_slots(settings.devices[0], job.folder)
        run_on_workers(job, units, max_batch, slots[: len(units)], listener)
    elif len(settings.devices) > 1:
        slots = local_slots(settings.devices[: len(units)], settings.threads)
        run_on_workers(job, units, max_batch, slots, listener)
    else:
        queue = UnitQueue()
        for item in (*enumerate(units), None):
            queue.put(item)
        store_units(
            job, DeviceSpec(settings.devices[0], settings.threads), max_batch, queue, listener
        )
