"""Taskonomy's encoder (Zamir et al., 2018), under the state keys of alexsax/midlevel-reps."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ....common.tensors import Images
from ....io.remote import AnyPath
from ...base import Decoding, Floats, Function, InputSpec, Latents, Model, State
from ...inference.cache import encode_images
from ...inference.copies import shallow_copy
from ...outputs import Outputs
from .decoder import CHANNELS, TaskonomyDecoder, task_decoder
from .weights import HASHES, AbsentWeights

INPUT = InputSpec(256, 256, 3, mean=0.5, std=0.5, fit="crop")
_STRIDE = 16
# By the function that loaded each. They are kept out of the encoders' states, copies and pickles.
_decoders: WeakKeyDictionary[object, TaskonomyDecoder] = WeakKeyDictionary()


class MidLevelEncoder(Model):
    """The base of this encoder and FCN5. It gives 8 channels of `features`, at 1/16 size."""

    option_names = ("group_norm",)
    gpu_batch_pixels = 128 * 256 * 256
    groupnorm: nn.GroupNorm
    decoder_loader: Callable[[], TaskonomyDecoder] | None = None

    def __init__(self, group_norm: bool) -> None:
        super().__init__()
        self.input = INPUT
        self.group_norm = group_norm

    def unnormalized(self, x: torch.Tensor) -> torch.Tensor:
        """Return the features before the final GroupNorm."""
        raise NotImplementedError

    def forward(self, x: torch.Tensor) -> Latents:
        """Return `features`, normalised if `group_norm` is on."""
        # torch's channels_last GroupNorm loses digits where the mean is large beside the spread.
        x = self.unnormalized(x).contiguous()
        return {"features": self.groupnorm(x) if self.group_norm else x}

    def size_problem(self, spec: InputSpec) -> str | None:
        """Refuse sides that would leave fewer than two cells."""
        small = min(spec.height, spec.width) < 2 * _STRIDE
        return f"each side must be at least {2 * _STRIDE}" if small else None

    def latent_bounds(self, field: str) -> tuple[float, float]:
        """Return the bounds that the last ReLU or the GroupNorm sets."""
        if not self.group_norm:
            return 0.0, math.inf
        # None of n standardised values lies more than sqrt(n - 1) from zero.
        cells = math.prod(math.ceil(side / _STRIDE) for side in self.input.shape[:2])
        reach = math.sqrt(cells * CHANNELS / self.groupnorm.num_groups)
        if self.groupnorm.affine:
            if not self.frozen:
                return -math.inf, math.inf
            reach = (reach * self.groupnorm.weight.abs() + self.groupnorm.bias.abs()).max().item()
        return -reach, reach

    def use_task_decoder(self, task: str, source: str | AnyPath) -> None:
        """Decode with a task's decoder, which is loaded from a folder or URL when first used."""
        self.decoder_loader = partial(task_decoder, task, source)

    def decode(self, features: Floats) -> torch.Tensor:
        """Return the task's output, from features that were encoded without the GroupNorm."""
        return self.load_decoder().decode(features)

    def load_decoder(self) -> TaskonomyDecoder:
        """Return the decoder, on this model's device."""
        if (load := self.decoder_loader) is None:
            raise AbsentWeights(
                f"{self.file or self.architecture}: has no decoder. "
                "Name one: load_model(..., decoder='taskonomy:TASK'), or decoder=FILE."
            )
        if load not in _decoders:
            _decoders[load] = load()
        return _decoders[load].to(self.device)

    def export_functions(self) -> tuple[Function, Decoding | None]:
        """Return both functions. With a decoder, the encoder also gives `unnormalized` for it."""
        try:
            decoder = self.load_decoder()
        except AbsentWeights:
            return self.__call__, None

        def encode(x: torch.Tensor) -> Latents:
            x = self.unnormalized(x)
            features = self.groupnorm(x) if self.group_norm else x.clone()
            return {"features": features, "unnormalized": x}

        return encode, Decoding("unnormalized", lambda z: {"output": decoder(z)}, decoder)

    def reconstruct(self, images: Images, *, max_value: float = 255.0) -> torch.Tensor:
        """Return the task's output for the images, bypassing the GroupNorm."""
        encoder = shallow_copy(self)
        encoder.group_norm, encoder.outputs = False, Outputs()
        latents = encode_images(encoder, images, max_value, None, optimise=False)
        return self.decode(latents["features"])


class _Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, width, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, stride, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = nn.Conv2d(width, 4 * width, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(4 * width)
        self.downsample: nn.Module = nn.Identity()
        if channels != 4 * width:
            widen = nn.Conv2d(channels, 4 * width, 1, bias=False)
            self.downsample = nn.Sequential(widen, nn.BatchNorm2d(4 * width))
        elif stride > 1:
            self.downsample = nn.MaxPool2d(1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        shortcut: torch.Tensor = self.downsample(x)
        x = self.bn1(self.conv1(x)).relu_()
        x = self.bn2(self.conv2(x)).relu_()
        x = self.bn3(self.conv3(x))
        return torch.relu_(x + shortcut)


def _stage(channels: int, width: int, blocks: int, last_stride: int) -> nn.Sequential:
    return nn.Sequential(
        _Bottleneck(channels, width, 1),
        *(_Bottleneck(4 * width, width, 1) for _ in range(blocks - 2)),
        _Bottleneck(4 * width, width, last_stride),
    )


class TaskonomyEncoder(MidLevelEncoder):
    """A ResNet-50 with other strides and pooling, whose features are compressed to 8 channels."""

    architecture = "taskonomy"
    telltale_keys = ("compress1.weight", "compress_bn.weight")

    def __init__(self, group_norm: bool = True) -> None:
        super().__init__(group_norm)
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.pool = nn.MaxPool2d(3, 2, ceil_mode=True)
        self.layer1 = _stage(64, 64, 3, last_stride=2)
        self.layer2 = _stage(256, 128, 4, last_stride=2)
        self.layer3 = _stage(512, 256, 6, last_stride=1)
        self.layer4 = _stage(1024, 512, 3, last_stride=1)
        self.compress1 = nn.Conv2d(2048, CHANNELS, 3, 1, 1, bias=False)
        self.compress_bn = nn.BatchNorm2d(CHANNELS)
        self.groupnorm = nn.GroupNorm(CHANNELS, CHANNELS, affine=False)

    def unnormalized(self, x: torch.Tensor) -> torch.Tensor:
        """Return the features before the final GroupNorm."""
        x = self.pool(self.bn1(self.conv1(x)).relu_())
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return torch.relu_(self.compress_bn(self.compress1(x)))

    @classmethod
    def mistaken_file(cls, state: State) -> str | None:
        """Explain a decoder's file."""
        if "deconv8.1.weight" not in state and not {"fc0.weight", "bn0.weight"} <= state.keys():
            return None
        return (
            "is a Taskonomy decoder. Name the encoder; from Python, give this file to "
            "load_decoder, or to load_model as `decoder`."
        )

    def after_loading(self, file: Path) -> None:
        """Pair a file named TASK_encoder... with the TASK_decoder... beside it."""
        if (task := file.name.partition("_encoder")[0]) in HASHES:
            self.use_task_decoder(task, file.parent.resolve())
