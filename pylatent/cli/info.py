import platform
from importlib.metadata import version

import torch
import typer

from ..kernels.cuda import gpu_problem
from ..kernels.diagnosis import backend_problems


def info() -> None:
    """Show the versions, the devices, and which backends work."""
    typer.echo(f"pylatent {version('pylatent')}")
    typer.echo(f"torch {torch.__version__}, Python {platform.python_version()}")
    typer.echo(f"CPU: {platform.machine()}, {torch.get_num_threads()} threads")
    if reason := gpu_problem():
        typer.echo(f"GPU: none ({reason})")
    else:
        for number in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(number)
            typer.echo(f"GPU cuda:{number}: {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB")
    typer.echo("Backends:")
    for name, problem in backend_problems().items():
        typer.echo(f"  {name:<13} {f'no: {problem}' if problem else 'works'}")
