"""`load_model`: from a name to a model."""

import os
import re
from functools import partial
from pathlib import Path

import torch

from ..errors import PylatentError, cause
from ..kernels.threads import serial_if_forked
from .autoencoder_kl import DiffusersVAE
from .base import Model
from .matching import decoder_from, model_from
from .midlevel import DecoderSource, MidLevelEncoder
from .specs import MODEL_FILE, apply_specs
from .taskonomy import TaskonomyEncoder, TaskonomyEncoders
from .taskonomy_decoder import TaskonomyDecoder
from .taskonomy_files import HASHES, Weights, locate, parse_tasks, task_file
from .timm_encoder import TimmEncoder

Name = str | os.PathLike[str]
Device = str | torch.device

_PREFIXED = re.compile(r"(taskonomy|timm|diffusers):(.*)", re.DOTALL)
_SUFFIXES = (".pt", ".pth", ".ckpt", ".dat", ".tar", ".safetensors")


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

    Args:
        weights: a folder or base URL to take Taskonomy's files from.
        group_norm: Taskonomy's and FCN5's last layer. On, unless the model was saved with it off.
        decoder: for those two, what `load_decoder` takes. taskonomy:TASK has its own.
    """
    hub, name = _split(path)
    _check_device(device)
    if weights is not None and "taskonomy" not in (hub, decoder and _split(decoder)[0]):
        raise PylatentError(f"--weights: is for taskonomy:TASK, not for {path}. Leave it out.")
    model: Model
    if hub == "taskonomy":
        tasks, source = parse_tasks(name), locate(weights)
        encoders = {task: _task_encoder(task, source, device) for task in tasks}
        model = encoders[tasks[0]] if len(tasks) == 1 else TaskonomyEncoders(encoders)
    elif hub:
        with torch.random.fork_rng(devices=[]):  # their layers start out random
            model = (TimmEncoder if hub == "timm" else DiffusersVAE)(name).to(device).train()
    else:
        model = _file_model(_checkpoint(name), device)
    if isinstance(model, MidLevelEncoder | TaskonomyEncoders):
        if group_norm is not None:
            model.group_norm = bool(group_norm)
    elif group_norm is False:
        raise PylatentError(f"{path}: has no final GroupNorm to turn off. Leave the option out.")
    if decoder is not None:
        if not isinstance(model, MidLevelEncoder):
            raise PylatentError(f"{path}: is not one Taskonomy or FCN5 encoder. Give no decoder.")
        named = decoder if _split(decoder)[0] else _checkpoint(os.fspath(decoder)).resolve()
        model.decoder_source = DecoderSource(partial(load_decoder, named, weights=weights))
    return model if trainable else model.freeze()


@serial_if_forked()
def load_decoder(
    path: Name, device: Device = "cpu", *, weights: Weights | None = None
) -> TaskonomyDecoder:
    """A Taskonomy decoder, frozen, from a checkpoint or taskonomy:TASK."""
    hub, name = _split(path)
    _check_device(device)
    if not hub:
        return decoder_from(_checkpoint(name), device)
    if hub != "taskonomy" or "," in name:
        raise PylatentError(f"{path}: is not a decoder. Name a file, or one taskonomy:TASK.")
    return decoder_from(task_file(parse_tasks(name)[0], "decoder", locate(weights)), device)


def is_model(path: Name) -> bool:
    """Whether this looks like a name for `load_model`, rather than like data."""
    hub, name = _split(path)
    file = Path(name).expanduser()
    if hub or (file / MODEL_FILE).is_file():
        return True
    return file.is_file() and file.suffix.lower() in (*_SUFFIXES, ".json")


def _check_device(device: Device) -> None:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:  # the second from a torch without CUDA
        raise PylatentError(
            f"device {device}: cannot be used ({cause(error)}). Use cpu, or see `pylatent info`."
        ) from error


def _split(path: Name) -> tuple[str, str]:
    match = _PREFIXED.fullmatch(os.fspath(path))
    return (match[1], match[2].strip()) if match else ("", os.fspath(path))


def _checkpoint(name: str) -> Path:
    file = Path(name).expanduser()
    if not file.exists():
        raise PylatentError(
            f"{file}: no such file or folder. Check the model's path, or name taskonomy:TASK, "
            "timm:NAME or diffusers:NAME."
        )
    if file.is_dir() and not (file / MODEL_FILE).is_file():
        raise PylatentError(
            f"{file}: holds no {MODEL_FILE}. Name the checkpoint file itself, or put timm: or "
            "diffusers: before a folder of theirs."
        )
    return file / MODEL_FILE if file.is_dir() else file


def _file_model(file: Path, device: Device) -> Model:
    model = model_from(file, device)
    apply_specs(model, file)
    task = file.name.partition("_encoder")[0]
    if isinstance(model, TaskonomyEncoder) and task in HASHES:
        _pair_with_decoder(model, task, file.parent.resolve())
    return model


def _task_encoder(task: str, source: str | Path, device: Device) -> MidLevelEncoder:
    file = task_file(task, "encoder", source)
    model = model_from(file, device)
    if not isinstance(model, MidLevelEncoder):
        raise PylatentError(f"{file}: is a {model.architecture} model. Put the encoder there.")
    _pair_with_decoder(model, task, source)
    return model


def _pair_with_decoder(model: MidLevelEncoder, task: str, source: str | Path) -> None:
    model.task = task
    model.decoder_source = DecoderSource(partial(load_decoder, f"taskonomy:{task}", weights=source))
