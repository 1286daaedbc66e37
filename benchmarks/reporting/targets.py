"""The speeds that pylatent aims for, and where a peer beats it."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..harness.contest import (
    COMPILED,
    EAGER,
    KORNIA,
    LIMIT,
    OPENVINO,
    ORT,
    OURS,
    PHOTO_PEERS,
    RESEARCH,
    SCRIPT,
    TORCHVISION,
    Table,
    then_onnx,
)
from ..harness.hub_subjects import DIFFUSION_VAE
from ..harness.standings import best_way, contenders, fastest, rate_of, seconds_of, speed_up
from ..harness.subjects import VAES

MAX_ERROR = 1e-5  # of the VAEs in float32, from float64
MAX_GIL_SECONDS = 10e-6  # per image, so that one process can use 32 cores
MIN_GPU_BUSY = 0.9  # of the time after set-up, where decoding allows
MAX_ID_SECONDS = 1e-3  # to find one, after the first
MEMORY_MAP = "NumPy memory map"
VIDEO_SCRIPT, DECODING = "PyAV script", "decoding and encoding"
_RUNTIMES = EAGER, COMPILED, ORT, OPENVINO
_PIPELINES = tuple(map(then_onnx, PHOTO_PEERS))


class Target(NamedTuple):
    """A speed-up that each form of pylatent in a table should reach."""

    table: str
    peers: tuple[str, ...]  # the fastest counts
    goal: float  # its time over ours
    rows: tuple[str, ...] = ("",)  # how their names begin


class Verdict(NamedTuple):
    """A measured speed-up, beside its goal."""

    table: str
    row: str
    ours: str
    peer: str
    ratio: float | None  # None if no such peer took part
    goal: float


TARGETS = (
    Target("float32", _RUNTIMES, 2, VAES),
    Target("float32", _RUNTIMES, 2.2, (DIFFUSION_VAE,)),
    Target("float32", _RUNTIMES, 1.5, ("ResNet-18",)),
    Target("float32", _RUNTIMES, 1.35, ("Taskonomy",)),
    Target("float32", _RUNTIMES, 1.25, ("FCN5",)),
    Target("float32", _RUNTIMES, 1.2, ("ResNet-50",)),
    Target("float32", _RUNTIMES, 1, ("ViT-S",)),
    Target("single frames", _RUNTIMES, 1, (*VAES, "FCN5", "Taskonomy")),
    Target("episodes", (ORT,), 2),
    Target("episodes", (LIMIT,), 0.85),
    Target("videos", (VIDEO_SCRIPT,), 1.8, ("H.264",)),
    Target("videos", (VIDEO_SCRIPT,), 1.3, ("AV1",)),
    Target("photos", PHOTO_PEERS, 1.5, ("Centre crop",)),
    Target("photos", (LIMIT,), 0.9, ("Centre crop",)),
    Target("photos", PHOTO_PEERS, 1.6, ("Random resized crop",)),
    Target("images", _PIPELINES, 1.4),
    Target("tars", _PIPELINES, 1.4),
    Target("small files", (LIMIT,), 0.6),
    Target("hub", ("diffusers script", "transformers script"), 1),
    Target("loader", (TORCHVISION,), 60),
    Target("loader", (KORNIA,), 20),
    Target("loader", (EAGER,), 4),
    Target("reading", (MEMORY_MAP,), 0.5),
    Target("many shards", (MEMORY_MAP,), 0.5),
    Target("gpu kernels", (LIMIT,), 0.9),
    Target("gpu kernels", (EAGER,), 4),
    Target("gpu kernels", (COMPILED,), 1),
    Target("gpu episodes", (RESEARCH,), 10),
    Target("gpu photos", (SCRIPT,), 1.5, ("Stable Diffusion's VAE",)),
)


def verdicts(tables: Mapping[str, Table]) -> Iterator[Verdict]:
    """Judge each target that applies to these tables."""
    for target in TARGETS:
        for row, contest in tables.get(target.table, {}).items():
            peer = fastest(contest, target.peers)
            for ours in contenders(contest)[0] if row.startswith(target.rows) else ():
                ratio = speed_up(contest, ours, peer) if peer else None
                yield Verdict(target.table, row, ours, peer or target.peers[0], ratio, target.goal)


def vae_errors(tables: Mapping[str, Table]) -> dict[str, float]:
    """Return pylatent's largest float32 error on each small VAE."""
    return {
        row: max(contest["errors"][ours] for ours in contenders(contest)[0])
        for row, contest in tables.get("float32", {}).items()
        if row in VAES
    }


def gil_seconds(tables: Mapping[str, Table]) -> dict[str, float]:
    """Return each job's time under the GIL, per image."""
    return {row: 1 / rate_of(contest, OURS) for row, contest in tables.get("gil", {}).items()}


def id_seconds(tables: Mapping[str, Table]) -> dict[str, float]:
    """Return the time that finding an id takes, by the store's number of rows."""
    return {row: 1 / rate_of(contest, OURS) for row, contest in tables.get("ids", {}).items()}


def gpu_busy(tables: Mapping[str, Table]) -> Iterator[tuple[str, float, bool]]:
    """Yield each extraction's row, the card's busy share, and whether decoding allows the goal."""
    for row, contest in tables.get("gpu photos", {}).items():
        run = contest["runs"][OURS]
        if "gpu_busy" in run:
            feeding = max(run["stage_seconds"][stage] for stage in ("read", "decode"))
            working = run["gpu_busy"] * seconds_of(contest, OURS)
            yield row, run["gpu_busy"], working >= MIN_GPU_BUSY * feeding


def losses(tables: Mapping[str, Table]) -> Iterator[Verdict]:
    """Yield every contest in which any peer was faster than any form of pylatent."""
    for key, table in tables.items():
        for row, contest in table.items():
            forms, peers = contenders(contest)
            peer = fastest(contest, peers)
            for ours in forms:
                if peer and best_way(contest["times"], ours):
                    ratio = speed_up(contest, ours, peer)
                    if ratio < 1:
                        yield Verdict(key, row, ours, peer, ratio, 1)
