"""Each of diffusers' autoencoder classes, against diffusers and what its pipelines do with it."""

import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import diffusers
import numpy as np
import onnxruntime
import pytest
import torch
from diffusers.pipelines.flux2.pipeline_flux2 import Flux2Pipeline
from helpers import REFERENCE, relative_error
from PIL import Image

from pylatent import PylatentError, export_onnx, extract, load_model, verify
from pylatent.models.inference.operators.encoder import OperatorEncoder

PHOTOS = np.load(REFERENCE / "images.npz")["photos"]
PIXELS = np.ascontiguousarray(PHOTOS[:, 40:200:10, 30:222:8])  # 16x24
X = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 127.5 - 1

BLOCKS = {
    "down_block_types": ["DownEncoderBlock2D"] * 2,
    "up_block_types": ["UpDecoderBlock2D"] * 2,
    "block_out_channels": [8, 16],
    "layers_per_block": 1,
    "norm_num_groups": 4,
}
MEAN, STD = [-1.6, 1.4, -0.7, 0.3], [8.5, 5.9, 6.5, 5.2]


def per_channel(values):
    return torch.tensor(values).view(-1, 1, 1)


def posterior(network, x):
    found = network.encode(x).latent_dist
    return {"mu": found.mean, "logvar": found.logvar}


def latents(network, x):
    return {"mu": network.encode(x, return_dict=False)[0]}


class Case(NamedTuple):
    """A class with a small config, and its pipeline's steps."""

    kind: str
    config: dict
    stride: int
    encode: Callable
    normalise: Callable
    decode: Callable = lambda network, z: network.decode(z).sample / 2 + 0.5


CASES = {
    "flux1": Case(
        "AutoencoderKL",
        BLOCKS | {"scaling_factor": 0.36, "shift_factor": 0.11, "use_quant_conv": False},
        2,
        posterior,
        lambda _, z: (z - 0.11) * 0.36,
    ),
    "playground": Case(
        "AutoencoderKL",
        BLOCKS | {"scaling_factor": 0.5, "latents_mean": MEAN, "latents_std": STD},
        2,
        posterior,
        lambda _, z: (z - per_channel(MEAN)) * 0.5 / per_channel(STD),
    ),
    "flux2": Case(
        "AutoencoderKLFlux2",
        BLOCKS | {"latent_channels": 3, "batch_norm_eps": 0.01},
        4,
        lambda *both: {k: Flux2Pipeline._patchify_latents(z) for k, z in posterior(*both).items()},
        lambda network, z: network.bn(z),
        lambda network, z: network.decode(Flux2Pipeline._unpatchify_latents(z)).sample / 2 + 0.5,
    ),
    "qwen": Case(
        "AutoencoderKLQwenImage",
        {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 2, 2], "num_res_blocks": 1}
        | {"temperal_downsample": [False, True], "latents_mean": MEAN, "latents_std": STD},
        4,
        lambda network, x: {k: z[:, :, 0] for k, z in posterior(network, x[:, :, None]).items()},
        lambda _, z: (z - per_channel(MEAN)) / per_channel(STD),
        lambda network, z: network.decode(z[:, :, None]).sample[:, :, 0] / 2 + 0.5,
    ),
    "sana": Case(
        "AutoencoderDC",
        {"latent_channels": 4, "attention_head_dim": 2, "scaling_factor": 0.41}
        | {"downsample_block_type": "Conv", "upsample_block_type": "interpolate"}
        | {
            f"{half}_{key}": value
            for half in ("encoder", "decoder")
            for key, value in {
                "block_types": ["ResBlock", "EfficientViTBlock"],
                "block_out_channels": [8, 8],
                "layers_per_block": [1, 1],
                "qkv_multiscales": [[], [5]],
            }.items()
        },
        2,
        latents,
        lambda _, z: z * 0.41,
    ),
    "tiny": Case(
        "AutoencoderTiny",
        {"encoder_block_out_channels": [8] * 3, "decoder_block_out_channels": [8] * 3}
        | {"num_encoder_blocks": [1] * 3, "num_decoder_blocks": [1] * 3},
        4,
        latents,
        lambda _, z: z,
    ),
    "vq": Case(
        "VQModel",
        BLOCKS | {"vq_embed_dim": 5, "scaling_factor": 0.7},
        2,
        latents,
        lambda _, z: z * 0.7,
    ),
    "kandinsky": Case(
        "VQModel",
        BLOCKS | {"norm_type": "spatial", "block_out_channels": [32, 32]},
        2,
        latents,
        lambda _, z: z,
        lambda network, z: network.decode(z, force_not_quantize=True).sample / 2 + 0.5,
    ),
    "amused": Case(
        "VQModel",
        BLOCKS | {"lookup_from_codebook": True, "mid_block_add_attention": False},
        2,
        lambda network, x: latents(network, x / 2 + 0.5),
        lambda _, z: z,
        lambda network, z: network.decode(z).sample,
    ),
}
ONE_OF_EACH_CLASS = ["flux1", "flux2", "qwen", "sana", "tiny", "vq"]


def build(name, **config):
    torch.manual_seed(0)
    network = getattr(diffusers, CASES[name].kind)(**CASES[name].config | config)
    for key, weight in network.state_dict().items():
        if key.startswith(("bn.running", "quantize.")):  # which start out trivial
            weight.uniform_(-0.5 * ("var" not in key), 0.5)
    return network.eval().requires_grad_(False)


def saved(name, folder):
    network = build(name)
    network.save_pretrained(folder)
    return network, load_model(f"diffusers:{folder}")


def normalised(recipe, z):
    if recipe["latents_mean"] is not None:
        z = (z - per_channel(recipe["latents_mean"])) / per_channel(recipe["latents_std"])
    return (z - recipe["latent_shift"]) * recipe["latent_scale"]


@pytest.mark.parametrize("name", CASES)
def test_latents_images_and_normalisation_are_the_pipelines(tmp_path, name):
    case, (network, model) = CASES[name], saved(name, tmp_path)
    expected, found = case.encode(network, X), model.fitted((16, 24)).encode(PIXELS)
    assert found.keys() == expected.keys()
    for field, values in expected.items():
        assert relative_error(found[field], values) < 2e-5
    z, recipe = expected["mu"], json.loads(json.dumps(model.recipe()))
    assert z.shape[1:] == (model.latent_shape[0], 16 // case.stride, 24 // case.stride)
    assert relative_error(model.decode(z), case.decode(network, z).clamp(0, 1)) < 2e-5
    assert relative_error(normalised(recipe, z), case.normalise(network, z)) < 1e-6
    with pytest.raises(PylatentError, match=f"multiple of {case.stride}"):
        model.fitted((16, 16 + case.stride // 2))


@pytest.mark.parametrize("name", ONE_OF_EACH_CLASS)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-5), ("bf16", 5e-2)])
def test_buckets_are_extracted_and_verified(tmp_path, name, precision, tolerance):
    network, _ = saved(name, tmp_path / "net")
    (tmp_path / "in").mkdir()
    images = [PIXELS[0], PIXELS[1].swapaxes(0, 1), PIXELS[1]]
    for number, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"in/{number}.png")
    store = extract(
        tmp_path / "in", f"diffusers:{tmp_path}/net", tmp_path / "out", fit="buckets", size=32,
        bucket_step=8, upscale=False, precision=precision, store_dtype="float32", quiet=True,
    )  # fmt: skip
    for row, x in enumerate([X[0], X[1].mT, X[1]]):
        for field, values in CASES[name].encode(network, x[None]).items():
            assert relative_error(store[field][row], values[0]) < tolerance
    expected = CASES[name].normalise(network, CASES[name].encode(network, X)["mu"])
    assert relative_error(store.rows(scaled=True)[0]["z"], expected[0]) < tolerance
    assert verify(tmp_path / "out")[-1].startswith("Sample: ")


def test_a_bucket_step_below_the_stride_is_refused(tmp_path):
    with pytest.raises(PylatentError, match=r"multiple of 4.*bucket_step"):
        saved("flux2", tmp_path)[1].fitted(32, "buckets", bucket_step=2)


def test_onnx_files_give_the_same_latents_and_images(tmp_path):
    case, (network, model) = CASES["tiny"], saved("tiny", tmp_path)
    encoder, decoder = map(
        onnxruntime.InferenceSession, export_onnx(model.fitted((16, 24)), tmp_path)
    )
    z = case.encode(network, X)["mu"]
    assert relative_error(encoder.run(["mu"], {"images": X.numpy()})[0], z) < 2e-5
    images = case.decode(network, z).clamp(0, 1)
    assert relative_error(decoder.run(None, {"mu": z.numpy()})[0], images) < 2e-5


def test_an_autoencoder_kl_has_the_recipe_of_released_stores(tmp_path):
    recipe = saved("playground", tmp_path)[1].recipe()
    assert len(recipe.pop("weights")) == 32
    assert recipe == {
        "architecture": "diffusers",
        "latent_shift": 0.0,
        "latent_scale": 0.5,
        "latents_mean": MEAN,
        "latents_std": STD,
        "activation": "silu",
        "norm_groups": 4,
    }


def test_a_vq_model_whose_config_has_no_scale_is_not_given_stable_diffusions(tmp_path):
    build("vq").save_pretrained(tmp_path / "vqvae")
    config = json.loads((file := tmp_path / "vqvae/config.json").read_text())
    del config["scaling_factor"]
    file.write_text(json.dumps(config))
    model = load_model(f"diffusers:{tmp_path}")
    assert model.recipe()["latent_scale"] is None
    assert "only be read unscaled" in model.notes[0]


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_sharded_weights_load_as_one_file_does(tmp_path, variant):
    network = build("flux2").half()
    network.save_pretrained(tmp_path / "shards", max_shard_size="20KB", variant=variant)
    network.float().save_pretrained(tmp_path / "whole")
    assert len(list(tmp_path.glob("shards/*.safetensors"))) > 1
    shards, whole = (load_model(f"diffusers:{tmp_path}/{x}") for x in ("shards", "whole"))
    assert shards.recipe() == whole.recipe()


def test_a_model_outlives_a_change_to_its_file(tmp_path):
    model = saved("tiny", tmp_path)[1]
    before = model.weights_hash()
    with model.file.open("r+b") as file:
        file.write(bytes(model.file.stat().st_size))
    assert model.weights_hash() == before


@pytest.mark.parametrize(("gain", "is_accepted"), [(1.0002, True), (1.002, False)])
def test_checks_allow_for_magnified_rounding_and_no_more(tmp_path, monkeypatch, gain, is_accepted):
    model = saved("flux1", tmp_path / "net")[1].fitted((16, 24))
    exact = OperatorEncoder.__call__

    def scaled(*given):
        return {name: values * gain for name, values in exact(*given).items()}

    monkeypatch.setattr(OperatorEncoder, "__call__", scaled)
    np.save(tmp_path / "in.npy", PIXELS)
    run = partial(extract, tmp_path / "in.npy", model, tmp_path / "out", store_dtype="float32")
    if is_accepted:
        assert 1e-4 < relative_error(run()["mu"][:], model(X)["mu"]) < 1e-3
        assert len(run()) == len(PIXELS)
        assert verify(tmp_path / "out")[-1].startswith("Sample: ")
    else:
        with pytest.raises(PylatentError, match="where 1e-03 is allowed"):
            run()
