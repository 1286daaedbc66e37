"""Tar shards from S3 to S3, beside the same extraction on a local disk."""

import os
import statistics
import tarfile
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

import pylatent

from ..gpu.networks import resnet_50
from ..harness.subjects import SUBJECTS
from ..photos.sources import load_photos
from .proxy import proxy_to
from .server import BUCKET, Weed, file_system, s3_server, use_endpoint

_MODELS = {"resnet-50": resnet_50, "burgess": SUBJECTS["Burgess"].model}
_LEAST_RATIO, _MOST_EXTRA_BYTES = 0.85, 0.05
_PHOTOS = "A tree of JPEGs, which are repeated as needed. Without it, some are generated."
_STORAGE_CORES = "Cores for the server and the proxy alone, as if they were on another machine."


def remote_rate(
    weed: Weed = None,
    photos: Annotated[Path | None, typer.Option(exists=True, file_okay=False, help=_PHOTOS)] = None,
    model: Annotated[str, typer.Option(help=f"One of {', '.join(_MODELS)}.")] = "resnet-50",
    shards: Annotated[int, typer.Option(min=1)] = 8,
    samples: Annotated[int, typer.Option(min=1, help="In each shard.")] = 250,
    delay: Annotated[float, typer.Option(min=0, help="In seconds, for each request.")] = 0.05,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    storage_cores: Annotated[int, typer.Option(min=0, help=_STORAGE_CORES)] = 0,
) -> None:
    """Compare extracting tar shards from S3 to S3 with doing so locally. Linux only."""
    if model not in _MODELS:
        raise typer.BadParameter(f"choose from {', '.join(_MODELS)}", param_hint="--model")
    if storage_cores >= len(os.sched_getaffinity(0)):
        raise typer.BadParameter("leave a core for pylatent", param_hint="--storage-cores")
    loaded = load_photos(photos, shards * samples)
    with (
        tempfile.TemporaryDirectory() as scratch,
        s3_server(weed) as server,
        proxy_to(server.port) as proxy,
    ):
        network, controls = _MODELS[model](), proxy.controls
        files = [Path(scratch, "in", f"shard-{number:05}.tar") for number in range(shards)]
        for number, file in enumerate(files):
            _write_shard(file, loaded.jpegs, range(number * samples, (number + 1) * samples))
            # Each round has its own copy, so that none finds an earlier one's downloads.
            for turn in range(rounds):
                file_system(BUCKET).put_file(str(file), f"{BUCKET}/in-{turn}/{file.name}")
        size = sum(file.stat().st_size for file in files)
        _write_shard(Path(scratch, "warm.tar"), loaded.jpegs, range(min(samples, 32)))
        pylatent.extract(
            f"{scratch}/warm.tar", network, f"{scratch}/warm", devices="cpu", quiet=True
        )
        os.sync()
        if storage_cores:
            cores = sorted(os.sched_getaffinity(0))
            _pin([server.pid, proxy.pid], cores[:storage_cores])
            _pin([os.getpid()], cores[storage_cores:])
            torch.set_num_threads(len(cores) - storage_cores)
        controls.delay = delay
        pids = {"pylatent": os.getpid(), server.name: server.pid, "proxy": proxy.pid}
        seconds = defaultdict[str, list[float]](list)
        cpu = {way: np.zeros(len(pids)) for way in ("local", "S3")}
        for turn in range(rounds):
            use_endpoint(proxy.port)  # a real job has to make its client too
            ways = [("local", f"{scratch}/in", scratch), ("S3", f"{BUCKET}/in-{turn}", BUCKET)]
            for way, source, root in reversed(ways) if turn % 2 else ways:
                cpu[way] -= [_cpu_seconds(pid) for pid in pids.values()]
                start = time.perf_counter()
                pylatent.extract(source, network, f"{root}/out-{turn}", devices="cpu", quiet=True)
                seconds[way].append(time.perf_counter() - start)
                cpu[way] += [_cpu_seconds(pid) for pid in pids.values()]
        downloaded, requests = controls.downloaded / rounds, controls.requests / rounds
        controls.delay = 0
        _check_same(f"{scratch}/out-0", f"{BUCKET}/out-0", shards * samples)
    print(
        f"{shards} shards of {samples:,} samples ({size / 1e6:,.0f} MB, from {loaded.describe()}), "
        f"{model} on {torch.get_num_threads()} threads, {server.name}, "
        f"{delay * 1e3:.0f} ms a request"
    )
    for way, times in seconds.items():
        used = ", ".join(f"{x} {y / rounds:.1f} s" for x, y in zip(pids, cpu[way], strict=True))
        median = statistics.median(times)
        print(f"{way}: {median:.1f} s, {shards * samples / median:,.0f} images/s. CPU time: {used}")
    ratios = np.divide(seconds["local"], seconds["S3"])
    print(
        f"Rate: {np.median(ratios):.1%} of the local one ({ratios.min():.1%} to {ratios.max():.1%} "
        f"in {rounds} rounds). The target is at least {_LEAST_RATIO:.0%}."
    )
    print(
        f"Downloaded: {downloaded / size:.1%} of the source's size, in {requests:.0f} requests. "
        f"The target is at most {1 + _MOST_EXTRA_BYTES:.0%}."
    )


def _write_shard(file: Path, jpegs: list[bytes], numbers: range) -> None:
    """Write a photo, a class and a caption for each sample, as WebDataset has them."""
    file.parent.mkdir(exist_ok=True)
    with tarfile.open(file, "w", format=tarfile.USTAR_FORMAT) as shard:
        for number in numbers:
            parts = {"jpg": jpegs[number % len(jpegs)], "cls": b"%d" % (number % 1000)}
            for suffix, data in (parts | {"txt": b"photo number %d" % number}).items():
                member = tarfile.TarInfo(f"{number:09}.{suffix}")
                member.size = len(data)
                shard.addfile(member, BytesIO(data))


def _pin(pids: list[int], cores: list[int]) -> None:
    for thread in (x for pid in pids for x in Path(f"/proc/{pid}/task").iterdir()):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)


def _cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _check_same(first: str, second: str, rows: int) -> None:
    local, remote = pylatent.open_store(first), pylatent.open_store(second)
    if len(local) != rows or list(local.ids) != list(remote.ids):
        raise SystemExit("the two stores do not both have every sample")
    for field in local.fields:
        expected = local[field][:]
        np.testing.assert_allclose(remote[field][:], expected, 0, 1e-4 * np.abs(expected).max())
