"""The World Models VAE (Ha and Schmidhuber, 2018), under the state keys of its two torch ports."""

from itertools import pairwise
from typing import Self

import torch
from torch import nn

from ..base import VAE, State
from ..inputs import InputSpec

_FEATURES = 1024  # 256 channels of 2x2


def _convolutions(channels: int) -> list[nn.Module]:
    widths = (channels, 32, 64, 128, 256)
    return [nn.Conv2d(before, after, 4, 2) for before, after in pairwise(widths)]


def _transposed_convolutions(channels: int) -> list[nn.Module]:
    widths = pairwise((_FEATURES, 128, 64, 32, channels))
    return [
        nn.ConvTranspose2d(before, after, kernel, 2)
        for (before, after), kernel in zip(widths, (5, 5, 6, 6), strict=True)
    ]


def _with_relus(layers: list[nn.Module]) -> nn.Sequential:
    return nn.Sequential(*(step for layer in layers for step in (layer, nn.ReLU(inplace=True))))


class WorldModelsVAE(VAE):
    """zhoubin-me/WorldModels. hardmaru's vae.json is the same network, once converted."""

    architecture = "world-models"

    def __init__(self, latent_size: int = 64, channels: int = 3) -> None:
        super().__init__()
        self.input = InputSpec(64, 64, channels)
        self.latent_size = latent_size
        self.encoder = _with_relus(_convolutions(channels))
        self.mu = nn.Linear(_FEATURES, latent_size)
        self.logvar = nn.Linear(_FEATURES, latent_size)
        self.h = nn.Linear(latent_size, _FEATURES)
        self.decoder = _with_relus(_transposed_convolutions(channels))[:-1]
        self.stock_layers = repr(self)

    @classmethod
    def sized_for(cls, state: State) -> Self:
        return cls(state["mu.weight"].shape[0], state["encoder.0.weight"].shape[1])

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        features = self.encoder(x).flatten(1)
        return {"mu": self.mu(features), "logvar": self.logvar(features)}

    def logits(self, z: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.decoder(self.h(z)[..., None, None])
        return logits


class CtallecVAE(VAE):
    """ctallec/world-models: its head gives log sigma, and its decoder starts with a ReLU."""

    architecture = "world-models-ctallec"

    def __init__(self, latent_size: int = 32, channels: int = 3) -> None:
        super().__init__()
        self.input = InputSpec(64, 64, channels)
        self.latent_size = latent_size
        self.encoder = nn.ModuleDict(
            {f"conv{n}": layer for n, layer in enumerate(_convolutions(channels), 1)}
            | {head: nn.Linear(_FEATURES, latent_size) for head in ("fc_mu", "fc_logsigma")}
        )
        self.decoder = nn.ModuleDict(
            {"fc1": nn.Linear(latent_size, _FEATURES)}
            | {f"deconv{n}": layer for n, layer in enumerate(_transposed_convolutions(channels), 1)}
        )
        self.stock_layers = repr(self)

    @classmethod
    def sized_for(cls, state: State) -> Self:
        return cls(state["encoder.fc_mu.weight"].shape[0], state["encoder.conv1.weight"].shape[1])

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        *convolutions, mu, log_sigma = self.encoder.values()
        for convolution in convolutions:
            x = convolution(x).relu_()
        features = x.flatten(1)
        return {"mu": mu(features), "logvar": 2 * log_sigma(features)}

    def logits(self, z: torch.Tensor) -> torch.Tensor:
        linear, *convolutions = self.decoder.values()
        x: torch.Tensor = linear(z)[..., None, None]
        for convolution in convolutions:
            x = convolution(x.relu_())
        return x
