"""timm's and diffusers' encoders, against their own libraries' output."""

import json
import os
from functools import partial

import cloudpickle
import diffusers
import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from helpers import REFERENCE, relative_error
from PIL import Image
from torchvision import transforms

from pylatent import PylatentError, extract, load_model, verify

PHOTOS = np.load(REFERENCE / "images.npz")["photos"][:, 30:231]  # 201x256

needs_hub = pytest.mark.skipif(
    not os.environ.get("PYLATENT_TEST_HUB"), reason="PYLATENT_TEST_HUB is not set"
)


def transformed(transform, photos=PHOTOS):
    return torch.stack([transform(Image.fromarray(photo)) for photo in photos])


@torch.no_grad()
def assert_equals_timm(model, name, photos=PHOTOS):
    network = timm.create_model(name, pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    expected = network(transformed(transform, photos))
    assert relative_error(model.encode(photos)["features"], expected) < 2e-5


@torch.no_grad()
def assert_equals_diffusers(model, network, size):
    steps = transforms.Resize(size), transforms.CenterCrop(size), transforms.ToTensor()
    x = transformed(transforms.Compose([*steps, transforms.Normalize(0.5, 0.5)]))
    posterior, latents = network.encode(x).latent_dist, model.encode(PHOTOS)
    assert relative_error(latents["mu"], posterior.mean) < 1e-4
    assert relative_error(latents["logvar"], posterior.logvar) < 1e-4
    images = network.decode(posterior.mean[:1]).sample[0] / 2 + 0.5
    assert relative_error(model.reconstruct(PHOTOS[0]), images.clamp(0, 1)) < 1e-4


def timm_folder(folder, name="test_resnet", **rule):
    network = timm.create_model(name, pretrained_cfg_overlay=rule)
    for weight in network.parameters():  # some start at zero, which would hide whole branches
        weight.data += torch.randn_like(weight) / 20
    timm.models.save_for_hf(network, folder, safe_serialization=True)
    return folder


def download_from(folder, repository, name, revision):
    if not (folder / name).exists():
        raise huggingface_hub.errors.EntryNotFoundError(name)
    return folder / name


def vae_folder(folder, **options):
    network = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[8, 16],
        norm_num_groups=4,
        scaling_factor=0.36,
        shift_factor=0.11,
    )
    network.save_pretrained(folder, **options)
    return network.eval()


@pytest.mark.parametrize(
    ("name", "rule", "pooling"),
    [
        ("test_resnet", {}, "avg"),
        ("test_efficientnet", {"crop_mode": "squash", "crop_pct": 0.8}, "avg"),
        ("test_vit", {}, "token"),
    ],
)
def test_a_timm_folder_gives_timms_features(tmp_path, name, rule, pooling):
    timm_folder(tmp_path, name, **rule)
    before = torch.get_rng_state()
    model = cloudpickle.loads(cloudpickle.dumps(load_model(f"timm:{tmp_path}")))
    assert torch.equal(torch.get_rng_state(), before)
    for photos in PHOTOS, PHOTOS[:, :160, :160]:  # which is its size, and is still cropped
        assert_equals_timm(model, f"local-dir:{tmp_path}", photos)
    recipe = json.loads(json.dumps(model.recipe()))
    assert (recipe["name"].partition(".")[0], recipe["pooling"]) == (name, pooling)


def test_a_timm_encoder_that_never_has_a_classifier_gives_its_tokens(tmp_path):
    sizes = {"embed_dim": 32, "depth": 1, "num_heads": 2, "out_features": 8}
    rule = {"input_size": (3, 64, 64)}
    network = timm.create_model("qwen3_vit_88m_enc", pretrained_cfg_overlay=rule, **sizes)
    assert not hasattr(network, "reset_classifier")
    timm.models.save_for_hf(network, tmp_path, model_args=sizes, safe_serialization=True)
    model = load_model(f"timm:{tmp_path}")
    assert_equals_timm(model, f"local-dir:{tmp_path}")
    assert model.encode(PHOTOS[0])["features"].shape == (4, 8)


def test_a_size_that_a_transformer_cannot_take_is_refused(tmp_path):
    with pytest.raises(PylatentError, match="`size='100x100'`: does not suit"):
        load_model(f"timm:{timm_folder(tmp_path, 'test_vit')}").fitted(100)


def test_a_diffusers_pipelines_folder_gives_its_unscaled_latents(tmp_path):
    network = vae_folder(tmp_path / "vae")
    model = cloudpickle.loads(cloudpickle.dumps(load_model(f"diffusers:{tmp_path}").fitted(48)))
    assert_equals_diffusers(model, network, 48)
    assert (model.recipe()["latent_shift"], model.recipe()["latent_scale"]) == (0.11, 0.36)
    with pytest.raises(PylatentError, match="multiple of 2"):
        model.fitted(47)


def test_force_upcast_follows_the_config_and_is_not_in_the_recipe(tmp_path):
    vae_folder(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["force_upcast"]
    models = []
    for stated in {}, {"force_upcast": True}, {"force_upcast": False}:
        (tmp_path / "config.json").write_text(json.dumps(config | stated))
        models.append(load_model(f"diffusers:{tmp_path}").fitted(16))
    assert [model.force_upcast for model in models] == [False, True, False]
    assert models[1].recipe() == models[2].recipe()


@pytest.mark.parametrize(("hub", "write"), [("timm", timm_folder), ("diffusers", vae_folder)])
def test_missing_and_pickled_weights_are_refused(tmp_path, hub, write):
    write(tmp_path)
    (file,) = tmp_path.glob("*.safetensors")
    state = safetensors.torch.load(file.read_bytes())
    key = min(key for key in state if "conv1.weight" in key)
    safetensors.torch.save_file({name: state[name] for name in state.keys() - {key}}, file)
    with pytest.raises(PylatentError, match=f"(?i)missing key.*{key}"):
        load_model(f"{hub}:{tmp_path}")
    file.unlink()
    torch.save(state, file.with_name(file.stem.replace("model", "pytorch_model") + ".bin"))
    torch.save(state, file.with_suffix(".bin"))
    with pytest.raises(PylatentError, match="pickled weights are never loaded"):
        load_model(f"{hub}:{tmp_path}")
    with pytest.raises(PylatentError, match="there is no such"):
        load_model(f"{hub}:{tmp_path}/absent")


def test_a_timm_config_that_drops_the_classifier_does_not_hide_missing_weights(tmp_path):
    config = json.loads((timm_folder(tmp_path) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_args": {"num_classes": 0}}))
    assert_equals_timm(load_model(f"timm:{tmp_path}"), f"local-dir:{tmp_path}")
    state = safetensors.torch.load((file := tmp_path / "model.safetensors").read_bytes())
    del state["bn1.weight"]
    safetensors.torch.save_file(state, file)
    with pytest.raises(PylatentError, match=r"missing keys: bn1\.weight"):
        load_model(f"timm:{tmp_path}")


@pytest.mark.parametrize(
    ("library", "write", "name", "first", "other"),
    [
        ("timm", timm_folder, "test_resnet", "hub", "timm:./test_resnet"),
        ("timm", timm_folder, "owner/net", "local", "timm:hf-hub:owner/net"),
        ("diffusers", vae_folder, "owner/net", "local", "diffusers:hf-hub:owner/net"),
    ],
)
def test_a_folder_and_a_hub_model_of_one_name_can_each_be_chosen(
    tmp_path, monkeypatch, library, write, name, first, other
):
    folders = {"hub": tmp_path / "cache", "local": tmp_path / name}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", partial(download_from, folders["hub"]))
    monkeypatch.chdir(tmp_path)
    write(folders["hub"])
    assert load_model(f"{library}:{name}").notes == ()
    write(folders["local"])
    hashes = {key: load_model(f"{library}:{path}").weights_hash() for key, path in folders.items()}
    assert hashes["hub"] != hashes["local"]
    assert load_model(f"{library}:local-dir:{name}").weights_hash() == hashes["local"]

    model, chosen = load_model(f"{library}:{name}"), load_model(other)
    assert model.notes[0].endswith(f"name {other}.")
    assert model.weights_hash() == hashes.pop(first)
    assert ([chosen.weights_hash()], chosen.notes) == (list(hashes.values()), ())
    assert model.recipe().keys() == chosen.recipe().keys()


@pytest.mark.parametrize(("library", "write"), [("timm", timm_folder), ("diffusers", vae_folder)])
@pytest.mark.parametrize("given", [str, load_model])
def test_verify_finds_a_local_folder_from_elsewhere(tmp_path, monkeypatch, library, write, given):
    write(tmp_path / "net")
    np.save(tmp_path / "photos.npy", PHOTOS)
    monkeypatch.chdir(tmp_path)
    extract("photos.npy", given(f"{library}:./net"), "out", quiet=True)
    monkeypatch.chdir(tmp_path / "out")
    assert verify(".")[-1].startswith("Sample: ")


@pytest.mark.parametrize(("library", "write"), [("timm", timm_folder), ("diffusers", vae_folder)])
@pytest.mark.parametrize("pattern", ["config.json", "*.safetensors"])
def test_a_fifo_in_the_folder_is_refused(tmp_path, library, write, pattern):
    write(tmp_path)
    (file,) = tmp_path.glob(pattern)
    file.unlink()
    os.mkfifo(file)
    with pytest.raises(PylatentError, match=f"{file.name}: is a pipe"):
        load_model(f"{library}:{tmp_path}")


@needs_hub
def test_resnet_18_from_the_hub():
    assert_equals_timm(load_model("timm:resnet18.a1_in1k"), "resnet18.a1_in1k")


@needs_hub
def test_stable_diffusions_vae_from_the_hub():
    model = load_model("diffusers:stabilityai/sd-vae-ft-mse")
    assert (model.input.shape, model.recipe()["latent_scale"]) == ((256, 256, 3), 0.18215)
    network = diffusers.AutoencoderKL.from_pretrained(model.file.parent, low_cpu_mem_usage=False)
    assert_equals_diffusers(model.fitted(64), network, 64)
