"""An autoencoder in one file: its weights under diffusers' names, and what they say of its config.

The original layout is that of CompVis's latent-diffusion, which Stability's and Black Forest Labs'
files share.
"""

import os
import re
from collections.abc import Collection
from typing import NamedTuple

import safetensors
import torch

from ....errors import import_extra
from ....io.remote import AnyPath
from ...base import State
from ...checkpoints.read import is_safetensors, read_checkpoint, usual_weights
from ..hubs import Unsupported
from .adapters import Config

WITH_CONFIG = "name diffusers:REPOSITORY of the model that it is for, with this file as `weights`"

# Where a whole pipeline's checkpoint has its autoencoder.
_PREFIXES = ("first_stage_model.", "vae.")
# What training leaves beside the weights.
_LEFTOVERS = ("loss.", "model_ema.")
_PLAYGROUND_STATISTICS = {"edm_mean": "latents_mean", "edm_std": "latents_std"}

# From the original layout to diffusers', in this order.
_RENAMES = {
    r"^(?:en|de)coder\.(?=(post_)?quant_conv\.)": "",  # where FLUX.2 has them
    r"\.mid\.block_1\.": ".mid_block.resnets.0.",
    r"\.mid\.block_2\.": ".mid_block.resnets.1.",
    r"\.mid\.attn_1\.": ".mid_block.attentions.0.",
    r"\.(down|up)\.(\d+)\.block\.": r".\1_blocks.\2.resnets.",
    r"\.(down|up)\.(\d+)\.attn\.": r".\1_blocks.\2.attentions.",
    r"\.(down|up)\.(\d+)\.(?:down|up)sample\.": r".\1_blocks.\2.\1samplers.0.",
    r"\.nin_shortcut\.": ".conv_shortcut.",
    r"coder\.norm_out\.": "coder.conv_norm_out.",
    r"(attentions\.\d+)\.norm\.": r"\1.group_norm.",
    r"(attentions\.\d+)\.([qkv])\.": r"\1.to_\2.",
    r"(attentions\.\d+)\.proj_out\.": r"\1.to_out.0.",
}
# By a key that only that layout has: diffusers' function to convert it.
_OTHER_LAYOUTS = {
    "encoder.middle.0.residual.0.gamma": "convert_wan_vae_to_diffusers",  # Qwen-Image's too
    "encoder.project_in.conv.weight": "convert_autoencoder_dc_checkpoint_to_diffusers",
    "encoder.project_in.conv.conv.weight": "convert_autoencoder_dc_checkpoint_to_diffusers",
}


class Family(NamedTuple):
    """A kind of whole checkpoint, which its other networks tell apart from the rest."""

    name: str
    telltales: tuple[str, ...]  # one of these starts a key
    latent_channels: int
    config: Config


_UNET = "model.diffusion_model."
_LARGE = {"sample_size": 1024, "force_upcast": True}
_FAMILIES = (
    Family("Playground v2.5", ("edm_mean",), 4, _LARGE | {"scaling_factor": 0.5}),
    Family("SDXL", ("conditioner.embedders.1.model.",), 4, _LARGE | {"scaling_factor": 0.13025}),
    Family(
        "Stable Diffusion 1 or 2",
        ("cond_stage_model.transformer.text_model.", "cond_stage_model.model."),
        4,
        {"scaling_factor": 0.18215},
    ),
    Family(
        "Stable Diffusion 3",
        (f"{_UNET}joint_blocks.",),
        16,
        _LARGE | {"scaling_factor": 1.5305, "shift_factor": 0.0609},
    ),
    Family(
        "FLUX.1",
        (f"{_UNET}double_blocks.",),
        16,
        _LARGE | {"scaling_factor": 0.3611, "shift_factor": 0.1159},
    ),
)


class SingleFile:
    """The autoencoder in a safetensors or torch file. `state` has diffusers' names."""

    def __init__(self, file: AnyPath) -> None:
        if is_safetensors(file):  # of a whole checkpoint's gigabytes, read only what is needed
            with safetensors.safe_open(os.fspath(file), "pt") as opened:
                self._keys: Collection[str] = opened.keys()
                tensors = {key: opened.get_tensor(key) for key in self._wanted_keys()}
        else:
            tensors = dict(usual_weights(read_checkpoint(file))[1])
            self._keys = list(tensors)
        state = {name: tensors[key] for key, name in self._wanted_keys().items()}
        self._statistics = {
            name: state.pop(key).flatten().tolist()
            for key, name in _PLAYGROUND_STATISTICS.items()
            if key in state
        }
        self.state = _in_diffusers_layout(state)

    def _wanted_keys(self) -> dict[str, str]:
        """Map the file's keys for the autoencoder to those keys without their prefix."""
        prefix = next((x for x in _PREFIXES if self._has_any(f"{x}encoder.")), "")
        if not self._has_any(f"{prefix}encoder."):
            raise ValueError("it holds no autoencoder")
        if not self._has_any(f"{prefix}decoder."):
            raise ValueError("it holds an encoder, but no decoder")
        names = {key: key.removeprefix(prefix) for key in self._keys if key.startswith(prefix)}
        wanted = {key: name for key, name in names.items() if not name.startswith(_LEFTOVERS)}
        return wanted | {key: key for key in _PLAYGROUND_STATISTICS if key in self._keys}

    def _has_any(self, prefixes: str | tuple[str, ...]) -> bool:
        return any(key.startswith(prefixes) for key in self._keys)

    def infer_config(self) -> tuple[Config, str | None]:
        """Return a config that fits the weights, and the name of the checkpoint's family, if any.

        An AutoencoderKL of no family gets a `scaling_factor` of None, since equal shapes have
        different scales.
        """
        state = self.state
        if "encoder.conv_norm_out.weight" not in state or "quantize.embedding.weight" in state:
            raise Unsupported(f"cannot be loaded without its config, so {WITH_CONFIG}.")
        widths = _widths(state, "encoder.down_blocks")
        config: Config = {
            "in_channels": state["encoder.conv_in.weight"].shape[1],
            "out_channels": state["decoder.conv_out.weight"].shape[0],
            "latent_channels": state["encoder.conv_out.weight"].shape[0] // 2,
            "block_out_channels": widths,
            "down_block_types": ["DownEncoderBlock2D"] * len(widths),
            "up_block_types": ["UpDecoderBlock2D"] * len(widths),
            "layers_per_block": _count(state, "encoder.down_blocks.0.resnets"),
            "mid_block_add_attention": bool(_count(state, "encoder.mid_block.attentions")),
            "use_quant_conv": "quant_conv.weight" in state,
            "use_post_quant_conv": "post_quant_conv.weight" in state,
        }
        if "bn.running_mean" in state:  # which is its normalisation
            config["decoder_block_out_channels"] = _widths(state, "decoder.up_blocks")[::-1]
            return config | {"_class_name": "AutoencoderKLFlux2"}, None
        config |= {"_class_name": "AutoencoderKL", "sample_size": 512, "scaling_factor": None}
        # Stable Diffusion's upscaler has the same text encoder, but fewer blocks and another scale.
        for family in _FAMILIES if len(widths) == 4 else ():
            is_alike = family.latent_channels == config["latent_channels"]
            if is_alike and self._has_any(family.telltales):
                return config | family.config | self._statistics, family.name
        return config, None


def _in_diffusers_layout(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    if name := next((name for key, name in _OTHER_LAYOUTS.items() if key in state), None):
        converters = import_extra("diffusers.loaders.single_file_utils", "diffusers")
        return dict(getattr(converters, name)(state))
    if not (levels := _count(state, "decoder.up")):
        return state
    renamed = {}
    for key, tensor in state.items():
        # The original decoder numbers its levels from the image, and diffusers' from the latent.
        key = re.sub(r"(?<=^decoder\.up\.)\d+", lambda found: str(levels - 1 - int(found[0])), key)
        for pattern, replacement in _RENAMES.items():
            key = re.sub(pattern, replacement, key)
        is_linear = ".attentions." in key and tensor.ndim > 2  # saved as a 1x1 convolution
        renamed[key] = tensor.flatten(1) if is_linear else tensor
    return renamed


def _count(state: State, layers: str) -> int:
    """Count the members of a list of layers."""
    inside = (key.removeprefix(f"{layers}.") for key in state if key.startswith(f"{layers}."))
    return len({key.partition(".")[0] for key in inside})


def _widths(state: State, blocks: str) -> list[int]:
    levels = range(_count(state, blocks))
    return [len(state[f"{blocks}.{level}.resnets.0.conv1.weight"]) for level in levels]
