"""What a result was measured on."""

import platform
import subprocess
from importlib.metadata import version
from typing import Any

import torch

from pylatent.kernels.cpu import INSTRUCTION_SETS


def describe_machine(*packages: str) -> dict[str, Any]:
    return {
        "cpu": torch.cpu.get_capabilities()["cpu_name"],
        "threads": torch.get_num_threads(),
        "instruction_set": INSTRUCTION_SETS[0],
        "python": platform.python_version(),
        **{package: version(package) for package in ("pylatent", "torch", "numpy", *packages)},
        "commit": subprocess.getoutput("git describe --always --dirty"),
    }
