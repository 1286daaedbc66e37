"""The race between ways to run a model on a GPU. It changes one thing at a time."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

# Batches grow up to the model's default while they are this quick, and otherwise only while that
# gains: for so many seconds, and until a batch is slow.
_FULL_SECONDS, _GROWTH_SECONDS, _SLOW_SECONDS = 0.2, 3.0, 0.5
# cuDNN's search runs about twenty algorithms for each layer.
_SEARCH_SECONDS = 0.3
# What a change must gain, so that noise does not choose a batch that needs twice the memory.
_GAIN = 1.03


class Candidate(NamedTuple):
    """One way to run a model on a GPU."""

    form: str
    channels_last: bool
    batch_size: int
    search: bool = False  # cuDNN times its algorithms, rather than choosing by rule
    compiled: bool = False
    graph: bool = False

    def __str__(self) -> str:
        layout = "channels_last" if self.channels_last else "channels first"
        extras = {
            "cuDNN search": self.search,
            "torch.compile": self.compiled,
            "CUDA graph": self.graph,
        }
        chosen = [name for name, is_on in extras.items() if is_on]
        return ", ".join([self.form, layout, f"batch of {self.batch_size}", *chosen])

    def halved(self) -> "Candidate":
        """Return it with half the batch."""
        return self._replace(batch_size=self.batch_size // 2)


class Trial(NamedTuple):
    """How a candidate did."""

    candidate: Candidate
    seconds: float = 0.0  # for one batch
    failure: str = ""
    out_of_memory: bool = False

    @property
    def rate(self) -> float:
        """Frames a second."""
        return self.candidate.batch_size / self.seconds

    def to_json(self) -> dict[str, Any]:
        """Return the entry for the manifest."""
        if self.failure:
            return {"encoder": str(self.candidate), "failure": self.failure}
        return {"encoder": str(self.candidate), "frames_per_second": round(self.rate, 2)}


class Choices(NamedTuple):
    """What a race may vary."""

    batch_size: int  # the model's default, or the user's
    largest_batch: int | None  # None if the batch size is the user's
    channels_last: bool  # the layout that is likely to suit the precision
    search: bool
    compiled: bool
    graph: bool


def race(form: str, choices: Choices, run: Callable[[Candidate], Trial]) -> list[Candidate]:
    """Try candidates of one form with `run`. Return those that passed, the best first."""
    ranking = _Ranking(run)
    size = choices.batch_size
    # From a small batch upwards, since the default may take a large model many seconds.
    first = max(size // 16, 1) if choices.largest_batch else size
    for layout in choices.channels_last, not choices.channels_last:
        if not ranking.passed:
            _race_sizes(ranking, Candidate(form, layout, first), choices)
        else:
            ranking.challenge(channels_last=layout)
    if not ranking.passed:
        return []
    if choices.search and ranking.passed[0].seconds < _SEARCH_SECONDS:
        ranking.challenge(search=True)
    if choices.compiled:
        # Only once, since it takes a minute. Its own norms suit either layout. It was asked for.
        layout = choices.channels_last or ranking.passed[0].candidate.channels_last
        works = any(trial.candidate.channels_last == layout for trial in ranking.passed)
        ranking.challenge(0.0, compiled=True, channels_last=layout and works)
    if choices.graph:
        # It wins a tie, since the run has other threads that want the GIL.
        ranking.challenge(1 / _GAIN, graph=True)
    return [trial.candidate for trial in ranking.passed]


class _Ranking:
    def __init__(self, run: Callable[[Candidate], Trial]) -> None:
        self._run = run
        self.passed: list[Trial] = []

    def enter(self, candidate: Candidate, gain: float = _GAIN) -> Trial:
        """Run a candidate, which takes the lead if it is `gain` times as fast as the leader."""
        if not (trial := self._run(candidate)).failure:
            if not self.passed or trial.rate > gain * self.passed[0].rate:
                self.passed.insert(0, trial)
            else:
                self.passed[1:] = sorted([*self.passed[1:], trial], key=lambda x: -x.rate)
        return trial

    def challenge(self, gain: float = _GAIN, **changes: Any) -> None:
        """Run the leader with some changes."""
        self.enter(self.passed[0].candidate._replace(**changes), gain)


def _race_sizes(ranking: _Ranking, candidate: Candidate, choices: Choices) -> None:
    trial = ranking.enter(candidate)
    deadline = time.monotonic() + _GROWTH_SECONDS  # the first trial also loaded CUDA's libraries
    if trial.out_of_memory:
        while trial.out_of_memory and trial.candidate.batch_size > 1:
            trial = ranking.enter(trial.candidate.halved())
        return
    while choices.largest_batch and not trial.failure:
        size, is_quick = trial.candidate.batch_size, trial.seconds < _FULL_SECONDS
        has_time = trial.seconds < _SLOW_SECONDS and time.monotonic() < deadline
        gains = has_time and ranking.passed[0] is trial
        if size < choices.batch_size and (is_quick or gains):
            step = 4 if 4 * trial.seconds < _FULL_SECONDS else 2
            larger = min(step * size, choices.batch_size)
        elif gains:
            larger = 2 * size
        else:
            break
        if larger > max(choices.largest_batch, choices.batch_size):
            break
        trial = ranking.enter(candidate._replace(batch_size=larger))
        if trial.out_of_memory and larger // 2 > size:
            ranking.enter(trial.candidate.halved())
