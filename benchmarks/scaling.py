"""How speed changes with the number of threads and the size of the data."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from . import preprocess
from .encoders import as_in_extraction, as_users_call_it, checked_errors, peer_runs
from .extraction import example_rollouts, extractor
from .harness.contest import (
    EAGER,
    ENCODE,
    OPENCV,
    OPENVINO,
    ORT,
    OURS,
    Scaled,
    Table,
    Ways,
    fewer_rounds,
    not_installed,
    side_by_side,
)
from .harness.limits import fma_limit, memory_limit, multiply_adds
from .harness.runtimes import Runtimes
from .harness.subjects import SUBJECTS, example_frames
from .harness.threads import Setting


def _on_threads(ways: Ways, count: int, calls: int = 1) -> Ways:
    """Limit each way to `count` threads. Several calls hide the cost of setting the count."""

    def limited(call: Callable[[], object]) -> None:
        before = torch.get_num_threads()
        torch.set_num_threads(count)
        for _ in range(calls):
            call()
        torch.set_num_threads(before)

    return {name: Scaled(partial(limited, call), 1 / calls) for name, call in ways.items()}


def _threads(runtimes: Runtimes, scratch: Path, size: int, rounds: int) -> dict[str, Table]:
    model, cores = runtimes.model, torch.get_num_threads()
    kernel = preprocess.checked_ways((size, 64, 64, 3), [EAGER])
    writing = memory_limit(kernel[OURS]().clone())
    frames = example_frames(size * cores)
    source = example_rollouts(scratch / "episodes", 4 * cores, size)
    kernels, encoders, extractions = {}, {}, {}
    for count in sorted({cores, *(2**n for n in range(cores.bit_length()))}):
        row = str(count)
        runs = {OURS: as_in_extraction(model, count)}
        runs |= peer_runs(runtimes, [ORT, OPENVINO], [Setting(32, count)])
        checked_errors(runs, model, frames[:32], 1e-4)
        ways: Ways = {name: partial(run, frames) for name, run in runs.items()}
        peak = fma_limit(len(frames) * multiply_adds(model), count)
        kernels[row] = _on_threads({**kernel, **writing}, count, calls=20), size
        encoders[row] = {**ways, **peak}, len(frames)
        whole = _on_threads({OURS: extractor(source, model, scratch)}, count)
        extractions[row] = whole, 4 * len(frames)
    return {
        "kernel by threads": side_by_side(kernels, rounds, {}),
        "encoder by threads": side_by_side(encoders, rounds, not_installed([ORT, OPENVINO])),
        "extraction by threads": side_by_side(extractions, rounds, {}),
    }


def _sizes(runtimes: Runtimes, sizes: list[int], rounds: int) -> dict[str, Table]:
    model, cores = runtimes.model, torch.get_num_threads()
    kernels, encoders = {}, {}
    for size in sizes:
        kernel = preprocess.checked_ways((size, 64, 64, 3), [EAGER, OPENCV])
        kernels[f"{size:,}"] = {**kernel, **memory_limit(kernel[OURS]().clone())}, size
        share = 1 << (max(size // cores, 1).bit_length() - 1)  # divides the size
        settings = [Setting(min(size, 64), threads=cores), Setting(min(share, 32), cores)]
        runs = {ENCODE: as_users_call_it(model), **peer_runs(runtimes, [ORT, OPENVINO], settings)}
        frames = example_frames(size)
        checked_errors(runs, model, frames[:64], 1e-4)
        encoders[f"{size:,}"] = {name: partial(run, frames) for name, run in runs.items()}, size
    return {
        "kernel by size": side_by_side(kernels, rounds, not_installed([OPENCV])),
        "encoder by size": side_by_side(encoders, rounds, not_installed([ORT, OPENVINO])),
    }


def measure(rounds: int) -> dict[str, Table]:
    runtimes = Runtimes(SUBJECTS["World Models"].model())
    size, sizes = (512, [4, 16, 128, 1024]) if rounds > 1 else (32, [4])
    with TemporaryDirectory() as scratch:
        by_threads = _threads(runtimes, Path(scratch), size, fewer_rounds(rounds))
    return by_threads | _sizes(runtimes, sizes, fewer_rounds(rounds))
