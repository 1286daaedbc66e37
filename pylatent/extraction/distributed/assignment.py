"""Making the units that devices are sent, without opening the inputs that are slow to count."""

from collections.abc import Iterator
from itertools import groupby

from ...common.threads import parallel_map
from ..plan import UNIT_EPISODES, Task, Unit, pack_units

# An input is split among workers if it is more than this much of one worker's part of the bytes.
# The bar is higher for a remote one, since each of those workers downloads it.
_LARGE, _LARGE_REMOTE = 0.3, 1.5
# Less than this is not worth a shard of its own, unless a worker would otherwise be idle.
_FEWEST_BYTES = 256 << 20


def assign_units(tasks: list[Task], most: int, workers: int) -> list[Unit]:
    """Return the units, in order.

    A unit of deferred tasks may have any number of rows. Its device counts them as it goes, and
    cuts them into shards of at most `most`, which is also the limit of any other unit.
    """
    if not (total := sum(_bytes(task) for task in tasks if task.is_deferred)):
        return pack_units(tasks, most)
    if workers == 1:
        return [tasks]

    def is_large(task: Task) -> bool:
        limit = _LARGE_REMOTE if task.input.file.is_remote else _LARGE
        return _bytes(task) > limit * total / workers

    large = [n for n, task in enumerate(tasks) if task.is_deferred and is_large(task)]
    tasks, opened = list(tasks), set[int]()
    counts = parallel_map(Task.counted, [tasks[number] for number in large])
    for number, (task, error) in zip(large, counts, strict=True):
        if not error:  # or else its device will fail too, and say why
            tasks[number] = task
            opened.add(number)
    units: list[Unit] = []
    for waits, run in groupby(enumerate(tasks), lambda x: x[1].is_deferred and x[0] not in opened):
        some = [task for _, task in run]
        units += _groups(some, workers) if waits else pack_units(some, most)
    return units


def _groups(tasks: list[Task], workers: int) -> Iterator[Unit]:
    """Yield large groups first, to fill shards, and then small ones, so all workers end at once."""
    left = sum(map(_bytes, tasks))
    fewest = min(_FEWEST_BYTES, left // (4 * workers))
    group, size = Unit(), 0
    for task in tasks:
        group.append(task)
        size += _bytes(task)
        if size >= max(left // (4 * workers), fewest) or len(group) == UNIT_EPISODES:
            yield group
            group, size, left = [], 0, left - size
    if group:
        yield group


def _bytes(task: Task) -> int:
    return max(task.stamp.size if task.stamp else 0, 1)
