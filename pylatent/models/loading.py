"""`load_model`: from a name to a model."""

from functools import partial

import torch

from ..common.collector import collector_paused
from ..common.messages import notes_log
from ..common.threads import serial_if_forked
from ..errors import PylatentError, cause
from ..io.remote import strictly
from .base import Device, Model
from .checkpoints.detect import model_from
from .checkpoints.read import Checkpoint
from .checkpoints.specs import apply_specs
from .names import Name, find_checkpoint, hub_names, split_hub
from .outputs import Fields
from .zoo import ARCHITECTURES, HUBS
from .zoo.taskonomy.decoder import TaskonomyDecoder, decoder_from, task_decoder
from .zoo.taskonomy.encoder import MidLevelEncoder
from .zoo.taskonomy.weights import Weights, locate, parse_tasks


@serial_if_forked()
def load_model(
    path: Name,
    device: Device = "cpu",
    trainable: bool = False,
    *,
    weights: Weights | None = None,
    group_norm: bool | None = None,
    decoder: Name | None = None,
    fields: Fields | None = None,
    normalize: bool = False,
) -> Model:
    """Load a checkpoint, a model's folder, taskonomy:TASK[,TASK], or a library's model.

    The last is timm:NAME, transformers:NAME or diffusers:NAME, and on the hub may end in @REVISION.
    A path may be a URL, such as s3://bucket/vae.
    No code from any file is run. The model is frozen, and stays in eval mode, unless `trainable`.
    FILE#MEMBER chooses among a checkpoint's networks. The model's `notes` are logged as warnings.

    Args:
        weights: your own checkpoint for timm or diffusers, or the folder or URL of Taskonomy's.
        group_norm: Taskonomy's and FCN5's last layer. On, unless the model was saved with it off.
        decoder: for those two, what `load_decoder` takes. taskonomy:TASK has its own.
        fields: the latents to give. timm and transformers have `patches` besides `features`.
        normalize: whether to scale each embedding, and each token, to unit length.
    """
    (prefix, name), (decoder_prefix, _) = split_hub(path), split_hub(decoder or "")
    _check_device(device)
    takers = {key for key, hub in HUBS.items() if hub.takes_weights}
    if weights is not None and not takers & {prefix, decoder_prefix}:
        raise PylatentError(f"`weights`: is for {hub_names(takers)}, not for {path}. Leave it out.")
    if prefix:
        options = {"weights": weights} if prefix in takers else {}
        # A library's layers start out random.
        with torch.random.fork_rng(devices=[]), collector_paused():
            model = HUBS[prefix].load(name, **options).to(device).train()
    else:
        checkpoint = find_checkpoint(name)
        model = model_from(checkpoint, ARCHITECTURES, device)
        with strictly(checkpoint.file):
            apply_specs(model, checkpoint.file)
    if group_norm is not None and "group_norm" in model.option_names:
        setattr(model, "group_norm", bool(group_norm))  # noqa: B010
    elif group_norm is False:
        raise PylatentError(f"{path}: has no final GroupNorm to turn off. Leave the option out.")
    if decoder is not None:
        if not isinstance(model, MidLevelEncoder):
            raise PylatentError(f"{path}: is not one Taskonomy or FCN5 encoder. Give no decoder.")
        if not decoder_prefix:  # checked now, and found later from any working folder
            file, member = find_checkpoint(decoder)
            decoder = str(Checkpoint(file.resolve(), member))
        model.decoder_loader = partial(load_decoder, decoder, weights=weights)
    model = model.with_outputs(fields, normalize)
    for note in model.notes:
        notes_log.warning(note)
    return model if trainable else model.freeze()


@serial_if_forked()
def load_decoder(
    path: Name, device: Device = "cpu", *, weights: Weights | None = None
) -> TaskonomyDecoder:
    """Load a Taskonomy decoder, frozen, from a checkpoint or taskonomy:TASK."""
    prefix, name = split_hub(path)
    _check_device(device)
    if not prefix:
        return decoder_from(find_checkpoint(name)).to(device)
    if prefix != "taskonomy" or "," in name:
        raise PylatentError(f"{path}: is not a decoder. Name a file, or one taskonomy:TASK.")
    return task_decoder(parse_tasks(name)[0], locate(weights)).to(device)


def _check_device(device: Device) -> None:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:  # the second from a torch without CUDA
        raise PylatentError(
            f"`device='{device}'`: cannot be used ({cause(error)}). "
            "Use cpu, or see `pylatent info`."
        ) from error
