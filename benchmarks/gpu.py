"""The GPU benchmarks that `make gpu-check` runs, on generated data."""

import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer

import pylatent
from pylatent.kernels.cuda import gpu_problem
from pylatent.models.world_models import WorldModelsVAE

from .extraction import whole_extraction
from .machine import describe_machine
from .preprocess import GAIN, MEAN, OFFSET, STD, Contenders, check_agreement, expression
from .report import Race, best_of
from .timing import race

# Each moves 500 MB, ten times an H100's L2.
SHAPES = ((32768, 32, 32, 3), (8192, 64, 64, 3), (512, 256, 256, 3))
BACKENDS = ("cuda", "triton")
# Launches between waits, so that the time is the device's and not the host's.
_QUEUED = 20


def kernel(
    shape: Sequence[int], device: torch.device, backends: Sequence[str], rounds: int
) -> Race:
    """Cutout and normalisation to a fresh float32 NCHW tensor. Times are for _QUEUED calls."""
    count, height, width, _ = shape
    images = torch.randint(256, shape, dtype=torch.uint8, device=device)
    boxes = pylatent.cutout_boxes(range(count), height, width, epoch=0, size=height // 2).to(device)
    arguments = images, boxes, OFFSET.to(device), GAIN.to(device)
    torch.compiler.reset()
    compiled = torch.compile(expression, fullgraph=True, dynamic=False)
    contenders: Contenders = {
        name: partial(pylatent.preprocess, images, MEAN, STD, boxes=boxes, backend=name)
        for name in backends
    }
    for way, bytes_first in ("permute last", False), ("permute first", True):
        contenders[f"eager torch: {way}"] = partial(expression, *arguments, bytes_first)
        contenders[f"torch.compile: {way}"] = partial(compiled, *arguments, bytes_first)
    check_agreement(contenders)
    # The kernel reads one byte and writes four; this copy moves as many in all.
    source = torch.randint(256, (images.numel() * 5 // 2,), dtype=torch.uint8, device=device)
    contenders["copy"] = partial(torch.empty_like(source).copy_, source)

    def queued(call: Callable[[], object]) -> None:
        for _ in range(_QUEUED):
            call()
        torch.get_device_module(device).synchronize(device)

    return race({name: partial(queued, call) for name, call in contenders.items()}, rounds)


def extraction(
    device: torch.device, episodes: int, frames: int, rounds: int, precisions: Sequence[str]
) -> Race:
    """The example frames, repeated to fill compressed episodes."""
    examples = pylatent.open_dataset(Path(__file__).parents[1] / "examples/rollouts")[:]
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch)
        np.savez_compressed(source / "0.npz", sx=examples[np.arange(frames) % len(examples)])
        for number in range(1, episodes):
            shutil.copy(source / "0.npz", source / f"{number}.npz")
        return whole_extraction(source, WorldModelsVAE().to(device), rounds, [frames], precisions)


def targets(kernels: dict[str, Race], whole: Race, backends: Sequence[str]) -> list[dict[str, Any]]:
    """Each is a peer's time over ours."""
    goals = [
        (f"{backend} at {shape}", times, backend, peer, goal)
        for shape, times in kernels.items()
        for backend in backends
        for peer, goal in (("copy", 0.85), ("eager torch", 4), ("torch.compile", 1))
    ]
    goals.append(("extraction", whole, "pylatent", "research script", 10))
    found = []
    for what, times, ours, peer, goal in goals:
        ratio = best_of(times, peer)["median"] / times[ours]["median"]
        found.append(
            {"what": what, "peer": peer, "ratio": ratio, "goal": goal, "met": ratio >= goal}
        )
    return found


def main(out: Annotated[Path, typer.Option()], test_status: int | None = None) -> None:
    if reason := gpu_problem():
        sys.exit(f"error: the GPU benchmarks cannot run: {reason}.")
    device, episodes, frames = torch.device("cuda:0"), 100, 1000
    results: dict[str, Any] = {
        "machine": describe_machine("triton") | {"gpu": torch.cuda.get_device_name(device)},
        "tests_passed": None if test_status is None else test_status == 0,
        "calls_per_kernel_time": _QUEUED,
        "extraction_frames": episodes * frames,
    }

    def record(**sections: object) -> None:
        """After each section, so that a later failure loses nothing."""
        results.update(sections)
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(json.dumps(results, indent=1) + "\n")

    torch.manual_seed(0)
    kernels = {"x".join(map(str, shape)): kernel(shape, device, BACKENDS, 11) for shape in SHAPES}
    record(kernels=kernels)
    whole = extraction(device, episodes, frames, 3, ("tf32", "fp16", "bf16"))
    verdicts = targets(kernels, whole, BACKENDS)
    record(extraction=whole, targets=verdicts)
    for name, timing in whole.items():
        print(f"{name}: {episodes * frames / timing['median']:,.0f} frames/s")
    for one in verdicts:
        verdict = "met" if one["met"] else "MISSED"
        print(f"{one['what']}: {one['ratio']:.2f}x {one['peer']} (goal {one['goal']}, {verdict})")


if __name__ == "__main__":
    typer.run(main)
