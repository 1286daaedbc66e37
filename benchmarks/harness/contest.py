"""One job, done by pylatent and its peers.

A contender that can run in several ways is entered in each, as "name: way", and its best counts.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NotRequired, TypedDict, TypeVar

from .timing import Timing, race

OURS = "pylatent"
ENCODE = "model.encode"
LIMIT = "limit"  # the least time that the job could take
EAGER, COMPILED, ORT, OPENVINO = "eager torch", "torch.compile", "ONNX Runtime", "OpenVINO"
TORCHVISION, KORNIA, OPENCV, DALI, CV_CUDA = "torchvision v2", "Kornia", "OpenCV", "DALI", "CV-CUDA"
PILLOW, TORCHVISION_IO, SPDL, SIMPLEJPEG = "Pillow", "torchvision.io", "SPDL", "simplejpeg"
PHOTO_PEERS = DALI, TORCHVISION_IO, PILLOW, OPENCV, SPDL
RESEARCH, SCRIPT = "research script", "DataLoader script"
# These save time by doing an easier job, so they are shown but are not peers.
SHORTCUTS = ALIASED, DCT_SCALED = "OpenCV without antialiasing", "Pillow with DCT scaling"
_MODULES = {
    CV_CUDA: "cvcuda",
    DALI: "nvidia.dali",
    KORNIA: "kornia",
    OPENCV: "cv2",
    OPENVINO: "openvino",
    ORT: "onnxruntime",
    SIMPLEJPEG: "simplejpeg",
    SPDL: "spdl.io",
    TORCHVISION: "torchvision",
    TORCHVISION_IO: "torchvision",
}

Race = dict[str, Timing]
Ways = Mapping[str, Callable[[], object]]
Call = TypeVar("Call", bound=Callable[[], object])


class Contest(TypedDict):
    """The timings of one job, as the JSON holds them."""

    items: int  # images in the job
    times: Race
    absent: dict[str, str]  # who could not take part, and why
    source: NotRequired[str]  # the photos that were used
    heats: NotRequired[dict[str, float]]  # the time of every way that was tried
    errors: NotRequired[dict[str, float]]  # relative L2, from float64
    bytes: NotRequired[int]  # that the limit moves
    multiply_adds: NotRequired[int]  # that the limit does: those of plain convolutions
    our_multiply_adds: NotRequired[int]  # where the encoder counts them
    difference: NotRequired[float]  # between the contenders' latents: a row's largest relative L2
    runs: NotRequired[dict[str, dict[str, Any]]]  # each contender's set-up time, and what it chose


Table = dict[str, Contest]


@dataclass(frozen=True)
class Scaled:
    """A call that stands for a job `factor` times its size."""

    call: Callable[[], object]
    factor: float

    def __call__(self) -> object:
        return self.call()


def not_installed(peers: Iterable[str]) -> dict[str, str]:
    """Return the peers whose packages are missing, as a contest's `absent`."""

    def found(module: str) -> bool:
        return bool(find_spec(module.partition(".")[0]) and find_spec(module))

    return {peer: "not installed" for peer in peers if not found(_MODULES.get(peer, "torch"))}


def contender_of(name: str) -> str:
    """Return the "name" of "name: way"."""
    return name.partition(":")[0]


def then_onnx(name: str) -> str:
    """Return the name of the pipeline in which this decoder feeds ONNX Runtime."""
    contender, colon, way = name.partition(":")
    return f"{contender} + {ORT}{colon}{way}"


def shortlist(
    ways: Mapping[str, Call], rounds: int, keep: int
) -> tuple[dict[str, Call], dict[str, float]]:
    """Return each contender's `keep` fastest ways, and the times that chose them."""
    rivals = {
        name: call
        for name, call in ways.items()
        if sum(contender_of(other) == contender_of(name) for other in ways) > keep
    }
    # The lower quartile, because noise only ever adds time.
    seconds = {
        name: timing["low"] for name, timing in _times(rivals, min(fewer_rounds(rounds), 3)).items()
    }
    ranked = sorted(seconds, key=seconds.__getitem__)
    beaten = {
        name
        for contender in map(contender_of, ranked)
        for name in [way for way in ranked if contender_of(way) == contender][keep:]
    }
    return {name: call for name, call in ways.items() if name not in beaten}, seconds


def side_by_side(
    rows: Mapping[str, tuple[Ways, int]], rounds: int, absent: dict[str, str]
) -> Table:
    """Time several jobs, each as its ways and its items, together. A shared call is timed once."""

    def scaled(call: Callable[[], object]) -> Scaled:
        return call if isinstance(call, Scaled) else Scaled(call, 1)

    calls = [scaled(call).call for ways, _ in rows.values() for call in ways.values()]
    timings = race({call: call for call in calls}, rounds)

    def timing(way: Scaled) -> Timing:
        found, by = timings[way.call], way.factor
        return Timing(median=found["median"] * by, low=found["low"] * by, high=found["high"] * by)

    return {
        row: Contest(
            items=items,
            times={name: timing(scaled(call)) for name, call in ways.items()},
            absent=dict(absent),
        )
        for row, (ways, items) in rows.items()
    }


def tuned_contest(ways: Ways, items: int, rounds: int, absent: dict[str, str]) -> Contest:
    """Time a job with each contender's two fastest ways, in case noise misjudged the fastest."""
    finalists, seconds = shortlist(ways, rounds, keep=2)
    return Contest(items=items, times=_times(finalists, rounds), absent=dict(absent), heats=seconds)


def _times(ways: Ways, rounds: int) -> Race:
    return side_by_side({"": (ways, 0)}, rounds, {})[""]["times"]


def fewer_rounds(rounds: int) -> int:
    """Return the number of rounds for a slow contest."""
    return max(rounds // 2, min(rounds, 2))
