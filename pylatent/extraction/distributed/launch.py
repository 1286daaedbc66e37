"""Where a job's units run: in this process, in one process a device, or on Ray."""

from ..encoder import Place
from ..job import Job
from ..pipeline import Listener, UnitQueue, store_units
from ..plan import Task, pack
from .processes import local_seats
from .ray_actors import ray_seats
from .scheduler import run_on_workers


def launch(job: Job, tasks: list[Task], listener: Listener) -> None:
    settings, units = job.settings, list(pack(tasks, job))
    if not units:
        return
    largest = max(sum(task.stop - task.start for task in unit) for unit in units)
    frames = max(largest, 1) * job.frames_per_row
    if settings.ray:
        seats = ray_seats(settings.devices[0], job.folder)
        run_on_workers(job, units, frames, seats[: len(units)], listener)
    elif len(settings.devices) > 1:
        seats = local_seats(settings.devices[: len(units)], settings.threads)
        run_on_workers(job, units, frames, seats, listener)
    else:
        queue = UnitQueue()
        for item in (*enumerate(units), None):
            queue.put(item)
        store_units(job, Place(settings.devices[0], settings.threads), frames, queue, listener)
