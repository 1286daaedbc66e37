import platform
from collections import Counter
from importlib.metadata import version
from typing import Annotated, Any

import torch
import typer

from ..common import accounting
from ..common.episodes import describe_action_order
from ..common.messages import counted, notes_in_summary, say
from ..datasets import Dataset, open_dataset
from ..io.files import local_path
from ..kernels.backends.cuda import gpu_problem
from ..kernels.diagnosis import backend_problems
from ..models import is_model, load_model
from ..models.summary import describe as describe_model
from ..store.files import LOCK, shard_names
from ..store.summary import describe as describe_store
from ..store.summary import describe_labels
from .sources import with_source_options


@with_source_options
def info(
    context: typer.Context,
    path: Annotated[str | None, typer.Argument(help="A store, a model or a source.")] = None,
    *,
    source_options: dict[str, Any],
) -> None:
    """Describe PATH; or, without one, the versions, the devices and which backends work."""
    if path is None:
        _describe_installation()
        return
    context.with_resource(notes_in_summary())
    if is_model(path):
        model = load_model(path)
        lines = describe_model(model) + [f"Note: {note}" for note in model.notes]
    elif ((folder := local_path(path)) / LOCK).is_file() or shard_names(folder):
        lines = describe_store(folder)
    else:
        lines = _describe_source(open_dataset(folder, **source_options))
    for line in lines:
        say(line)


def _describe_source(data: Dataset) -> list[str]:
    images, inputs = counted(len(data), "image"), counted(len(data.inputs), "input")
    lines = [
        f"Source: {data.format}, {images} of {inputs}",
        f"First image: {data.dtype} {data[0].shape}, from 0 to {data.max_value:g}",
        f"Labels: {', '.join(data.label_columns) or 'none'}",
        *describe_labels(data.splits, data.classes),
    ]
    if layouts := Counter(one.layout for one in data.inputs if one.is_episode):
        lines.append(f"Action order: {describe_action_order(layouts, {})}")
    unread = data.all_unread()
    lines += accounting.describe(accounting.ignored_in(unread), unread.get(accounting.METADATA))
    return lines + [f"Note: {note}" for note in data.notes]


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
