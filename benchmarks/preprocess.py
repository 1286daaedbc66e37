"""The kernel against its peers on the CPU."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial

import torch

import pylatent
from pylatent.common.tensors import CPU
from pylatent.kernels import memory

from .harness.contest import (
    COMPILED,
    EAGER,
    KORNIA,
    OPENCV,
    OURS,
    TORCHVISION,
    Contest,
    Table,
    fewer_rounds,
    not_installed,
    shortlist,
    tuned_contest,
)
from .harness.limits import memory_limit
from .harness.subjects import ROOT
from .harness.timing import race
from .preprocess_peers import GAIN, MEAN, OFFSET, STD, Contenders, peer_ways

Shape = Sequence[int]

SHAPES = ((512, 32, 32, 3), (1000, 64, 64, 3), (64, 256, 256, 3))
PEERS = EAGER, COMPILED, TORCHVISION, KORNIA, OPENCV
KEPT = 8


def label(shape: Shape) -> str:
    return "x".join(map(str, shape))


def images_and_boxes(shape: Shape, device: torch.device = CPU) -> tuple[torch.Tensor, torch.Tensor]:
    count, height, width, _ = shape
    boxes = pylatent.cutout_boxes(range(count), height, width, epoch=0, size=height // 2)
    return torch.randint(256, shape, dtype=torch.uint8, device=device), boxes.to(device)


def check_agreement(contenders: Contenders) -> None:
    expected = next(iter(contenders.values()))()
    for call in contenders.values():
        torch.testing.assert_close(call(), expected, atol=1e-5, rtol=0, check_stride=True)


def checked_ways(shape: Shape, peers: Sequence[str]) -> Contenders:
    images, boxes = images_and_boxes(shape)
    present = [peer for peer in peers if not not_installed([peer])]
    ours = partial(pylatent.preprocess, images, MEAN, STD, boxes=boxes)
    ways: Contenders = {OURS: ours, **peer_ways(present, images, boxes)}
    check_agreement(ways)
    return ways


def _several_at_once(call: Callable[[], torch.Tensor]) -> list[torch.Tensor]:
    """Keep several results, which leaves pylatent no memory to reuse."""
    memory.release_idle_blocks()
    return [call() for _ in range(KEPT)]


def _batch(shape: Shape, rounds: int) -> dict[str, Contest]:
    ways, absent = checked_ways(shape, PEERS), not_installed(PEERS)
    out = ways[OURS]().clone()
    into = partial(ways[OURS], out=out)  # type: ignore[call-arg]
    kept = {name: partial(_several_at_once, f) for name, f in shortlist(ways, rounds, 1)[0].items()}
    results = {
        "fresh": tuned_contest(ways, shape[0], rounds, absent),
        # On a virtual machine, the cost of new pages depends on who freed which ones just before.
        "kept": Contest(
            items=KEPT * shape[0],
            times=race(kept, min(rounds, 5), always_twice=True),
            absent=absent,
        ),
        "out": tuned_contest({OURS: into, **memory_limit(out)}, shape[0], rounds, {}),
    }
    results["out"]["bytes"] = out.nbytes
    return results


def _one_frame(rounds: int) -> Contest:
    frame = torch.randint(256, (64, 64, 3), dtype=torch.uint8)
    dense = torch.contiguous_format
    ways: Contenders = {
        OURS: lambda: pylatent.preprocess(frame, MEAN, STD),
        f"{EAGER}: operators": lambda: (frame.permute(2, 0, 1).contiguous() - OFFSET) * GAIN,
        f"{EAGER}: in place": lambda: (
            frame.permute(2, 0, 1).to(torch.float32, memory_format=dense).sub_(OFFSET).mul_(GAIN)
        ),
    }
    if not (absent := not_installed([OPENCV])):
        import cv2

        scaling = cv2.dnn.Image2BlobParams(GAIN.flatten().tolist(), mean=OFFSET.flatten().tolist())
        blob = partial(cv2.dnn.blobFromImageWithParams, frame.numpy(), scaling)
        ways[OPENCV] = lambda: torch.from_numpy(blob()[0])
    check_agreement(ways)
    return tuned_contest(ways, 1, rounds, absent)


def _with_huge_pages(rounds: int) -> Table:
    """Measure with torch's huge pages, in a new process, as torch reads that setting once."""
    output = subprocess.check_output(
        [sys.executable, "-m", __name__, str(rounds)],
        env=os.environ | {"THP_MEM_ALLOC_ENABLE": "1"},
        cwd=ROOT,
    )
    table: Table = json.loads(output)
    return table


def _shapes(rounds: int) -> Sequence[Shape]:
    return SHAPES if rounds > 1 else [(4, 16, 16, 3)]


def measure(rounds: int) -> dict[str, Table]:
    batches = {label(shape): _batch(shape, rounds) for shape in _shapes(rounds)}
    return {
        **{key: {row: x[key] for row, x in batches.items()} for key in ("fresh", "kept", "out")},
        "huge pages": _with_huge_pages(fewer_rounds(rounds)),
        "one frame": {"64x64x3": _one_frame(rounds)},
    }


def _print_fresh(rounds: int) -> None:
    absent = not_installed(PEERS)
    table = {
        label(shape): tuned_contest(checked_ways(shape, PEERS), shape[0], rounds, absent)
        for shape in _shapes(rounds)
    }
    print(json.dumps(table))


if __name__ == "__main__":
    _print_fresh(int(sys.argv[1]))
