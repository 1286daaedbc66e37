"""Autoencoders in one file of the original layout, against diffusers' own reading of that file."""

import re
from fractions import Fraction

import diffusers
import numpy as np
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint
from helpers import relative_error
from safetensors.torch import save_file
from test_autoencoders import MEAN, PIXELS, STD, X, build

from pylatent import PylatentError, extract, load_model, open_store, verify

FOUR_LEVELS = {
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "block_out_channels": [32, 32, 32, 64],
    "layers_per_block": 1,
}
FLUX = {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}
ONE = torch.ones(1)


def network_of(seed=0, **config):
    torch.manual_seed(seed)
    return diffusers.AutoencoderKL(**FOUR_LEVELS | config).eval().requires_grad_(False)


def original_layout(network, prefix=""):
    """Rename the weights, and check that diffusers' converter gives them back."""
    last, state = len(network.decoder.up_blocks) - 1, {}
    for key, weight in network.state_dict().items():
        if ".attentions." in key and weight.ndim == 2:
            weight = weight[..., None, None]
        for pattern, name in {
            r"up_blocks\.(\d)": lambda found: f"up.{last - int(found[1])}",
            r"mid_block\.resnets\.(\d)": lambda found: f"mid.block_{int(found[1]) + 1}",
            "down_blocks": "down",
            "resnets": "block",
            "samplers.0": "sample",
            "mid_block.attentions.0": "mid.attn_1",
            "to_out.0": "proj_out",
            "to_|group_|conv_(?=norm_out)": "",
            "conv_shortcut": "nin_shortcut",
        }.items():
            key = re.sub(pattern, name, key)
        state[key] = weight
    theirs = convert_ldm_vae_checkpoint(dict(state), network.config)
    ours = {key: x for key, x in network.state_dict().items() if not key.startswith("bn.")}
    torch.testing.assert_close(theirs, ours, rtol=0, atol=0)
    return {prefix + key: weight for key, weight in state.items()}


def assert_encodes_as(model, network):
    mu = model.fitted((16, 24)).encode(PIXELS)["mu"]
    assert relative_error(mu, network.encode(X).latent_dist.mean) < 2e-5
    torch.testing.assert_close(model.network.state_dict(), network.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("name", "config"), [("vae.safetensors", {}), ("ae.safetensors", FLUX)])
def test_a_file_alone_loads_with_an_unknown_scale(tmp_path, name, config):
    save_file(original_layout(network := network_of(**config)), tmp_path / name)
    model = load_model(f"diffusers:{tmp_path / name}")
    assert_encodes_as(model, network)
    assert model.recipe()["latent_scale"] is None
    assert "only be read unscaled" in model.notes[0]


def test_a_lightning_checkpoint_loads_without_its_leftovers(tmp_path, monkeypatch):
    state = original_layout(network := network_of())
    state |= {"loss.logvar": ONE, "model_ema.decay": ONE}
    torch.save({"state_dict": state, "callbacks": Fraction(1, 3)}, tmp_path / "my vae.ckpt")
    np.save(tmp_path / "in.npy", PIXELS)
    monkeypatch.chdir(tmp_path)
    assert_encodes_as(load_model("diffusers:my vae.ckpt"), network)
    extract("in.npy", "diffusers:my vae.ckpt", "out", size=16, quiet=True)
    monkeypatch.chdir("out")
    assert verify(".")[-1].startswith("Sample: ")
    with pytest.raises(PylatentError, match="states no scale"):
        open_store(".").rows(scaled=True)


SDXL = {"conditioner.embedders.1.model.ln_final.weight": ONE}
EDM = {"edm_mean": torch.tensor(MEAN).view(1, 4, 1, 1), "edm_std": torch.tensor(STD)}


@pytest.mark.parametrize(
    ("prefix", "config", "others", "scale", "shift"),
    [
        ("first_stage_model.", {}, {"cond_stage_model.transformer.text_model.x": ONE}, 0.18215, 0),
        ("first_stage_model.", {}, SDXL, 0.13025, 0),
        ("first_stage_model.", {}, SDXL | EDM, 0.5, 0),
        ("first_stage_model.", FLUX, {"model.diffusion_model.joint_blocks.0": ONE}, 1.5305, 0.0609),
        ("vae.", FLUX, {"model.diffusion_model.double_blocks.0": ONE}, 0.3611, 0.1159),
        # SD Turbo and SDXL's refiner both have this.
        ("first_stage_model.", {}, {"conditioner.embedders.0.model.ln_final.weight": ONE}, None, 0),
    ],
)
def test_a_whole_checkpoint_is_scaled_by_its_family(tmp_path, prefix, config, others, scale, shift):
    state = original_layout(network := network_of(**config), prefix)
    save_file(state | others, file := tmp_path / "model.safetensors")
    model = load_model(f"diffusers:{file}")
    assert_encodes_as(model, network)
    recipe = model.recipe()
    assert (recipe["latent_scale"], recipe["latent_shift"]) == (scale, shift)
    assert recipe["latents_mean"] == (pytest.approx(MEAN) if "edm_mean" in others else None)


def test_a_config_beside_a_file_counts_only_if_it_can_be_no_other_files(tmp_path):
    (network := network_of(scaling_factor=0.13)).save_pretrained(tmp_path)
    save_file(original_layout(network), file := tmp_path / "vae.safetensors")
    assert load_model(f"diffusers:{file}").recipe() == load_model(f"diffusers:{tmp_path}").recipe()
    save_file(original_layout(network_of(1)), tmp_path / "other.safetensors")
    assert load_model(f"diffusers:{file}").recipe()["latent_scale"] is None


@pytest.mark.parametrize("is_loaded", [False, True])
def test_weights_take_the_config_of_a_named_model(tmp_path, monkeypatch, is_loaded):
    network_of(scaling_factor=0.13).save_config(tmp_path / "pipeline/vae")
    save_file(original_layout(network := network_of(1)), tmp_path / "tuned.safetensors")
    np.save(tmp_path / "in.npy", PIXELS)
    monkeypatch.chdir(tmp_path)
    given = {"model": "diffusers:./pipeline", "weights": "tuned.safetensors"}
    model = load_model(given["model"], weights=given["weights"])
    assert_encodes_as(model, network)
    given = {"model": model} if is_loaded else given
    store = extract("in.npy", out="out", size=16, quiet=True, **given)
    assert store.manifest["recipe"]["model"]["latent_scale"] == 0.13
    monkeypatch.chdir("out")
    assert verify(".")[-1].startswith("Sample: ")


def test_flux2s_file_holds_its_own_normalisation(tmp_path):
    network = build("flux2", block_out_channels=[32, 64], norm_num_groups=32, batch_norm_eps=1e-4)
    network.save_pretrained(tmp_path / "folder")
    halves = {"quant_conv": "encoder.", "post_quant_conv": "decoder."}
    state = {halves.get(k.split(".")[0], "") + k: x for k, x in original_layout(network).items()}
    save_file(state, tmp_path / "ae.safetensors")
    model = load_model(f"diffusers:{tmp_path}/ae.safetensors")
    assert (model.recipe(), model.notes) == (
        load_model(f"diffusers:{tmp_path}/folder").recipe(),
        (),
    )


def test_qwen_images_file_loads_with_its_config(tmp_path):
    sizes = {"dim_mult": [1, 2, 4, 4], "num_res_blocks": 2, "temperal_downsample": [0, 1, 1]}
    (network := build("qwen", **sizes)).save_pretrained(tmp_path / "folder")
    state = {}
    for key, weight in network.state_dict().items():
        for pattern, name in {
            r"up_blocks\.(\d)\.resnets\.(\d)": lambda x: f"upsamples.{4 * int(x[1]) + int(x[2])}",
            r"up_blocks\.(\d)\.upsamplers\.0": lambda x: f"upsamples.{4 * int(x[1]) + 3}",
            r"mid_block\.resnets\.(\d)": lambda x: f"middle.{2 * int(x[1])}",
            r"\.norm1": ".residual.0",
            r"\.conv1": ".residual.2",
            r"\.norm2": ".residual.3",
            r"\.conv2": ".residual.6",
            "mid_block.attentions.0": "middle.1",
            "down_blocks": "downsamples",
            "conv_shortcut": "shortcut",
            "norm_out": "head.0",
            "conv_out": "head.2",
            "post_quant_conv": "conv2",
            "conv_in|quant_conv": "conv1",
        }.items():
            key = re.sub(pattern, name, key)
        state[key] = weight
    save_file(state, file := tmp_path / "qwen_image_vae.safetensors")
    name = f"diffusers:{tmp_path}/folder"
    assert load_model(name, weights=file).recipe() == load_model(name).recipe()
    with pytest.raises(PylatentError, match=r"without its config.*with this file as `weights`"):
        load_model(f"diffusers:{file}")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: {"lora_unet.alpha": ONE}, "holds no autoencoder"),
        (lambda state: state | {"encoder.down.0.attn.0.q.bias": ONE}, "unexpected keys"),
        (lambda state: {k: x for k, x in state.items() if "decoder" not in k}, "no decoder"),
        (lambda state: {k: x.to(torch.int8) for k, x in state.items()}, "quantised"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, change, message):
    save_file(change(original_layout(network_of())), file := tmp_path / "vae.safetensors")
    with pytest.raises(PylatentError, match=f"vae.safetensors: .*{message}"):
        load_model(f"diffusers:{file}")
