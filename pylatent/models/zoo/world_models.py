"""The World Models VAE (Ha and Schmidhuber, 2018), under the state keys of its two torch ports."""

from itertools import pairwise
from typing import Any, Self, cast

import torch
from torch import nn

from ..base import VAE, Latents, NativeLayers, State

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
    """The port in zhoubin-me/WorldModels. hardmaru's vae.json is the same, once converted."""

    architecture = "world-models"
    decoder_names = ("h", "decoder")

    def __init__(self, latent_size: int = 64, channels: int = 3, size: int = 64) -> None:
        super().__init__(latent_size, channels, size)
        self.encoder = _with_relus(_convolutions(channels))
        self.mu = nn.Linear(_FEATURES, latent_size)
        self.logvar = nn.Linear(_FEATURES, latent_size)
        self.h = nn.Linear(latent_size, _FEATURES)
        self.decoder = _with_relus(_transposed_convolutions(channels))[:-1]

    @classmethod
    def sized_for(cls, state: State) -> Self:
        """Read the latent size and the channels from the weights."""
        return cls(state["mu.weight"].shape[0], state["encoder.0.weight"].shape[1])

    def forward(self, x: torch.Tensor) -> Latents:
        """Return `mu` and `logvar`."""
        features = self.encoder(x).flatten(1)
        return {"mu": self.mu(features), "logvar": self.logvar(features)}

    def native_layers(self) -> NativeLayers:
        """Describe the encoder."""
        mu, logvar = ([head.weight, head.bias] for head in (self.mu, self.logvar))
        return NativeLayers(list(self.encoder)[::2], mu, logvar)

    def logits(self, z: torch.Tensor) -> torch.Tensor:
        """Run the decoder up to its sigmoid."""
        logits: torch.Tensor = self.decoder(self.h(z)[..., None, None])
        return logits


class CtallecVAE(VAE):
    """The port in ctallec/world-models, which gives log sigma and has one more ReLU to decode."""

    architecture = "world-models-ctallec"
    can_train = False

    def __init__(self, latent_size: int = 32, channels: int = 3, size: int = 64) -> None:
        super().__init__(latent_size, channels, size)
        self.encoder = nn.ModuleDict(
            {f"conv{n}": layer for n, layer in enumerate(_convolutions(channels), 1)}
            | {head: nn.Linear(_FEATURES, latent_size) for head in ("fc_mu", "fc_logsigma")}
        )
        self.decoder = nn.ModuleDict(
            {"fc1": nn.Linear(latent_size, _FEATURES)}
            | {f"deconv{n}": layer for n, layer in enumerate(_transposed_convolutions(channels), 1)}
        )

    @classmethod
    def sized_for(cls, state: State) -> Self:
        """Read the latent size and the channels from the weights."""
        return cls(state["encoder.fc_mu.weight"].shape[0], state["encoder.conv1.weight"].shape[1])

    def forward(self, x: torch.Tensor) -> Latents:
        """Return `mu` and `logvar`."""
        *convolutions, mu, log_sigma = self.encoder.values()
        for convolution in convolutions:
            x = convolution(x).relu_()
        features = x.flatten(1)
        return {"mu": mu(features), "logvar": 2 * log_sigma(features)}

    def native_layers(self) -> NativeLayers:
        """Describe the encoder, with log sigma doubled."""
        *hidden, mu, log_sigma = cast(Any, self.encoder.values())
        logvar = 2 * log_sigma.weight, 2 * log_sigma.bias
        return NativeLayers(hidden, (mu.weight, mu.bias), logvar)

    def logits(self, z: torch.Tensor) -> torch.Tensor:
        """Run the decoder up to its sigmoid."""
        linear, *convolutions = self.decoder.values()
        x: torch.Tensor = linear(z)[..., None, None]
        for convolution in convolutions:
            x = convolution(x.relu_())
        return x
