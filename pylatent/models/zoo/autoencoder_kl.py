"""diffusers:NAME: the AutoencoderKL of Stable Diffusion and its relatives."""

from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from ...common.tensors import Images, as_tensor
from ...common.threads import serial_if_forked
from ...errors import PylatentError, cause, import_extra
from ...images.fit import parse_size
from ..base import Decoding, Model
from ..inference.prepare import Function
from ..inputs import InputSpec
from ..names import regular_file
from .hubs import CONFIG, Location, locate, read_config

_WEIGHTS = "diffusion_pytorch_model.safetensors"


class DiffusersVAE(Model):
    """`name` is a hub repository or a folder: the VAE's own, or a pipeline's with a `vae` in it."""

    architecture = "diffusers"
    capturable = False

    def __init__(self, name: str) -> None:
        super().__init__()
        kind = import_extra("diffusers", "diffusers").AutoencoderKL
        try:
            location = locate("diffusers", name)
            folder = _folder(location)
            self.network = _pretrained(kind, folder)
        except Exception as error:  # diffusers and the hub's client raise many kinds
            raise PylatentError(
                f"diffusers:{name}: cannot be loaded ({cause(error)}). Name the repository or "
                f"folder of an AutoencoderKL, with {CONFIG} and {_WEIGHTS}."
            ) from error
        self.file, self.notes = folder.resolve() / _WEIGHTS, location.notes
        config = self.network.config
        size = parse_size(config.sample_size)
        self.input = InputSpec(*size, config.in_channels, mean=0.5, std=0.5, fit="resize-crop")

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        posterior = self.network.encode(x).latent_dist
        return {"mu": posterior.mean, "logvar": posterior.logvar}

    def decoder_layers(self) -> list[torch.nn.Module]:
        return [self.network.decoder]

    def batch_size_on(self, device: torch.device) -> int:
        return self._frames_in(1 << 16 if device.type == "cpu" else 32 << 16)

    def size_problem(self) -> str | None:
        step = 2 ** (len(self.network.config.block_out_channels) - 1)
        uneven = self.input.height % step or self.input.width % step
        return f"each side must be a multiple of {step}" if uneven else None

    def recipe(self) -> dict[str, Any]:
        config = self.network.config
        return super().recipe() | {
            # Stored latents are unscaled. Diffusion models take (z - shift) * scale.
            "latent_shift": config.get("shift_factor") or 0.0,
            "latent_scale": config.scaling_factor,
            "latents_mean": config.get("latents_mean"),
            "latents_std": config.get("latents_std"),
            "activation": config.act_fn,
            "norm_groups": config.norm_num_groups,
        }

    @serial_if_forked()
    def decode(self, z: torch.Tensor | npt.NDArray[np.floating]) -> torch.Tensor:
        """Images in [0, 1], from unscaled latents of shape (N, C, H, W) or (C, H, W)."""
        z = as_tensor(z).to(self.device, self.dtype)
        channels = self.network.config.latent_channels
        if z.ndim not in (3, 4) or z.shape[-3] != channels:
            raise ValueError(
                f"decode: z must have shape (N, {channels}, H, W), got {tuple(z.shape)}"
            )
        if z.ndim == 3:
            return self.decode(z[None])[0]
        parts = z.split(self.batch_size_on(self.device))
        return torch.cat([self._images(part) for part in parts])

    def _images(self, z: torch.Tensor) -> torch.Tensor:
        return torch.clamp(self.network.decode(z).sample / 2 + 0.5, 0, 1)

    def graph_functions(self) -> tuple[Function, Decoding | None]:
        return self.__call__, Decoding("mu", lambda z: {"images": self._images(z)}, self)

    def reconstruct(self, images: Images, *, max_value: float = 255.0) -> torch.Tensor:
        """Decode the images' `mu`. Nothing is sampled."""
        return self.decode(self.encode(images, max_value=max_value)["mu"])


def _folder(location: Location) -> Path:
    name, folder, _ = location
    if folder is not None:
        return folder / "vae" if (folder / "vae" / CONFIG).exists() else folder
    hub = import_extra("huggingface_hub", "diffusers")

    def download(inside: str) -> Path:
        hub.hf_hub_download(name, inside + CONFIG)
        return Path(hub.hf_hub_download(name, inside + _WEIGHTS)).parent

    try:
        return download("")
    except hub.errors.EntryNotFoundError:
        return download("vae/")


def _pretrained(kind: Any, folder: Path) -> Any:
    found = read_config(folder).get("_class_name", kind.__name__)
    if found != kind.__name__:
        raise ValueError(f"it is a {found}")
    if not regular_file(folder / _WEIGHTS).exists():
        raise ValueError(f"it has no {_WEIGHTS}, and pickled weights are never loaded")
    network, report = kind.from_pretrained(
        folder, use_safetensors=True, low_cpu_mem_usage=False, output_loading_info=True
    )
    # diffusers itself only warns, and leaves random weights in their place.
    for fault in "missing_keys", "unexpected_keys", "mismatched_keys":
        if keys := report[fault]:
            raise ValueError(f"{fault.replace('_', ' ')}: {', '.join(map(str, sorted(keys)))}")
    return network.float()
