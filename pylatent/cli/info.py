import platform
from importlib.metadata import version
from typing import Annotated

import torch
import typer

from ..datasets import Dataset, open_dataset
from ..kernels.cuda import gpu_problem
from ..kernels.diagnosis import backend_problems
from ..messages import counted
from ..models import is_model, load_model
from ..models.summary import describe as describe_model
from ..paths import local_path
from ..store.files import LOCK, shard_names
from ..store.summary import describe as describe_store


def info(
    path: Annotated[str | None, typer.Argument(help="A store, a model or a source.")] = None,
) -> None:
    """Describe PATH; or, without one, the versions, the devices and which backends work."""
    if path is None:
        _describe_installation()
        return
    folder = local_path(path)
    if is_model(path):
        lines = describe_model(load_model(path))
    elif (folder / LOCK).is_file() or shard_names(folder):
        lines = describe_store(folder)
    else:
        lines = _describe_source(open_dataset(folder))
    for line in lines:
        typer.echo(typer.format_filename(line))


def _describe_source(data: Dataset) -> list[str]:
    classes = f"; {len(data.classes):,} classes" if data.classes else ""
    images, inputs = counted(len(data), "image"), counted(len(data.inputs), "input")
    return [
        f"Source: {data.format}, {images} of {inputs}",
        f"First image: {data.dtype} {data[0].shape}, from 0 to {data.max_value:g}",
        f"Labels: {', '.join(data.label_columns) or 'none'}{classes}",
    ]


def _describe_installation() -> None:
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
