"""diffusers:NAME: the AutoencoderKL of Stable Diffusion and its relatives."""

from typing import Any

import torch

from ...errors import import_extra
from ...images.fit import parse_size
from ..base import LIBRARIES, Autoencoder, InputSpec, Latents
from .hubs import CONFIG, HubModel

LIBRARIES["diffusers"] = True


class DiffusersVAE(HubModel, Autoencoder):
    """An AutoencoderKL from a repository or folder: its own, or a pipeline's with a `vae` in it."""

    architecture = "diffusers"
    weights_name = "diffusion_pytorch_model.safetensors"
    records_crops = True  # which SDXL is conditioned on
    decoder_names = ("network.decoder",)
    cpu_batch_pixels, gpu_batch_pixels = 256 * 256, 32 * 256 * 256

    def __init__(self, name: str) -> None:
        super().__init__()
        kind = import_extra("diffusers", "diffusers").AutoencoderKL
        wanted = f"an AutoencoderKL, with {CONFIG} and {self.weights_name}"
        with self.loading(name, f"Name the repository or folder of {wanted}."):
            folder, saved = self.fetch(self.locate(name), "vae", _check_class)
            network, report = kind.from_pretrained(
                folder, variant=self.variant, use_safetensors=True, low_cpu_mem_usage=False,
                output_loading_info=True,
            )  # fmt: skip
            # diffusers itself only warns, and leaves random weights in their place.
            for fault in "missing_keys", "unexpected_keys", "mismatched_keys":
                if keys := ", ".join(map(str, sorted(report[fault]))):
                    raise ValueError(f"{fault.replace('_', ' ')}: {keys}")
        self.network, config = network.float(), network.config
        # Not the default of True, which the configs from before this key would get.
        self.force_upcast = bool(saved.get("force_upcast"))
        size = parse_size(config.sample_size)
        self.input = InputSpec(*size, config.in_channels, mean=0.5, std=0.5, fit="resize-crop")
        self.latent_shape = config.latent_channels, "H", "W"

    def forward(self, x: torch.Tensor) -> Latents:
        """Return the posterior's `mu` and `logvar`, unscaled."""
        posterior = self.network.encode(x).latent_dist
        return {"mu": posterior.mean, "logvar": posterior.logvar}

    def images_from(self, z: torch.Tensor) -> torch.Tensor:
        """Decode, and map [-1, 1] to [0, 1]."""
        return torch.clamp(self.network.decode(z).sample / 2 + 0.5, 0, 1)

    def size_problem(self, spec: InputSpec) -> str | None:
        """Refuse sides that the network cannot halve often enough."""
        step = 2 ** (len(self.network.config.block_out_channels) - 1)
        uneven = spec.height % step or spec.width % step
        return f"each side must be a multiple of {step}" if uneven else None

    def recipe(self) -> dict[str, Any]:
        """Add the latents' scaling: diffusion models take (z - shift) * scale."""
        config = self.network.config
        return super().recipe() | {
            "latent_shift": config.get("shift_factor") or 0.0,
            "latent_scale": config.scaling_factor,
            "latents_mean": config.get("latents_mean"),
            "latents_std": config.get("latents_std"),
            "activation": config.act_fn,
            "norm_groups": config.norm_num_groups,
        }


def _check_class(config: dict[str, Any]) -> None:
    if (found := config.get("_class_name", "AutoencoderKL")) != "AutoencoderKL":
        raise ValueError(f"it is a {found}")
