"""Each encoder against the general runtimes, from uint8 frames in memory to latents."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Annotated

import torch
import typer

from pylatent.extraction.encoders.cpu import NATIVE_BATCH
from pylatent.images.fit import Frames
from pylatent.models import Model
from pylatent.models.inference.native import NativeEncoder
from pylatent.models.inference.precision import PRECISIONS
from pylatent.models.inference.prepare import prepare_for_cpu
from pylatent.models.native import native_encoder

from .harness.contest import (
    COMPILED,
    EAGER,
    ENCODE,
    OPENVINO,
    ORT,
    OURS,
    Contest,
    Table,
    Ways,
    fewer_rounds,
    tuned_contest,
)
from .harness.hub_subjects import DIFFUSION_VAE, HUB_SUBJECTS
from .harness.limits import fma_limit, multiply_adds
from .harness.runtimes import FromBytes, Run, Runtimes
from .harness.subjects import SUBJECTS, VAES, Subject, example_frames
from .harness.threads import Setting, in_batches, in_torch_batches

PEERS = EAGER, COMPILED, ORT, OPENVINO
MODELS = SUBJECTS | HUB_SUBJECTS


def as_in_extraction(model: Model, workers: int, dtype: torch.dtype = torch.float32) -> Run:
    encode = prepare_for_cpu(model, dtype).run
    if isinstance(encode, NativeEncoder):
        setting = Setting(NATIVE_BATCH, workers)
        return in_batches(lambda frames: [*encode.encode_parts([frames], 255.0).values()], setting)
    setting = Setting(model.batch_size_on(model.device), workers)
    return in_torch_batches(lambda frames: [*encode(frames, 255.0).values()], setting)


def as_users_call_it(model: Model) -> Run:
    return lambda frames: [[*model.encode(frames).values()]]


def peer_runs(
    runtimes: Runtimes, peers: Iterable[str], settings: Sequence[Setting]
) -> dict[str, Run]:
    return {
        f"{peer}: {setting}": runtimes.makers[peer](setting)
        for peer in peers
        if peer not in runtimes.absent
        for setting in settings
    }


def checked_errors(
    runs: Mapping[str, Run], model: Model, frames: Frames | torch.Tensor, tolerance: float
) -> dict[str, float]:
    """Return each run's relative L2 error from the model in float64. Raise above `tolerance`."""

    def table(run: Run) -> torch.Tensor:
        fields = zip(*run(frames), strict=True)
        return torch.hstack([torch.cat([*map(torch.as_tensor, x)]).flatten(1) for x in fields])

    exact = table(FromBytes(model, torch.float64).run(Setting(16, threads=torch.get_num_threads())))
    errors = {name: float((table(run) - exact).norm() / exact.norm()) for name, run in runs.items()}
    if wrong := {name: error for name, error in errors.items() if not error <= tolerance}:
        raise AssertionError(f"these differ from the model in float64: {wrong}")
    return errors


def _contest(
    runs: Mapping[str, Run], runtimes: Runtimes, frames: Frames, rounds: int, limit: Ways
) -> Contest:
    tolerance = PRECISIONS["fp32" if runtimes.dtype == torch.float32 else "bf16"].tolerance
    tolerance = max(tolerance, runtimes.model.least_tolerance)
    errors = checked_errors(runs, runtimes.model, frames, tolerance)
    ways = {name: partial(run, frames) for name, run in runs.items()}
    result = tuned_contest({**ways, **limit}, len(frames), rounds, runtimes.absent)
    result["errors"] = {name: errors[name] for name in errors if name in result["times"]}
    return result


def batches(subject: Subject, runtimes: Runtimes, peers: Iterable[str], rounds: int) -> Contest:
    model, cores = runtimes.model, torch.get_num_threads()
    frames = example_frames(subject.frames_per_core * cores, model)
    settings = [
        setting
        for size in subject.batch_sizes
        for setting in (Setting(size, workers=cores), Setting(size, threads=cores))
    ]
    ours = {OURS: as_in_extraction(model, cores, runtimes.dtype)}
    runs = peer_runs(runtimes, peers, settings)
    if runtimes.dtype != torch.float32:
        return _contest(ours | runs, runtimes, frames, rounds, {})
    ours[ENCODE] = as_users_call_it(model)
    work, native = len(frames) * multiply_adds(model), native_encoder(model)
    result = _contest(ours | runs, runtimes, frames, rounds, fma_limit(work, cores))
    result["multiply_adds"] = work
    if native:
        result["our_multiply_adds"] = len(frames) * native.multiplications
    return result


def single_frames(
    subject: Subject, runtimes: Runtimes, peers: Iterable[str], rounds: int
) -> Contest:
    """Time one frame after another, as an agent in an environment encodes them."""
    model = runtimes.model

    def ours(frames: Frames) -> list[list[torch.Tensor]]:
        return [[*model.encode(frame).values()] for frame in frames[:, None]]

    settings = [Setting(1, threads=count) for count in sorted({1, torch.get_num_threads()})]
    runs = {ENCODE: ours, **peer_runs(runtimes, peers, settings)}
    frames = example_frames(subject.frames_per_core // 8 or 1, model)
    return _contest(runs, runtimes, frames, rounds, {})


def has_bfloat16() -> bool:
    """Return whether the CPU multiplies in bfloat16. Emulating it is slower than float32."""
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def measure(rounds: int) -> dict[str, Table]:
    tables: dict[str, Table] = {"float32": {}, "single frames": {}, "bfloat16": {}}
    for name, subject in (MODELS if rounds > 1 else SUBJECTS).items():
        model, peers = subject.model(), list(PEERS)
        if rounds == 1:
            subject = subject._replace(batch_sizes=(1,), frames_per_core=1)
            if name != VAES[0]:  # compiling takes too long
                peers.remove(COMPILED)
        runtimes, turns = Runtimes(model), fewer_rounds(rounds) if subject.slow else rounds
        tables["float32"][name] = batches(subject, runtimes, peers, turns)
        singles = turns if name == DIFFUSION_VAE else rounds
        tables["single frames"][name] = single_frames(subject, runtimes, peers, singles)
        if has_bfloat16():
            lower = batches(subject, Runtimes(model, torch.bfloat16), peers, turns)
        else:
            absent = dict.fromkeys((OURS, *PEERS), "this CPU has no bfloat16")
            lower = Contest(items=0, times={}, absent=absent)
        tables["bfloat16"][name] = lower
    return tables


def main(
    model: Annotated[str, typer.Argument(help=", ".join(MODELS))],
    peer: Annotated[list[str] | None, typer.Option(help="May be repeated. [default: all]")] = None,
    batch: Annotated[list[int] | None, typer.Option(help="Batch sizes for the peers.")] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 5,
) -> None:
    """Time one model in float32, and print every setting that was tried."""
    subject = MODELS[model]
    subject = subject._replace(batch_sizes=tuple(batch or subject.batch_sizes))
    runtimes = Runtimes(subject.model())
    for job in batches, single_frames:
        result = job(subject, runtimes, peer or PEERS, rounds)
        final = {name: timing["median"] for name, timing in result["times"].items()}
        print(f"\n{job.__name__}: frames/s, time over ours, error")
        for name, seconds in sorted((result["heats"] | final).items(), key=lambda x: x[1]):
            error = f"{result['errors'][name]:.0e}" if name in result["errors"] else ""
            ratio = seconds / next(iter(final.values()))
            print(f"{result['items'] / seconds:10,.1f} {ratio:6.2f}x {error:7} {name}")


if __name__ == "__main__":
    typer.run(main)
