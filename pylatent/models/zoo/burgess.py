"""The VAE of Burgess et al. (2018), under the state keys of YannDubs/disentangling-vae."""

from typing import Self

import torch
from torch import nn

from ..base import VAE, State
from ..inputs import InputSpec

_WIDTH, _HIDDEN = 32, 256
_FEATURES = _WIDTH * 4 * 4


class BurgessVAE(VAE):
    architecture = "burgess"

    def __init__(self, latent_size: int = 10, channels: int = 3, size: int = 64) -> None:
        super().__init__()
        if size not in (32, 64):
            raise ValueError(f"BurgessVAE: size must be 32 or 64, got {size}")
        self.input = InputSpec(size, size, channels)
        self.latent_size = latent_size
        down = ["conv2", "conv3", *(["conv_64"] if size == 64 else [])]
        up = [*(["convT_64"] if size == 64 else []), "convT1", "convT2"]
        # Both are in running order.
        self.encoder = nn.ModuleDict(
            {
                "conv1": nn.Conv2d(channels, _WIDTH, 4, 2, 1),
                **{name: nn.Conv2d(_WIDTH, _WIDTH, 4, 2, 1) for name in down},
                "lin1": nn.Linear(_FEATURES, _HIDDEN),
                "lin2": nn.Linear(_HIDDEN, _HIDDEN),
                "mu_logvar_gen": nn.Linear(_HIDDEN, 2 * latent_size),
            }
        )
        self.decoder = nn.ModuleDict(
            {
                "lin1": nn.Linear(latent_size, _HIDDEN),
                "lin2": nn.Linear(_HIDDEN, _HIDDEN),
                "lin3": nn.Linear(_HIDDEN, _FEATURES),
                **{name: nn.ConvTranspose2d(_WIDTH, _WIDTH, 4, 2, 1) for name in up},
                "convT3": nn.ConvTranspose2d(_WIDTH, channels, 4, 2, 1),
            }
        )
        self.stock_layers = repr(self)

    @classmethod
    def sized_for(cls, state: State) -> Self:
        return cls(
            state["encoder.mu_logvar_gen.weight"].shape[0] // 2,
            state["encoder.conv1.weight"].shape[1],
            64 if any("_64." in key for key in state) else 32,
        )

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        *convolutions, first, second, head = self.encoder.values()
        for convolution in convolutions:
            x = convolution(x).relu_()
        interleaved = head(second(first(x.flatten(1)).relu_()).relu_())
        return {"mu": interleaved[:, 0::2], "logvar": interleaved[:, 1::2]}

    def logits(self, z: torch.Tensor) -> torch.Tensor:
        first, second, third, *convolutions = self.decoder.values()
        x: torch.Tensor = third(second(first(z).relu_()).relu_()).unflatten(1, (_WIDTH, 4, 4))
        for convolution in convolutions:
            x = convolution(x.relu())
        return x
