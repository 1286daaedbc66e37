"""Taskonomy's decoders, from an encoder's un-normalised features to its task's output."""

from functools import partial
from typing import Self

import torch
from torch import nn

from ....common.messages import notes_log
from ....common.tensors import CPU, as_tensor
from ....common.threads import serial_if_forked
from ....errors import PylatentError
from ....io.remote import AnyPath
from ...base import Floats, State, decode_in_batches
from ...checkpoints.detect import build_network, chosen_state, prefixes_of
from ...checkpoints.read import Checkpoint
from ...inference.precision import precision_context
from .weights import task_file

CHANNELS = 8
_WIDTHS = {
    **{"conv2": 1024, "conv3": 1024, "conv4": 512, "conv5": 256, "conv6": 256, "conv7": 128},
    **{"deconv8": 64, "conv9": 64, "deconv10": 32, "conv11": 32, "deconv12": 16, "conv13": 32},
    "deconv14": 16,
}
_SEMANTIC_CLASSES = 17  # segment_semantic's output, alone among the maps, is logits
_HIDDEN = CHANNELS * 16 * 16
_BATCH_SIZE = 16
_TELLTALE_KEYS = "deconv8.1.weight", "fc0.weight"


def _stage(name: str, before: int, after: int) -> nn.Sequential:
    layers: list[nn.Module] = [nn.Conv2d(before, after, 3, 1, 1, bias=False)]
    if name.startswith("deconv"):
        # The last row and column are dropped. The usual padding would drop the first.
        grow = nn.ConvTranspose2d(before, after, 3, 2, bias=False)
        layers = [nn.Identity(), grow, nn.ZeroPad2d((0, -1, 0, -1))]
    return nn.Sequential(*layers, nn.BatchNorm2d(after), nn.LeakyReLU(0.2, inplace=True))


class TaskonomyDecoder(nn.Module):
    """A decoder to a map of `outputs` channels, or with `classifier` to that many logits."""

    architecture = "taskonomy-decoder"

    def __init__(self, outputs: int = 3, classifier: bool = False) -> None:
        super().__init__()
        self.classifier = classifier
        if classifier:
            self.fc0 = nn.Linear(_HIDDEN, _HIDDEN, bias=False)
            self.bn0 = nn.BatchNorm1d(_HIDDEN)
            self.relu = nn.ReLU()
            self.fc2 = nn.Linear(_HIDDEN, outputs)
            return
        before = CHANNELS
        for name, after in _WIDTHS.items():
            self.add_module(name, _stage(name, before, after))
            before = after
        squash = nn.Identity() if outputs == _SEMANTIC_CLASSES else nn.Tanh()
        self.decoder_output = nn.Sequential(nn.Conv2d(before, outputs, 3, 1, 1), squash)

    @classmethod
    def sized_for(cls, state: State) -> Self:
        """Build a decoder of the kind and size that `state` has."""
        if "fc0.weight" in state:
            return cls(len(state.get("fc2.weight", range(1000))), classifier=True)
        return cls(len(state["decoder_output.0.weight"]))

    def forward(self, x: torch.Tensor, allow_normalized: bool = False) -> torch.Tensor:
        """Decode a batch. Raise if its features have been through the encoder's GroupNorm."""
        # The encoder ends in a ReLU, and the GroupNorm centres what it gives on zero.
        if not allow_normalized and not torch.compiler.is_compiling() and (x < 0).any():
            raise PylatentError(
                "decode: these features have negative values, so they have been through the "
                "GroupNorm, which the decoder was trained without. "
                "Encode with group_norm=False, or call reconstruct."
            )
        if self.classifier:
            x = x.permute(0, 2, 3, 1).flatten(1)
        for layer in self.children():
            x = layer(x)
        return x

    def decode(self, features: Floats) -> torch.Tensor:
        """Decode (N, 8, H, W) or (8, H, W), in bounded batches and without gradients."""
        x = as_tensor(features).to(next(self.parameters()))
        shape = (CHANNELS, 16, 16) if self.classifier else (CHANNELS, "H", "W")
        with precision_context(x.device):
            return decode_in_batches(self, x, "features", shape, _BATCH_SIZE)


@serial_if_forked()
def decoder_from(checkpoint: Checkpoint) -> TaskonomyDecoder:
    """Load a decoder from a checkpoint, frozen and on the CPU."""
    state, notes = chosen_state(checkpoint, partial(prefixes_of, _TELLTALE_KEYS))
    decoder: TaskonomyDecoder = build_network(TaskonomyDecoder, checkpoint.file, state, CPU)
    for note in notes:
        notes_log.warning(note)
    return decoder.requires_grad_(False).eval()


def task_decoder(task: str, source: str | AnyPath) -> TaskonomyDecoder:
    """Load a task's decoder from a folder or a base URL."""
    return decoder_from(Checkpoint(task_file(task, "decoder", source)))
