"""The kernels, the small encoders and the extraction of episodes on a GPU."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import pylatent
from pylatent.models.inference.precision import PRECISIONS, precision_context

from ..encoders import checked_errors, peer_runs
from ..extraction import checked_ways, example_rollouts, extractor, torch_scripts
from ..harness.contest import (
    COMPILED,
    CV_CUDA,
    DALI,
    EAGER,
    ENCODE,
    KORNIA,
    LIMIT,
    OURS,
    TORCHVISION,
    Contest,
    Scaled,
    Table,
    fewer_rounds,
    not_installed,
    tuned_contest,
)
from ..harness.runtimes import Runtimes
from ..harness.subjects import SUBJECTS, Subject, example_frames
from ..harness.threads import Setting
from ..preprocess import Shape, check_agreement, images_and_boxes, label
from ..preprocess_peers import MEAN, STD, Contenders, peer_ways

# Each moves 500 MB, ten times an H100's L2.
SHAPES = ((32768, 32, 32, 3), (8192, 64, 64, 3), (512, 256, 256, 3))
BACKENDS = ("cuda", "triton")
# Launches between waits, so that the time is the device's and not the host's.
_QUEUED = 20


def _queued(call: Callable[[], object], device: torch.device, calls: int = _QUEUED) -> Scaled:
    def several() -> None:
        for _ in range(calls):
            call()
        torch.get_device_module(device).synchronize(device)

    return Scaled(several, 1 / calls)


def kernel(
    shape: Shape, device: torch.device, backends: Sequence[str], peers: Sequence[str], rounds: int
) -> Contest:
    images, boxes = images_and_boxes(shape, device)
    ours = partial(pylatent.preprocess, images, MEAN, STD, boxes=boxes)
    ways: Contenders = {f"{OURS}, {name}": partial(ours, backend=name) for name in backends}
    absent = not_installed(peers)
    ways |= peer_ways([peer for peer in peers if peer not in absent], images, boxes)
    check_agreement(ways)
    # The kernel reads one byte and writes four; this copy moves as many in all.
    source = torch.randint(256, (images.numel() * 5 // 2,), dtype=torch.uint8, device=device)
    ways[LIMIT] = partial(torch.empty_like(source).copy_, source)
    # torchvision launches once an image, so one call fills the queue.
    queued = {
        name: _queued(call, device, 1 if name.startswith(TORCHVISION) else _QUEUED)
        for name, call in ways.items()
    }
    result = tuned_contest(queued, len(images), rounds, absent)
    result["bytes"] = 2 * source.nbytes
    return result


def encoder(
    subject: Subject, device: torch.device, precision: str, peers: Sequence[str], rounds: int
) -> Contest:
    """Time an encoder with frames and latents on the device, so that the bus is left out."""
    dtype, _, tolerance, _ = PRECISIONS[precision]
    model, lowered = subject.model().to(device), subject.model().to(device, dtype)
    size = model.batch_size_on(device)
    frames = torch.from_numpy(example_frames(2 * size, model)).to(device)
    with precision_context(device, tune=True):
        runs = peer_runs(
            Runtimes(model, dtype), peers, [Setting(size, threads=torch.get_num_threads())]
        )
        runs = {ENCODE: lambda batch: [[*lowered.encode(batch).values()]], **runs}
        errors = checked_errors(runs, model, frames, tolerance)
        ways = {name: _queued(partial(run, frames), device, 2) for name, run in runs.items()}
        result = tuned_contest(ways, len(frames), rounds, {})
    result["errors"] = errors
    return result


def extraction(
    device: torch.device, count: int, frames: int, precisions: Sequence[str], rounds: int
) -> Contest:
    model = SUBJECTS["World Models"].model().to(device)
    with TemporaryDirectory() as folder:
        scratch = Path(folder)
        source = example_rollouts(scratch / "episodes", count, frames)
        ours = extractor(source, model, scratch)
        lower = {f"{OURS}, {name}": partial(ours, precision=name) for name in precisions}
        ways = checked_ways(torch_scripts(model, [frames]), source, model, scratch)
        return tuned_contest({**ways, **lower}, count * frames, rounds, {})


def kernels(device: torch.device, peers: Sequence[str], rounds: int) -> dict[str, Table]:
    table = {label(shape): kernel(shape, device, BACKENDS, peers, rounds) for shape in SHAPES}
    return {"gpu kernels": table}


def episodes(device: torch.device, rounds: int) -> dict[str, Table]:
    count, precisions = 100 if rounds > 1 else 2, ("tf32", "fp16", "bf16")
    return {"gpu episodes": {"World Models": extraction(device, count, 1000, precisions, rounds)}}


def measure(rounds: int) -> dict[str, Table]:
    device, torches = torch.device("cuda:0"), (EAGER, COMPILED)
    return {
        **kernels(device, (*torches, TORCHVISION, KORNIA, DALI, CV_CUDA), rounds),
        "gpu encoders": {
            f"{name}, {precision}": encoder(subject, device, precision, torches, rounds)
            for name, subject in SUBJECTS.items()
            for precision in ("fp32", "bf16")
        },
        **episodes(device, fewer_rounds(rounds)),
    }
