"""The part of `make gpu-check` that follows the build: `python -m benchmarks.gpu`."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import torch
import typer

from pylatent.kernels.backends.cuda import gpu_problem

from ..harness.record import new_section
from ..reporting import report
from .cases import CASES
from .checks import all_checks
from .runner import run_check


def main(
    out: Annotated[Path, typer.Option(help="Write the results here, as JSON.")],
    seconds: Annotated[float, typer.Option(help="Stop after this long.")] = 460,
    only: Annotated[str, typer.Option(help="Run the steps whose names contain this.")] = "",
) -> None:
    """Run the GPU tests, compute-sanitizer and the benchmarks. Only the first two can fail it."""
    checks = {name: check for name, check in all_checks().items() if only in name}
    cases = [case for case in CASES if only in case.name]
    if not (checks or cases):
        names = "; ".join([*all_checks(), *(case.name for case in CASES)])
        sys.exit(f"error: no step has {only!r} in its name. The steps are: {names}.")
    if reason := gpu_problem():
        sys.exit(f"error: the GPU check cannot run: {reason}.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the steps are ended too
    section = new_section(rounds=1)
    passed = run_check(checks, cases, torch.device("cuda:0"), section, out, seconds)
    print(report.page({"gpu": section}))
    sys.exit(0 if passed else "error: the GPU check failed. See the table of steps.")


typer.run(main)
