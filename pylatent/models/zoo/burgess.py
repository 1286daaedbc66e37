"""The VAE of Burgess et al. (2018), under the state keys of YannDubs/disentangling-vae."""

from typing import Self

import torch
from torch import nn

from ..base import VAE, Latents, NativeLayers, State

_WIDTH, _HIDDEN = 32, 256
_FEATURES = _WIDTH * 4 * 4


class BurgessVAE(VAE):
    """Three or four convolutions of 32 channels, and then three linear layers."""

    architecture, disvae_type = "burgess", "Burgess"
    # disvae shrank these sets with Lanczos before training, and the others bilinearly.
    disvae_filters = dict.fromkeys(("celeba", "chairs"), "lanczos")
    sizes = (32, 64)

    def __init__(self, latent_size: int = 10, channels: int = 3, size: int = 64) -> None:
        super().__init__(latent_size, channels, size)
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

    @classmethod
    def sized_for(cls, state: State) -> Self:
        """Read the latent size, the channels and the image size from the weights."""
        return cls(
            state["encoder.mu_logvar_gen.weight"].shape[0] // 2,
            state["encoder.conv1.weight"].shape[1],
            64 if any("_64." in key for key in state) else 32,
        )

    def forward(self, x: torch.Tensor) -> Latents:
        """Return `mu` and `logvar`."""
        *convolutions, first, second, head = self.encoder.values()
        for convolution in convolutions:
            x = convolution(x).relu_()
        interleaved = head(second(first(x.flatten(1)).relu_()).relu_())
        return {"mu": interleaved[:, 0::2], "logvar": interleaved[:, 1::2]}

    def native_layers(self) -> NativeLayers:
        """Describe the encoder, whose last layer interleaves `mu` and `logvar`."""
        *hidden, head = self.encoder.values()
        weight, bias = map(head.get_parameter, ("weight", "bias"))
        return NativeLayers(hidden, (weight[0::2], bias[0::2]), (weight[1::2], bias[1::2]))

    def logits(self, z: torch.Tensor) -> torch.Tensor:
        """Run the decoder up to its sigmoid."""
        first, second, third, *convolutions = self.decoder.values()
        x: torch.Tensor = third(second(first(z).relu_()).relu_()).unflatten(1, (_WIDTH, 4, 4))
        for convolution in convolutions:
            x = convolution(x.relu())
        return x
