"""The networks of `make gpu-check` are those of timm and diffusers."""

from functools import partial

import pytest
import torch

from benchmarks.gpu import networks
from pylatent.models.zoo.autoencoders.model import DiffusersVAE
from pylatent.models.zoo.timm_encoder import TimmEncoder

timm, diffusers = pytest.importorskip("timm"), pytest.importorskip("diffusers")
RESNET = partial(timm.create_model, "resnet50", num_classes=0)
VIT = partial(timm.create_model, "vit_base_patch16_224", num_classes=0)


def vae_encoder(widths=(128, 256, 512, 512)):
    network = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * len(widths),
        up_block_types=["UpDecoderBlock2D"] * len(widths),
        block_out_channels=widths,
        layers_per_block=2,
    )
    del network.decoder, network.post_quant_conv
    return network


def shapes(network):
    return {name: values.shape for name, values in network.state_dict().items()}


@pytest.mark.parametrize(
    ("ours", "theirs", "hub", "parameters"),
    [
        (networks.resnet_50, RESNET, TimmEncoder, 23_508_032),
        (networks.vit_base, VIT, TimmEncoder, 85_798_656),
        (networks.stable_diffusion_vae, vae_encoder, DiffusersVAE, 34_163_664),
    ],
)
def test_they_have_the_librarys_weights_and_the_hubs_defaults(ours, theirs, hub, parameters):
    with torch.device("meta"):
        model, network = ours(), theirs()
    assert shapes(model.network) == shapes(network)
    assert sum(weight.numel() for weight in model.parameters()) == parameters
    for name in "capturable", "cpu_batch_pixels", "gpu_batch_pixels":
        assert getattr(model, name) == getattr(hub, name)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (partial(networks.resnet_50, 32, (2, 1, 1, 1)), partial(RESNET, layers=(2, 1, 1, 1))),
        (
            partial(networks.vit_base, 32, 128, 2),
            partial(VIT, img_size=32, embed_dim=128, depth=2, num_heads=2),
        ),
        (partial(networks.stable_diffusion_vae, 32, (32, 64)), partial(vae_encoder, (32, 64))),
    ],
    ids=["resnet", "vit", "vae"],
)
@torch.no_grad()
def test_they_give_the_librarys_outputs(ours, theirs):
    model, network, x = ours(), theirs().eval(), torch.randn(2, 3, 32, 32)
    for weight in model.parameters():  # or the norms, which all start alike, could be swapped
        weight += torch.randn_like(weight) / 50
    network.load_state_dict(model.network.state_dict())
    if isinstance(network, diffusers.AutoencoderKL):
        posterior = network.encode(x).latent_dist
        expected = {"mu": posterior.mean, "logvar": posterior.logvar}
    else:
        expected = {"features": network(x)}
    torch.testing.assert_close(model(x), expected)
