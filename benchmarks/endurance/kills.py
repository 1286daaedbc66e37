"""The real command, killed at random moments."""

import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

import pylatent

from .episodes import EXAMPLES, write_episode

# Small units, so that a short job has many moments at which to be killed.
_IN_SMALL_UNITS = """
import pylatent.cli, pylatent.extraction.plan
pylatent.extraction.plan.UNIT_ROWS = 128
pylatent.cli.main()
"""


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


def kills(count: int = 50, seed: int = 0, devices: str = "cpu cpu,cpu") -> None:
    """Send SIGKILL at random moments, rerun each time, and compare with one clean run."""
    draws = random.Random(seed)
    with tempfile.TemporaryDirectory() as scratch:
        source, out = Path(scratch, "in"), Path(scratch, "out")
        for number, frames in enumerate([1, 700, 3, 90, 2500, 0, 40, 1000]):
            write_episode(source / f"{number}.npz", frames, number)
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
