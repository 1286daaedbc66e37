"""One job, done by pylatent and its peers.

A contender that can run in several ways is entered in each, as "name: way", and its best counts.
"""

from collections.abc import Callable, Iterable, Mapping
from importlib.util import find_spec
from typing import NotRequired, TypedDict, TypeVar

from .timing import Timing, race

OURS = "pylatent"
# The module that a peer needs, where torch alone will not do.
_MODULES = {
    "CV-CUDA": "cvcuda",
    "DALI": "nvidia.dali",
    "Kornia": "kornia",
    "ONNX Runtime": "onnxruntime",
    "OpenCV": "cv2",
    "OpenVINO": "openvino",
    "torchvision v2": "torchvision",
}

Race = dict[str, Timing]
Call = TypeVar("Call", bound=Callable[[], object])


class Contest(TypedDict):
    items: int  # images in each timed call
    times: Race
    absent: dict[str, str]  # who could not take part, and why
    heats: NotRequired[dict[str, float]]  # the time of every way that was tried
    errors: NotRequired[dict[str, float]]  # relative L2, from float64
    bytes: NotRequired[int]  # read and written in each call


def not_installed(peers: Iterable[str]) -> dict[str, str]:
    def found(module: str) -> bool:
        return bool(find_spec(module.partition(".")[0]) and find_spec(module))

    return {peer: "not installed" for peer in peers if not found(_MODULES.get(peer, "torch"))}


def entrant(name: str) -> str:
    return name.partition(":")[0]


def best_way(times: Race, contender: str) -> str | None:
    ways = (name for name in times if entrant(name) == contender)
    return min(ways, key=lambda name: times[name]["median"], default=None)


def best_of(times: Race, contender: str) -> Timing:
    return times[best_way(times, contender) or contender]


def heats(
    ways: Mapping[str, Call], rounds: int, keep: int
) -> tuple[dict[str, Call], dict[str, float]]:
    """Each contender's `keep` fastest ways, and the times that chose them."""
    rivals = {
        name: call
        for name, call in ways.items()
        if sum(entrant(other) == entrant(name) for other in ways) > keep
    }
    # The lower quartile, because noise only ever adds time.
    seconds = {name: timing["low"] for name, timing in race(rivals, min(rounds, 3)).items()}
    ranked = sorted(seconds, key=seconds.__getitem__)
    beaten = {
        name
        for contender in map(entrant, ranked)
        for name in [way for way in ranked if entrant(way) == contender][keep:]
    }
    return {name: call for name, call in ways.items() if name not in beaten}, seconds


def tuned_contest(
    ways: Mapping[str, Callable[[], object]], items: int, rounds: int, absent: dict[str, str]
) -> Contest:
    """Two ways of each contender reach the final, in case noise misjudged a heat."""
    finalists, seconds = heats(ways, rounds, keep=2)
    return Contest(items=items, times=race(finalists, rounds), absent=absent, heats=seconds)
