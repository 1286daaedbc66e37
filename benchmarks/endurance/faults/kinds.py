"""The kinds of fault. Each runs a trial's command, and returns whether the fault did strike."""

from collections.abc import Callable

from ..proxy import Breakage
from .injection import Sabotage
from .jobs import Command, Job
from .reader import Violation
from .trial import Trial

# About as many as a typical job makes. A fault that is drawn beyond its last does not strike.
_DISK_WRITES, _S3_WRITES, _S3_REQUESTS = 40, 20, 70


def kill_at(trial: Trial, write: int) -> bool:
    """Kill the job at one of its writes, renames or deletes."""
    return trial.run([Job(trial.command, Sabotage(kill_at=write))])[0].has_struck


def _some_write(trial: Trial) -> int:
    return trial.draws.randrange(_S3_WRITES if trial.proxy else _DISK_WRITES)


def _kill(trial: Trial) -> bool:
    return kill_at(trial, _some_write(trial))


def _full_disk(trial: Trial) -> bool:
    job = Job(trial.command, Sabotage(full_from=_some_write(trial)))
    return trial.run([job], "No space left")[0].has_struck


def _lost_workers(trial: Trial) -> bool:
    sabotage = Sabotage(kill_at=trial.draws.randrange(2 if trial.proxy else 4))
    job = Job(trial.command._replace(devices="cpu,cpu"), sabotage, loses_workers=True)
    return trial.run([job])[0].has_struck


def _race(trial: Trial, commands: list[Command], kills: bool, error: str | None = None) -> bool:
    draws, pause = trial.draws, 0.1 if trial.proxy else 0.03
    sabotages = [Sabotage(pause_seconds=pause, seed=draws.getrandbits(32)) for _ in commands]
    if kills and draws.random() < 0.4:
        victim = draws.randrange(len(commands))
        sabotages[victim] = sabotages[victim]._replace(kill_at=_some_write(trial))
    if all(process.status for process in trial.run(list(map(Job, commands, sabotages)), error)):
        raise Violation("none of the racing jobs has finished")
    return True


def _racing_ranks(trial: Trial) -> bool:
    ranks = trial.draws.randint(2, 3)
    commands = [trial.command._replace(share=f"{rank}/{ranks}") for rank in range(ranks)]
    return _race(trial, commands, kills=True)


def _racing_jobs(trial: Trial) -> bool:
    return _race(trial, [trial.command] * trial.draws.randint(2, 3), kills=True)


def _racing_recipes(trial: Trial) -> bool:
    """The rival overwrites, unless it may be the first. The winner's recipe is the trial's now."""
    is_new = len(trial.history) == 1
    rival = trial.command._replace(recipe=trial.new_recipe(), overwrite=not is_new)
    _race(trial, [trial.command, rival], kills=False, error="was made with")
    if state := trial.reader.newest():
        trial.command = trial.command._replace(recipe=state[0].recipe)
    return True


def _broken_requests(trial: Trial, breakage: Breakage, count: int, gives_up: bool = False) -> bool:
    assert trial.proxy
    controls = trial.proxy.controls
    most = _S3_WRITES // 2 if breakage == Breakage.LOST_RESPONSE else _S3_REQUESTS
    controls.breakage, controls.spared = breakage, trial.draws.randrange(most)
    controls.left_to_break, controls.broken = count, 0
    trial.history.append(f"{breakage.name} for {count} requests after {controls.spared}")
    # With `prune`, a job that took an outage for a removal would drop rows.
    job = Job(trial.command._replace(prune=trial.command.prune or gives_up), gives_up=gives_up)
    try:
        trial.run([job], "" if gives_up else None)
    finally:
        controls.left_to_break = 0
    return bool(controls.broken)


def _passing(breakage: Breakage) -> Callable[[Trial], bool]:
    return lambda trial: _broken_requests(trial, breakage, trial.draws.randint(1, 3))


def _outage(trial: Trial) -> bool:
    """It outlasts the job's patience, for some requests or for all that are left."""
    breakage = trial.draws.choice([Breakage.ERROR, Breakage.CUT, Breakage.LOST_RESPONSE])
    return _broken_requests(trial, breakage, trial.draws.choice([1, 3, 10**6]), gives_up=True)


_ANYWHERE = {
    "kill": _kill,
    "lost workers": _lost_workers,
    "racing ranks": _racing_ranks,
    "racing jobs": _racing_jobs,
    "racing recipes": _racing_recipes,
}
ON_DISK: dict[str, Callable[[Trial], bool]] = _ANYWHERE | {"full disk": _full_disk}
ON_S3: dict[str, Callable[[Trial], bool]] = _ANYWHERE | {
    "server errors": _passing(Breakage.ERROR),
    "dropped connections": _passing(Breakage.CUT),
    "lost responses": _passing(Breakage.LOST_RESPONSE),
    "outage": _outage,
}
