"""Reading a contest's result."""

from collections.abc import Iterable

from .contest import ENCODE, LIMIT, OURS, Contest, Race, entrant
from .timing import Timing


def best_way(times: Race, contender: str) -> str | None:
    ways = (name for name in times if entrant(name) == contender)
    return min(ways, key=lambda name: times[name]["median"], default=None)


def best_of(times: Race, contender: str) -> Timing:
    return times[best_way(times, contender) or contender]


def contenders(contest: Contest) -> tuple[list[str], list[str]]:
    """Ours, and the peers, whether present or absent."""
    names = dict.fromkeys([*map(entrant, contest["times"]), *contest["absent"]])
    ours = [name for name in names if name.startswith((OURS, ENCODE))]
    return ours, [name for name in names if name not in (*ours, LIMIT)]


def fastest(contest: Contest, names: Iterable[str]) -> str | None:
    present = (name for name in names if best_way(contest["times"], name))
    return min(present, key=lambda name: seconds_of(contest, name), default=None)


def seconds_of(contest: Contest, contender: str) -> float:
    return best_of(contest["times"], contender)["median"]


def rate_of(contest: Contest, contender: str) -> float:
    return contest["items"] / seconds_of(contest, contender)


def speed_up(contest: Contest, ours: str, peer: str) -> float:
    return seconds_of(contest, peer) / seconds_of(contest, ours)
