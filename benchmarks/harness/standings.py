"""Reading a contest's result."""

from collections.abc import Iterable

from .contest import ENCODE, LIMIT, OURS, SHORTCUTS, Contest, Race, contender_of
from .timing import Timing


def best_way(times: Race, contender: str) -> str | None:
    """Return the contender's fastest way, or None if it did not run."""
    ways = (name for name in times if contender_of(name) == contender)
    return min(ways, key=lambda name: times[name]["median"], default=None)


def best_of(times: Race, contender: str) -> Timing:
    """Return the timing of the contender's fastest way."""
    return times[best_way(times, contender) or contender]


def contenders(contest: Contest) -> tuple[list[str], list[str]]:
    """Return the names of pylatent's forms and of the peers, whether present or absent."""
    names = dict.fromkeys([*map(contender_of, contest["times"]), *contest["absent"]])
    ours = [name for name in names if name.startswith((OURS, ENCODE))]
    return ours, [name for name in names if name not in (*ours, *shortcuts(contest), LIMIT)]


def shortcuts(contest: Contest) -> list[str]:
    """Return the contenders that did an easier job, and so do not count as peers."""
    return [name for name in contest["times"] if name.startswith(SHORTCUTS)]


def fastest(contest: Contest, names: Iterable[str]) -> str | None:
    """Return the fastest of these contenders, or None if none ran."""
    present = (name for name in names if best_way(contest["times"], name))
    return min(present, key=lambda name: seconds_of(contest, name), default=None)


def seconds_of(contest: Contest, contender: str) -> float:
    """Return the contender's best median time."""
    return best_of(contest["times"], contender)["median"]


def rate_of(contest: Contest, contender: str) -> float:
    """Return the contender's items per second."""
    return contest["items"] / seconds_of(contest, contender)


def speed_up(contest: Contest, ours: str, peer: str) -> float:
    """Return the peer's time divided by ours."""
    return seconds_of(contest, peer) / seconds_of(contest, ours)
