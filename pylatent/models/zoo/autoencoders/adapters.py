"""What is particular to each of diffusers' classes: its calls, its sizes and its normalisation.

A diffusion model sees z, then (z - latents_mean) / latents_std if those are set, and then
(z - latent_shift) * latent_scale.
"""

from typing import Any

import numpy as np
import torch
from torch import nn

from ...base import Latents

Config = dict[str, Any]
Network = Any  # diffusers is an extra, so its types are not known


class Adapter:
    """How to run one class. It holds no state, so every copy of a model can share it."""

    derived_keys: tuple[str, ...] = ()  # which diffusers saves, and then warns of on loading

    def prepare(self, network: Network) -> None:
        """Change a network that has just been loaded, or raise if it cannot be used."""

    def encode(self, network: Network, x: torch.Tensor) -> Latents:
        """Return the unscaled `mu`, and `logvar` if there is a posterior, as (N, C, H, W)."""
        raise NotImplementedError

    def decode(self, network: Network, z: torch.Tensor) -> torch.Tensor:
        """Return images in the range of the input, from `mu`."""
        images: torch.Tensor = network.decode(z).sample
        return images

    def channels(self, config: Config) -> tuple[int, int]:
        """Return the channels of an image and of its latent."""
        return config["in_channels"], config["latent_channels"]

    def stride(self, config: Config) -> int:
        """Return the pixels along each side of one position of the latent."""
        return 1 << (len(config["block_out_channels"]) - 1)

    def pixel_scaling(self, config: Config) -> tuple[float, float]:
        """Return the mean and std that turn [0, 1] into the network's input."""
        return 0.5, 0.5

    def normalisation(self, network: Network) -> Config:
        """Return the four entries of the recipe that lead from `mu` to a diffusion model."""
        config = network.config
        return _normalisation(config.scaling_factor, config.get("shift_factor") or 0.0)

    def identity(self, config: Config) -> Config:
        """Return the recipe's other entries."""
        return {"class": config["_class_name"]}


def _normalisation(
    scale: float | None = 1.0, shift: float = 0.0, mean: Any = None, std: Any = None
) -> Config:
    return {"latent_shift": shift, "latent_scale": scale, "latents_mean": mean, "latents_std": std}


class KL(Adapter):
    """AutoencoderKL, of Stable Diffusion 1 to 3, SDXL, Playground and FLUX.1."""

    def encode(self, network: Network, x: torch.Tensor) -> Latents:
        posterior = network.encode(x).latent_dist
        return {"mu": posterior.mean, "logvar": posterior.logvar}

    def normalisation(self, network: Network) -> Config:
        statistics = {key: network.config.get(key) for key in ("latents_mean", "latents_std")}
        return super().normalisation(network) | statistics

    def identity(self, config: Config) -> Config:
        # Release 0.1.0 wrote exactly these, and its stores must resume.
        return {"activation": config["act_fn"], "norm_groups": config["norm_num_groups"]}


class Flux2(Adapter):
    """AutoencoderKLFlux2, whose latent is normalised after 2x2 patches are folded into channels."""

    def prepare(self, network: Network) -> None:
        if tuple(patch := network.config.patch_size) != (2, 2):
            raise ValueError(f"its patch_size is {patch}, where FLUX.2's pipelines fold 2x2")

    def encode(self, network: Network, x: torch.Tensor) -> Latents:
        posterior, fold = network.encode(x).latent_dist, nn.functional.pixel_unshuffle
        return {"mu": fold(posterior.mean, 2), "logvar": fold(posterior.logvar, 2)}

    def decode(self, network: Network, z: torch.Tensor) -> torch.Tensor:
        return super().decode(network, nn.functional.pixel_shuffle(z, 2))

    def channels(self, config: Config) -> tuple[int, int]:
        return config["in_channels"], 4 * config["latent_channels"]

    def stride(self, config: Config) -> int:
        return 2 * super().stride(config)

    def normalisation(self, network: Network) -> Config:
        # NumPy's square root is correctly rounded, so every machine writes the same recipe.
        mean, variance = (
            x.cpu().double().numpy() for x in (network.bn.running_mean, network.bn.running_var)
        )
        std = np.sqrt(variance + network.config.batch_norm_eps)
        return _normalisation(mean=mean.tolist(), std=std.tolist())


class QwenImage(Adapter):
    """AutoencoderKLQwenImage, a video VAE that is given one frame.

    Its own `encode` and `decode` keep a cache of frames in the network, which threads would share.
    """

    def prepare(self, network: Network) -> None:
        for parent in list(network.modules()):
            for name, layer in parent.named_children():
                if isinstance(layer, nn.Conv3d) and name != "time_conv":  # which one frame skips
                    setattr(parent, name, FirstFrameConvolution(layer))

    def encode(self, network: Network, x: torch.Tensor) -> Latents:
        mu, logvar = network.quant_conv(network.encoder(x[:, :, None]))[:, :, 0].chunk(2, 1)
        return {"mu": mu, "logvar": logvar.clamp(-30, 20)}

    def decode(self, network: Network, z: torch.Tensor) -> torch.Tensor:
        video: torch.Tensor = network.decoder(network.post_quant_conv(z[:, :, None]))
        return video[:, :, 0]

    def channels(self, config: Config) -> tuple[int, int]:
        return config.get("input_channels", 3), config["z_dim"]

    def stride(self, config: Config) -> int:
        return 1 << (len(config["dim_mult"]) - 1)

    def normalisation(self, network: Network) -> Config:
        config = network.config
        return _normalisation(mean=list(config.latents_mean), std=list(config.latents_std))


class FirstFrameConvolution(nn.Module):
    """A causal 3-D convolution of a video's first frame, for a third of the work.

    Only zeros come before that frame, so only the kernel's last slice in time counts.
    """

    def __init__(self, layer: nn.Conv3d) -> None:
        super().__init__()
        outputs, inputs, _, side, _ = layer.weight.shape
        self.layer = nn.Conv2d(inputs, outputs, side, padding=side // 2, device="meta")
        self.layer.weight = nn.Parameter(layer.weight.detach()[:, :, -1].clone())
        self.layer.bias = layer.bias

    def forward(self, x: torch.Tensor, cache_x: None = None) -> torch.Tensor:
        """Convolve (N, C, 1, H, W). There are no earlier frames to be given as `cache_x`."""
        y: torch.Tensor = self.layer(x.squeeze(2))
        return y.unsqueeze(2)


class DC(Adapter):
    """AutoencoderDC, of Sana."""

    def encode(self, network: Network, x: torch.Tensor) -> Latents:
        return {"mu": network.encode(x).latent}

    def stride(self, config: Config) -> int:
        return 1 << (len(config["encoder_block_out_channels"]) - 1)


class Tiny(DC):
    """AutoencoderTiny. Its config's `latent_shift` is only for saving latents as images."""

    derived_keys = ("block_out_channels",)

    def encode(self, network: Network, x: torch.Tensor) -> Latents:
        return {"mu": network.encode(x).latents}


class VQ(Adapter):
    """VQModel, whose `mu` is the latent before quantising. Its pipelines use it in three ways."""

    def encode(self, network: Network, x: torch.Tensor) -> Latents:
        return {"mu": network.encode(x).latents}

    def decode(self, network: Network, z: torch.Tensor) -> torch.Tensor:
        images: torch.Tensor = network.decode(z, _is_kandinskys(network.config)).sample
        return images

    def channels(self, config: Config) -> tuple[int, int]:
        return config["in_channels"], config["vq_embed_dim"] or config["latent_channels"]

    def pixel_scaling(self, config: Config) -> tuple[float, float]:
        return (0.0, 1.0) if _is_amuseds(config) else (0.5, 0.5)

    def normalisation(self, network: Network) -> Config:
        config = network.config
        if _is_kandinskys(config) or _is_amuseds(config):  # they ignore their `scaling_factor`
            return _normalisation()
        # The class's default is Stable Diffusion's scale, which says nothing of this model.
        is_stated = "scaling_factor" not in config.get("_use_default_values", ())
        return _normalisation(config.scaling_factor if is_stated else None)


def _is_kandinskys(config: Config) -> bool:
    return config["norm_type"] == "spatial" and not _is_amuseds(config)


def _is_amuseds(config: Config) -> bool:
    return bool(config["lookup_from_codebook"])


# By the `_class_name` in config.json.
ADAPTERS = {
    "AutoencoderKL": KL(),
    "AutoencoderKLFlux2": Flux2(),
    "AutoencoderKLQwenImage": QwenImage(),
    "AutoencoderDC": DC(),
    "AutoencoderTiny": Tiny(),
    "VQModel": VQ(),
}
