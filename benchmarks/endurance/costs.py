"""What a job costs as it grows: memory, time for each file, and time to open its store."""

import random
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import pylatent

from ..harness.timing import race
from ..photos.sources import as_jpeg, write_files
from ..video import write_video
from .episodes import EXAMPLES, write_episode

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
# Latents of Stable Diffusion's shape, from a network that costs little.
_BUCKETS_MEMORY = """
import sys, torch, pylatent
model = pylatent.wrap_module(torch.nn.Conv2d(3, 8, 8, 8), size=256)
pylatent.extract(sys.argv[1], model, sys.argv[2], fit="buckets", devices="cpu", quiet=True)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
_MOST_LINKS = 60_000  # ext4 allows a file 65,000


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


def memory(frames: int = 50_000) -> None:
    """Print the peak resident memory for FRAMES frames and for ten times as many. Linux only."""
    for name, length in ("episodes of 1,000 frames", 1000), ("one compressed file", None):
        peaks = []
        for total in frames, 10 * frames:
            with tempfile.TemporaryDirectory() as scratch:
                source, out = Path(scratch, "in"), Path(scratch, "out")
                write_episode(source / "0.npz", length or total, 0)
                for number in range(1, total // (length or total)):
                    (source / f"{number}.npz").hardlink_to(source / "0.npz")
                command = sys.executable, "-c", _PEAK_MEMORY, source, EXAMPLES / "vae", out
                peaks.append(int(subprocess.check_output(command)) / 1024)
        _print_growth(name, *peaks)


def video(minutes: int = 1) -> None:
    """Print the peak resident memory for MINUTES of video and for ten times as many. Linux only."""
    peaks = []
    for total in minutes, 10 * minutes:
        with tempfile.TemporaryDirectory() as scratch:
            write_video(file := Path(scratch, "video.mp4"), total * 60 * 30)
            command = sys.executable, "-c", _PEAK_MEMORY, file, EXAMPLES / "vae", f"{scratch}/out"
            peaks.append(int(subprocess.check_output(command)) / 1024)
    _print_growth("one video of 480x270", *peaks)


def buckets(count: int = 10_000) -> None:
    """Print the peak memory for COUNT captioned photos, and for ten times as many. Linux only."""
    shapes = (320, 240), (240, 320), (300, 300), (400, 200), (200, 420)
    for place in ".txt files", "metadata.csv":
        peaks = []
        for total in count, 10 * count:
            with tempfile.TemporaryDirectory() as scratch:
                (source := Path(scratch, "in")).mkdir()
                jpegs = [as_jpeg(Image.new("RGB", shape)) for shape in shapes]
                photos = write_files(source / "photos", jpegs, total)
                captions = {x: f"Photo {x.stem} of an everyday scene. " * 6 for x in photos}
                if place == "metadata.csv":
                    lines = (f"photos/{x.name},{text}\n" for x, text in captions.items())
                    (source / place).write_text("file_name,text\n" + "".join(lines))
                else:
                    for photo, text in captions.items():
                        photo.with_suffix(".txt").write_text(text)
                command = sys.executable, "-c", _BUCKETS_MEMORY, source, Path(scratch, "out")
                peaks.append(int(subprocess.check_output(command)) / 1024)
        _print_growth(f"captions in {place}", *peaks)


def _print_growth(name: str, small: float, large: float) -> None:
    print(f"{name}: {small:.0f} MiB, then {large:.0f} MiB ({large / small - 1:+.1%})")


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
