"""What a long job relies on: `python -m benchmarks.endurance COMMAND`."""

import random
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import numpy.typing as npt
import torch
import typer
from PIL import Image

import pylatent

from .harness.timing import race

EXAMPLES = Path(__file__).parents[1] / "examples"
app = typer.Typer(help=__doc__, no_args_is_help=True, add_completion=False)

# Small units, so that a short job has many moments at which to be killed.
_IN_SMALL_UNITS = """
import pylatent.cli, pylatent.extraction.plan
pylatent.extraction.plan.UNIT_ROWS = 128
pylatent.cli.main()
"""
_PEAK_MEMORY = """
import sys, pylatent
pylatent.extract(*sys.argv[1:], devices="cpu", quiet=True)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
# The model costs next to nothing, which leaves what each file costs.
_FILE_COSTS = """
import sys, time, torch, pylatent
step, source, out = sys.argv[1:]
model, start = pylatent.wrap_module(torch.nn.Flatten(), size=2), time.perf_counter()
if step == "verify":
    pylatent.verify(out, model=model)
else:
    pylatent.extract(source, model, out, devices="cpu", quiet=True)
seconds = time.perf_counter() - start
print(1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]), seconds)
"""
_MOST_LINKS = 60_000  # ext4 allows a file 65,000


def _write_episode(file: Path, frames: int, seed: int) -> None:
    """Write example frames in a random order, deflating them on the way."""
    pool: npt.NDArray[np.uint8] = pylatent.open_dataset(EXAMPLES / "rollouts")[:]
    picks = np.random.default_rng(seed).integers(len(pool), size=frames)
    header = {"descr": "|u1", "fortran_order": False, "shape": (frames, *pool.shape[1:])}
    file.parent.mkdir(exist_ok=True)
    with (
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("obs.npy", "w", force_zip64=True) as member,
    ):
        np.lib.format.write_array_header_1_0(member, header)
        for start in range(0, frames, 1000):
            member.write(pool[picks[start : start + 1000]].tobytes())


def _link_photos(source: Path, numbers: range, folders: int) -> None:
    """Make tiny JPEGs, most of them hard links, under paths about as long as ImageNet's."""
    for number in numbers:
        name = f"n{number % folders:08}_{number // folders * 37}.JPEG"
        file = source / (f"{name[:9]}/{name}" if folders > 1 else f"ILSVRC_{name}")
        if number < folders:
            file.parent.mkdir(parents=True, exist_ok=True)
        if (number - numbers.start) % _MOST_LINKS == 0:
            Image.new("RGB", (8, 8), (200, 100, number % 256)).save(original := file)
        else:
            file.hardlink_to(original)


def _run_for(seconds: float | None, source: Path, out: Path, devices: str) -> float:
    """Run the command, and kill it `seconds` after it has begun the store. Return its time."""
    options = "--model", EXAMPLES / "vae", "--out", out, "--devices", devices, "--quiet"
    with subprocess.Popen(
        [sys.executable, "-c", _IN_SMALL_UNITS, "extract", source, *options]
    ) as job:
        while not (out / "manifest.json").exists() and job.poll() is None:
            time.sleep(0.001)
        begun = time.time()
        try:
            if job.wait(seconds):
                raise subprocess.CalledProcessError(job.returncode, "pylatent extract")
        except subprocess.TimeoutExpired:
            job.kill()
    return (out / "manifest.json").stat().st_mtime - begun


@app.command()
def kills(count: int = 50, seed: int = 0, devices: str = "cpu cpu,cpu") -> None:
    """Send SIGKILL at random moments, rerun each time, and compare with one clean run."""
    draws = random.Random(seed)
    with tempfile.TemporaryDirectory() as scratch:
        source, out = Path(scratch, "in"), Path(scratch, "out")
        for number, frames in enumerate([1, 700, 3, 90, 2500, 0, 40, 1000]):
            _write_episode(source / f"{number}.npz", frames, number)
        durations = {
            choice: _run_for(None, source, Path(scratch, choice), choice)
            for choice in devices.split()
        }
        clean = pylatent.open_store(Path(scratch, devices.split()[0]))
        left, worst = Counter[str](), 0.0
        for choice in draws.choices(list(durations), k=count):
            _run_for(draws.uniform(0, durations[choice]), source, out, choice)
            store = pylatent.extract(source, EXAMPLES / "vae", out, devices="cpu", quiet=True)
            redone = store.manifest["runs"][-1]["frames_encoded"]
            left["all" if redone == len(clean) else "some" if redone else "none"] += 1
            pylatent.verify(store, sample=0)
            if store.ids != clean.ids:
                raise SystemExit("the ids differ from the clean run's")
            for field in clean.fields:
                worst = max(worst, float(np.abs(store[field][:] - clean[field][:]).max()))
            shutil.rmtree(out)
    print(f"{count} kills left {dict(left)} of the work. Largest difference: {worst:.1e}")
    if not worst <= 1e-5:
        raise SystemExit("the values differ from the clean run's")


@app.command()
def memory(frames: int = 50_000) -> None:
    """Print the peak resident memory for FRAMES frames and for ten times as many. Linux only."""
    for name, length in ("episodes of 1,000 frames", 1000), ("one compressed file", None):
        peaks = []
        for total in frames, 10 * frames:
            with tempfile.TemporaryDirectory() as scratch:
                source, out = Path(scratch, "in"), Path(scratch, "out")
                _write_episode(source / "0.npz", length or total, 0)
                for number in range(1, total // (length or total)):
                    (source / f"{number}.npz").hardlink_to(source / "0.npz")
                command = sys.executable, "-c", _PEAK_MEMORY, source, EXAMPLES / "vae", out
                peaks.append(int(subprocess.check_output(command)) / 1024)
        print(
            f"{name}: {peaks[0]:.0f} MiB, then {peaks[1]:.0f} MiB ({peaks[1] / peaks[0] - 1:+.1%})"
        )


@app.command()
def files(count: int = 1_000_000) -> None:
    """Print what each image file adds to the peak memory and the time, up to COUNT. Linux only."""
    steps, sizes = ("first run", "rerun", "rerun with 10 more", "verify"), (count // 10, count)
    for name, folders in ("1,000 folders", 1000), ("one folder", 1):
        costs = np.empty((len(sizes), len(steps), 2))
        for size, by_step in zip(sizes, costs, strict=True):
            with tempfile.TemporaryDirectory() as scratch:
                source, out = Path(scratch, "in"), Path(scratch, "out")
                _link_photos(source, range(size), folders)
                for step, cost in zip(steps, by_step, strict=True):
                    if step == "rerun with 10 more":
                        _link_photos(source, range(size, size + 10), folders)
                    command = sys.executable, "-c", _FILE_COSTS, step, source, out
                    cost[:] = list(map(float, subprocess.check_output(command).split()))
        growth = (costs[1] - costs[0]) / (sizes[1] - sizes[0])
        for step, (peak, seconds) in zip(steps, growth, strict=True):
            print(f"{name}, {step}: {peak:.0f} bytes and {seconds * 1e6:.1f} µs a file")


@app.command()
def opening(rows: int = 10_000_000) -> None:
    """Time opening a store and reading a random row with its id, for 1,000 rows and for ROWS."""

    def read_one(folder: Path) -> None:
        store = pylatent.open_store(folder)
        row = random.randrange(len(store))
        store["features"][row], store.ids[row]

    model = pylatent.wrap_module(torch.nn.Flatten(), size=4, channels=1)
    with tempfile.TemporaryDirectory() as scratch:
        folders = {f"{count:,} rows": Path(scratch, str(count)) for count in (1000, rows)}
        for folder in folders.values():
            images = np.random.default_rng(0).integers(
                256, size=(int(folder.name), 4, 4, 1), dtype="u1"
            )
            pylatent.extract(images, model, folder, layout="NHWC", devices="cpu", quiet=True)
        times = race({name: partial(read_one, folder) for name, folder in folders.items()}, 31)
    print(", ".join(f"{name}: {timing['median'] * 1e3:.2f} ms" for name, timing in times.items()))


if __name__ == "__main__":
    app()
