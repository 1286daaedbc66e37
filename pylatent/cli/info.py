import os
import platform
from collections import Counter
from typing import Annotated, Any

import typer

from ..common import accounting
from ..common.episodes import describe_action_order
from ..common.messages import counted, notes_in_summary, say
from .sources import with_source_options
from .startup import load_torch


@with_source_options
def info(
    context: typer.Context,
    path: Annotated[
        str | None, typer.Argument(metavar="PATH", help="A store, a model or a source of images.")
    ] = None,
    *,
    source_options: dict[str, Any],
) -> None:
    """Describe PATH; or, without one, the versions, the devices and which backends work."""
    from ..io.locations import locate
    from ..store.summary import describe
    from ..store.versions import is_store

    context.with_resource(notes_in_summary())
    if path is None:
        return _describe_installation()
    if is_store(locate(path)):
        return say(*describe(locate(path)))
    load_torch()
    from ..models import is_model, load_model
    from ..models.summary import describe as describe_model

    # Checkpoints are often named *.tar, but are not tar archives.
    if is_model(path) and not _is_tar(path):
        model = load_model(path)
        return say(*describe_model(model), *(f"Note: {note}" for note in model.notes))
    return _describe_source(path, source_options)


def _is_tar(name: str) -> bool:
    import tarfile

    from ..io.locations import locate
    from ..io.remote import as_path

    if not name.lower().endswith(".tar"):
        return False
    return (file := as_path(locate(name))).is_file() and tarfile.is_tarfile(os.fspath(file))


def _describe_source(path: str, options: dict[str, Any]) -> None:
    from ..datasets import open_dataset
    from ..datasets.cameras import by_step
    from ..store.summary import describe_labels

    data = open_dataset(path, **options)
    images = counted(len(data), "image")
    episodes, noun = by_step(data).inputs, "episode" if data.has_episodes else "file"
    inputs = counted(sum(len(source.paths) for source in episodes), noun)
    lines = [
        f"Source: {data.format}, {images} in {inputs}",
        f"First image: {data.dtype} {data[0].shape}, from 0 to {data.max_value:g}",
        f"Labels: {', '.join(data.label_columns) or 'none'}",
        *describe_labels(data.splits, data.classes),
    ]
    if cameras := data.recipe.get("cameras"):
        lines.append(f"Cameras: {', '.join(cameras)}")
    layouts = Counter(source.layout for source in episodes if source.layout)
    if order := describe_action_order(layouts, {}):
        lines.append(f"Action order: {order}")
    unread = by_step(data).all_unread()
    lines += accounting.describe(accounting.ignored_in(unread), unread.get(accounting.METADATA))
    say(*lines, *(f"Note: {note}" for note in data.notes))


def _describe_installation() -> None:
    load_torch()
    import torch

    from .. import __version__
    from ..common.gpus import card_problem
    from ..images.batch import libjpeg_version
    from ..kernels.backends.cuda import gpu_problem
    from ..kernels.diagnosis import backend_problems

    say(f"pylatent {__version__}")
    say(f"torch {torch.__version__}, Python {platform.python_version()}")
    say(f"CPU: {platform.machine()}, {torch.get_num_threads()} threads")
    if reason := gpu_problem():
        say(f"GPU: none ({reason})")
    else:
        for number in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(number)
            say(f"GPU cuda:{number}: {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB")
            if problem := card_problem(f"cuda:{number}"):
                say(f"  It does not work: {problem}. Extract with --devices cpu")
    if libjpeg_version:
        say(f"JPEG decoder: libjpeg-turbo {libjpeg_version}")
    else:
        say(
            "JPEG decoder: Pillow, which is slower, since libjpeg-turbo was not found. "
            "Install that (libjpeg-dev on Debian), and then pylatent again"
        )
    say("Backends:")
    for name, problem in backend_problems().items():
        say(f"  {name:<13} {f'no: {problem}' if problem else 'works'}")
