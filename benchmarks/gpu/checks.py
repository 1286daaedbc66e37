"""What must pass on a GPU: each file of tests/gpu, and the CUDA kernel under compute-sanitizer."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from ..harness.record import Outcome
from ..harness.subjects import ROOT

Check = Callable[[], tuple[Outcome, str]]  # its outcome, and what a reader needs to know

SANITIZED = "tests/gpu/test_gpu_kernels.py::test_random_cases_give_the_documented_bits[cuda]"
_PYTEST = sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"
_SANITIZER_OPTIONS = (
    "--tool=memcheck",
    "--padding=32",
    "--error-exitcode=1",
    "--report-api-errors=no",  # torch probes the driver with calls that may fail
    "--launch-timeout=0",  # importing torch on a busy machine can outlast the default
)
# What it prints when it has checked nothing, as in some containers.
_SANITIZER_REFUSALS = "Device not supported", "terminated before first instrumented API call"


def all_checks() -> dict[str, Check]:
    files = sorted((ROOT / "tests/gpu").glob("test_*.py"))
    tests = {str(file.relative_to(ROOT)): partial(run_tests, file) for file in files}
    return {**tests, "compute-sanitizer": run_sanitizer}


def run_tests(file: Path) -> tuple[Outcome, str]:
    """Run a file of tests, where a skip counts as a failure."""
    status, output = _run([*_PYTEST, "--durations=3", str(file)])
    return "failed" if status else "passed", _last_line(output)


def run_sanitizer() -> tuple[Outcome, str]:
    """Look for accesses that are out of bounds or misaligned, on random shapes and strides."""
    if not (program := shutil.which("compute-sanitizer")):
        return "not run", "compute-sanitizer is not on PATH. It comes with the CUDA toolkit."
    # Without torch's cache each tensor is an allocation of its own, whose ends the tool knows.
    command = program, *_SANITIZER_OPTIONS, *_PYTEST, SANITIZED
    status, output = _run(command, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    for refusal in _SANITIZER_REFUSALS:
        if refusal in output:
            return "not run", f'compute-sanitizer checked nothing. It says "{refusal}".'
    return "failed" if status else "passed", _last_line(output)


def _run(command: Sequence[str], **variables: str) -> tuple[int, str]:
    """Run a command, printing as it goes so that a timeout loses nothing."""
    variables |= {"PYLATENT_TEST_REQUIRE_GPU": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        assert process.stdout
        output = b""
        while chunk := os.read(process.stdout.fileno(), 1 << 16):
            sys.stdout.buffer.write(chunk)
            output += chunk
    return process.returncode, output.decode(errors="replace")


def _last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2].strip("= ")
