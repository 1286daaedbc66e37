"""`load_model`: from a name to a model."""

from functools import partial
from pathlib import Path

import torch

from ..common.messages import notes_log
from ..common.threads import serial_if_forked
from ..errors import PylatentError, cause
from .base import Model
from .checkpoints.detect import decoder_from, model_from
from .checkpoints.specs import apply_specs
from .names import Checkpoint, find_checkpoint, split_library
from .names import Name as Name
from .zoo.autoencoder_kl import DiffusersVAE
from .zoo.taskonomy.decoder import TaskonomyDecoder
from .zoo.taskonomy.encoder import TaskonomyEncoder, TaskonomyEncoders
from .zoo.taskonomy.midlevel import DecoderSource, MidLevelEncoder
from .zoo.taskonomy.weights import HASHES, Weights, files_in, locate, parse_tasks, task_file
from .zoo.timm_encoder import TimmEncoder

Device = str | torch.device


@serial_if_forked()
def load_model(
    path: Name,
    device: Device = "cpu",
    trainable: bool = False,
    *,
    weights: Weights | None = None,
    group_norm: bool | None = None,
    decoder: Name | None = None,
) -> Model:
    """Load a checkpoint, a model's folder, taskonomy:TASK[,TASK], timm:NAME or diffusers:NAME.

    No code from any file is run. The model is frozen, and stays in eval mode, unless `trainable`.
    FILE#MEMBER chooses among a checkpoint's networks. The model's `notes` are logged as warnings.

    Args:
        weights: a folder or base URL to take Taskonomy's files from.
        group_norm: Taskonomy's and FCN5's last layer. On, unless the model was saved with it off.
        decoder: for those two, what `load_decoder` takes. taskonomy:TASK has its own.
    """
    hub, name = split_library(path)
    _check_device(device)
    if weights is not None and "taskonomy" not in (hub, decoder and split_library(decoder)[0]):
        raise PylatentError(f"`weights`: is for taskonomy:TASK, not for {path}. Leave it out.")
    model: Model
    if hub == "taskonomy":
        tasks, source = parse_tasks(name), locate(weights)
        encoders = {task: _task_encoder(task, source, device) for task in tasks}
        model = encoders[tasks[0]] if len(tasks) == 1 else TaskonomyEncoders(encoders)
        model.notes = tuple(note for encoder in encoders.values() for note in encoder.notes)
    elif hub:
        with torch.random.fork_rng(devices=[]):  # their layers start out random
            model = (TimmEncoder if hub == "timm" else DiffusersVAE)(name).to(device).train()
    else:
        model = _file_model(find_checkpoint(name), device)
    if isinstance(model, MidLevelEncoder | TaskonomyEncoders):
        if group_norm is not None:
            model.group_norm = bool(group_norm)
    elif group_norm is False:
        raise PylatentError(f"{path}: has no final GroupNorm to turn off. Leave the option out.")
    if decoder is not None:
        if not isinstance(model, MidLevelEncoder):
            raise PylatentError(f"{path}: is not one Taskonomy or FCN5 encoder. Give no decoder.")
        if split_library(decoder)[0]:
            model.decoder_source = DecoderSource(partial(load_decoder, decoder, weights=weights))
        else:
            file, member = find_checkpoint(decoder)
            checkpoint = Checkpoint(file.resolve(), member)
            model.decoder_source = DecoderSource(partial(decoder_from, checkpoint, "cpu"))
    for note in model.notes:
        notes_log.warning(note)
    return model if trainable else model.freeze()


@serial_if_forked()
def load_decoder(
    path: Name, device: Device = "cpu", *, weights: Weights | None = None
) -> TaskonomyDecoder:
    """A Taskonomy decoder, frozen, from a checkpoint or taskonomy:TASK."""
    hub, name = split_library(path)
    _check_device(device)
    if not hub:
        return decoder_from(find_checkpoint(name), device)
    if hub != "taskonomy" or "," in name:
        raise PylatentError(f"{path}: is not a decoder. Name a file, or one taskonomy:TASK.")
    file = task_file(parse_tasks(name)[0], "decoder", locate(weights))
    return decoder_from(Checkpoint(file), device)


def _check_device(device: Device) -> None:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:  # the second from a torch without CUDA
        raise PylatentError(
            f"device {device}: cannot be used ({cause(error)}). Use cpu, or see `pylatent info`."
        ) from error


def _file_model(checkpoint: Checkpoint, device: Device) -> Model:
    model, file = model_from(checkpoint, device), checkpoint.file
    apply_specs(model, file)
    task = file.name.partition("_encoder")[0]
    if isinstance(model, TaskonomyEncoder) and task in HASHES:
        _pair_with_decoder(model, task, file.parent.resolve())
    return model


def _task_encoder(task: str, source: str | Path, device: Device) -> MidLevelEncoder:
    file = task_file(task, "encoder", source)
    model = model_from(Checkpoint(file), device)
    if not isinstance(model, MidLevelEncoder):
        raise PylatentError(f"{file}: is a {model.architecture} model. Put the encoder there.")
    if isinstance(source, Path):
        model.notes += tuple(
            f"taskonomy:{task}: {file.name} was loaded, not {other.name} beside it. "
            f"For that one, name {other} as the model."
            for other in files_in(source, task, "encoder")
            if other != file
        )
    _pair_with_decoder(model, task, source)
    return model


def _pair_with_decoder(model: MidLevelEncoder, task: str, source: str | Path) -> None:
    model.task = task
    model.decoder_source = DecoderSource(partial(load_decoder, f"taskonomy:{task}", weights=source))
