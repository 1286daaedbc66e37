"""The JSON file: a section a key, each with the machine and commit that it was measured on."""

import json
import platform
import subprocess
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

import torch

from pylatent.io.atomic import write_atomic
from pylatent.kernels.backends.cpu import INSTRUCTION_SETS
from pylatent.kernels.backends.cuda import gpu_problem

from .contest import Table
from .subjects import ROOT

_PACKAGES = (
    "pylatent", "torch", "numpy", "pillow", "triton", "torchvision", "kornia", "opencv-python",
    "opencv-python-headless", "onnxruntime", "openvino", "nvidia-dali-cuda120",
    "nvidia-dali-cuda130", "cvcuda-cu12", "cvcuda-cu13", "spdl-io", "simplejpeg",
)  # fmt: skip


Outcome = Literal["passed", "failed", "done", "error", "timed out", "not run"]


class Step(TypedDict):
    """How a part of `make gpu-check` ended. A test has passed, and a benchmark is done."""

    outcome: Outcome
    seconds: int
    note: str


class Section(TypedDict):
    hardware: dict[str, Any]
    versions: dict[str, str]
    commit: str
    rounds: int
    tables: dict[str, Table]
    seconds: NotRequired[int]
    absent: NotRequired[str]  # why there are no tables
    steps: NotRequired[dict[str, Step]]


Results = dict[str, Section]


def new_section(rounds: int) -> Section:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    hardware = {
        "cpu": torch.cpu.get_capabilities()["cpu_name"],
        "threads": torch.get_num_threads(),
        "instruction_set": INSTRUCTION_SETS[0],
        "gpu": None if gpu_problem() else torch.cuda.get_device_name(0),
    }
    git = "git describe --always --dirty 2>/dev/null || echo unknown"
    commit = subprocess.check_output(git, shell=True, cwd=ROOT, text=True).strip()
    return Section(hardware=hardware, versions=versions, commit=commit, rounds=rounds, tables={})


def all_tables(results: Results) -> dict[str, Table]:
    return {key: table for part in results.values() for key, table in part["tables"].items()}


def load(file: Path) -> Results:
    results: Results = json.loads(file.read_text())
    return results


def save(results: Results, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(file, f"{json.dumps(results, indent=1)}\n".encode())
