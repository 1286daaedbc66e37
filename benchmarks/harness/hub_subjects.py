"""The libraries' own networks, with random weights, loaded from a folder as a user's are."""

from functools import partial
from tempfile import TemporaryDirectory

import pylatent
from pylatent.models import Model

from .subjects import Subject

DIFFUSION_VAE = "Stable Diffusion's VAE"


def _timm(name: str, **options: bool) -> Model:
    import timm

    with TemporaryDirectory() as folder:
        # With no crop, frames of its size reach it as they are, as they reach the peers.
        network = timm.create_model(name, pretrained_cfg_overlay={"crop_pct": 1.0}, **options)
        timm.models.save_for_hf(network, folder, safe_serialization=True)
        return pylatent.load_model(f"timm:{folder}")


def _diffusion_vae() -> Model:
    """Build the architecture of stabilityai/sd-vae-ft-mse, at its size of 256."""
    from diffusers.models.autoencoders.autoencoder_kl import AutoencoderKL

    network = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
        sample_size=256,
    )
    with TemporaryDirectory() as folder:
        network.save_pretrained(folder)
        return pylatent.load_model(f"diffusers:{folder}")


HUB_SUBJECTS = {
    "ResNet-18": Subject(partial(_timm, "resnet18", zero_init_last=False), (1, 8), 16),
    "ResNet-50": Subject(partial(_timm, "resnet50", zero_init_last=False), (1, 8), 8, slow=True),
    "ViT-S": Subject(partial(_timm, "vit_small_patch16_224"), (1, 8), 8, slow=True),
    DIFFUSION_VAE: Subject(_diffusion_vae, (1,), 1, slow=True),
}
