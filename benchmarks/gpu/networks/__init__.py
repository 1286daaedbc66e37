"""Three well-known networks in plain torch, with random weights, as models of the hubs' kind.

Their weights have the libraries' names, so that tests can load one into the other.
"""

from collections.abc import Callable

import torch
from torch import nn

from pylatent.models.base import LIBRARIES, InputSpec, Latents, Model
from pylatent.models.zoo.autoencoders.model import DiffusersVAE
from pylatent.models.zoo.hubs import HubModel
from pylatent.models.zoo.timm_encoder import TimmEncoder

from ...photos.jobs import MEAN, STD
from . import resnet, vae, vit

# Like a hub's layers, these depend on nothing but their own attributes.
LIBRARIES[__name__] = LIBRARIES["timm"]


class StandIn(Model):
    """A network that is batched and captured as the models of `hub` are."""

    def __init__(
        self, hub: type[HubModel], build: Callable[[], nn.Module], spec: InputSpec
    ) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.network, self.input, self.capturable = build(), spec, hub.capturable
        self.cpu_batch_pixels, self.gpu_batch_pixels = hub.cpu_batch_pixels, hub.gpu_batch_pixels
        self.freeze()

    def forward(self, x: torch.Tensor) -> Latents:
        latents: Latents = self.network(x)
        return latents


def resnet_50(side: int = 224, depths: tuple[int, ...] = (3, 4, 6, 3)) -> Model:
    """Stand in for timm:resnet50."""
    spec = InputSpec(side, side, 3, MEAN, STD, "bicubic", "resize-crop", crop_fraction=0.95)
    return StandIn(TimmEncoder, lambda: resnet.ResNet(depths), spec)


def vit_base(side: int = 224, width: int = 768, depth: int = 12) -> Model:
    """Stand in for timm:vit_base_patch16_224."""
    spec = InputSpec(side, side, 3, 0.5, 0.5, "bicubic", "resize-crop", crop_fraction=0.9)
    return StandIn(TimmEncoder, lambda: vit.VisionTransformer(side, width, depth), spec)


def stable_diffusion_vae(side: int = 512, widths: tuple[int, ...] = (128, 256, 512, 512)) -> Model:
    """Stand in for diffusers:stabilityai/sd-vae-ft-mse."""
    spec = InputSpec(side, side, 3, 0.5, 0.5, fit="resize-crop")
    return StandIn(DiffusersVAE, lambda: vae.Posterior(widths), spec)
