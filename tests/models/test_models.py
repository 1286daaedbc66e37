import argparse
import gzip
import json
import os
import pickle
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import EXAMPLES, REFERENCE, example_latents, flip_byte, random_images, relative_error
from PIL import Image
from reference.weights import stand_in_state

from pylatent import PylatentError, load_model, preprocess

FRAMES = np.load(REFERENCE / "images.npz")["frames"]


def state_of(name):
    return stand_in_state(REFERENCE / f"{name}.json")


def assert_matches_original(latents, name):
    expected = np.load(REFERENCE / f"{name}.npz")
    assert list(latents) == ["mu", "logvar"]
    for field, values in latents.items():
        assert relative_error(values, expected[field]) < 1e-5


def under(prefix, state):
    return {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)}


def resized(images, size, resample):
    return np.stack([Image.fromarray(image).resize((size, size), resample) for image in images])


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
@pytest.mark.parametrize(
    ("name", "container"),
    [
        ("world_models_zhoubin", lambda state: {"model": state, "loss": np.float32(3)}),
        ("world_models_zhoubin", lambda s: {"model": {f"module.{k}": v for k, v in s.items()}}),
        ("world_models_ctallec", lambda state: {"epoch": 3, "state_dict": state, "optimizer": {}}),
        ("burgess", lambda state: state),
        ("burgess", lambda state: {"vae": state, "loss": torch.ones(1), "adam": {"state": {}}}),
        ("burgess", lambda s: {part: under(f"{part}.", s) for part in ("encoder", "decoder")}),
        ("burgess", lambda s: {"state_dict": {f"model._orig_mod.{k}": v for k, v in s.items()}}),
        ("burgess", lambda s: {k.replace("coder.", "coder.module."): v for k, v in s.items()}),
    ],
)
def test_checkpoints_give_the_originals_numbers(tmp_path, name, container, zipped):
    file = tmp_path / "best.tar"
    torch.save(container(state_of(name)), file, _use_new_zipfile_serialization=zipped)
    model, expected = load_model(file), np.load(REFERENCE / f"{name}.npz")
    assert_matches_original(model.encode(FRAMES), name)
    assert relative_error(model.decode(expected["mu"][:1]), expected["decoded"]) < 1e-5
    assert relative_error(model.reconstruct(FRAMES[0]), expected["decoded"][0]) < 1e-5


def tensorflow_vae(arrays, frames):
    """hardmaru's graph on its own arrays: NHWC, with kernels as TensorFlow lays them out."""
    layers = [
        (kernel / 1e4, bias / 1e4) for kernel, bias in zip(arrays[::2], arrays[1::2], strict=True)
    ]
    x = frames / 255
    for kernel, bias in layers[:4]:
        windows = np.lib.stride_tricks.sliding_window_view(x, (4, 4), (1, 2))[:, ::2, ::2]
        x = np.maximum(np.einsum("nyxcij,ijco->nyxo", windows, kernel, optimize=True) + bias, 0)
    mu, logvar = (x.reshape(len(x), -1) @ kernel + bias for kernel, bias in layers[4:6])
    x = (mu @ layers[6][0] + layers[6][1]).reshape(-1, 1, 1, 1024)
    for number, (kernel, bias) in enumerate(layers[7:]):
        reach = 2 * x.shape[1] - 1
        grown = np.zeros((len(x), *[reach + len(kernel) - 1] * 2, len(bias))) + bias
        for i, j in np.ndindex(kernel.shape[:2]):
            grown[:, i : i + reach : 2, j : j + reach : 2] += x @ kernel[i, j].T
        x = np.maximum(grown, 0) if number < 3 else 1 / (1 + np.exp(-grown))
    return mu, logvar, x.transpose(0, 3, 1, 2)


def test_vae_json_gives_its_tensorflow_graphs_numbers(tmp_path):
    kernels = [(4, 4, 3, 32), (4, 4, 32, 64), (4, 4, 64, 128), (4, 4, 128, 256)]
    kernels += [(1024, 32), (1024, 32), (32, 1024)]
    kernels += [(5, 5, 128, 1024), (5, 5, 64, 128), (6, 6, 32, 64), (6, 6, 3, 32)]
    biases = [32, 64, 128, 256, 32, 32, 1024, 128, 64, 32, 3]
    rng = np.random.default_rng(0)
    shapes = [shape for pair in zip(kernels, biases, strict=True) for shape in pair]
    arrays = [rng.integers(-900, 901, shape) for shape in shapes]
    (tmp_path / "vae.json").write_text(json.dumps([a.tolist() for a in arrays]), "utf-8-sig")
    model = load_model(tmp_path / "vae.json")
    results = *model.encode(FRAMES).values(), model.reconstruct(FRAMES)
    for result, expected in zip(results, tensorflow_vae(arrays, FRAMES), strict=True):
        assert relative_error(result, expected) < 1e-5


def test_disvaes_published_models_give_the_originals_numbers(real_data):
    celeba = load_model(real_data / "disvae/VAE_celeba")
    assert_matches_original(celeba.encode(FRAMES), "real_disvae_celeba")
    large = random_images(2, 218, 178, 3)
    shrunk = resized(large, 64, Image.Resampling.LANCZOS)
    assert torch.equal(celeba.encode(large)["mu"], celeba.encode(shrunk)["mu"])

    sprites = np.load(real_data / "dsprites_32.npz")["imgs"][..., None]
    latents = load_model(real_data / "disvae/btcvae_dsprites").encode(sprites, max_value=1)
    assert_matches_original(latents, "real_disvae_dsprites")

    (file,) = (real_data / "mnist").glob("t10k-images*")
    digits = np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, 256 * 784, 16)
    latents = load_model(real_data / "disvae/VAE_mnist").encode(digits.reshape(256, 28, 28, 1))
    assert_matches_original(latents, "real_disvae_mnist")


def test_safetensors_and_a_models_own_state_dict_load(tmp_path):
    safetensors.torch.save_file(state_of("world_models_ctallec"), tmp_path / "a")
    safetensors.torch.save_file(load_model(tmp_path / "a").state_dict(), tmp_path / "b")
    assert_matches_original(load_model(tmp_path / "b").encode(FRAMES), "world_models_ctallec")


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
@pytest.mark.filterwarnings("ignore:Couldn't retrieve source code")
def test_weights_load_from_beside_foreign_objects_and_no_code_runs(tmp_path, zipped):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    layer = torch.nn.Linear(2, 2)
    saved = {
        "hook": MakesAFolder(),
        "model": layer,
        "optimizer": torch.optim.Adam(layer.parameters()),
        "arguments": argparse.Namespace(seeds={1, 2}, curve=np.arange(3)),
        "state_dict": state_of("burgess"),
    }
    torch.save(saved, tmp_path / "model.pt", _use_new_zipfile_serialization=zipped)
    assert_matches_original(load_model(tmp_path).encode(FRAMES), "burgess")
    (tmp_path / "bare.pkl").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(PylatentError, match="cannot be read as a checkpoint"):
        load_model(tmp_path / "bare.pkl")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_weights_of_any_precision_that_were_saved_from_a_gpu_load(tmp_path, monkeypatch, dtype):
    state = {key: value.to(dtype) for key, value in state_of("burgess").items()}
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    torch.save(state, tmp_path / "model.pt")
    assert b"cuda:3" in (tmp_path / "model.pt").read_bytes()
    expected = {key: value.float() for key, value in state.items()}
    torch.testing.assert_close(load_model(tmp_path).state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("prefixes", "message"), [(("ema.", "vae."), "#ema or .*#vae"), (("", "module."), "twice")]
)
def test_a_file_of_two_networks_is_refused(tmp_path, prefixes, message):
    state = {prefix + k: v for prefix in prefixes for k, v in state_of("burgess").items()}
    torch.save(state, tmp_path / "model.pt")
    with pytest.raises(PylatentError, match=message):
        load_model(tmp_path)


def test_weights_that_are_views_of_one_buffer_load(tmp_path):
    state = state_of("burgess")
    views = torch.cat([v.flatten() for v in state.values()]).split(
        [v.numel() for v in state.values()]
    )
    torch.save(
        {k: v.view(state[k].shape) for k, v in zip(state, views, strict=True)}, tmp_path / "m"
    )
    assert_matches_original(load_model(tmp_path / "m").encode(FRAMES), "burgess")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"encoder.conv2.bias": None}, "missing: encoder.conv2.bias"),
        ({"encoder.mu_logvar_gen.weight": None}, "missing: encoder.mu_logvar_gen.weight"),
        ({"encoder.bn.weight": torch.ones(3)}, "unexpected: encoder.bn.weight"),
        ({"encoder.lin2.bias": torch.ones(7)}, r"encoder.lin2.bias is \(7,\), not \(256,\)"),
        ({"encoder.lin2.bias": torch.ones(256) / 0}, "infinite: encoder.lin2.bias"),
        ({"encoder.lin2.bias": torch.ones(256).int()}, "not floating point: encoder.lin2.bias"),
    ],
)
def test_weights_that_do_not_fit_are_named(tmp_path, changes, message):
    torch.save(state_of("burgess") | changes, tmp_path / "model.pt")
    with pytest.raises(PylatentError, match=f"model.pt: .*{message}"):
        load_model(tmp_path)


def cut_short(file, zipped):
    torch.save(state_of("burgess"), file, _use_new_zipfile_serialization=zipped)
    file.write_bytes(file.read_bytes()[:-1000])


def bit_rotted(file):
    torch.save(state_of("burgess"), file)
    flip_byte(file, 1_000_000)


def other_zip(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("notes.txt", "")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: None, "no such file"),
        (lambda file: file.mkdir(), "holds no model.pt"),
        (lambda file: file.touch(), "is not a checkpoint"),
        (lambda file: file.write_text("<html>404</html>"), "is not a checkpoint"),
        (
            lambda file: file.write_text("version https://git-lfs.github.com/spec/v1"),
            "git lfs pull",
        ),
        (lambda file: file.write_text("[1, 2]"), "not the list of 22 arrays"),
        (lambda file: cut_short(file, zipped=True), "cannot be read"),
        (lambda file: cut_short(file, zipped=False), "cut short"),
        (bit_rotted, "CRC"),
        (other_zip, "torch.save did not write it"),
        (lambda file: torch.save([1], file), "a pickled object.*no weights"),
        (lambda file: torch.save({"vae": {}}, file), "the members vae, but no weights"),
        (lambda file: torch.save({"fc.bias": torch.ones(1)}, file), "unknown network.*burgess"),
    ],
)
def test_a_wrong_file_gives_one_line_that_names_it(tmp_path, write, message):
    write(tmp_path / "weights")
    with pytest.raises(PylatentError, match=rf"\A{tmp_path}/weights: .*{message}.*\Z"):
        load_model(tmp_path / "weights")


def test_a_model_is_frozen_unless_trainable_and_loading_draws_no_random_numbers():
    before = torch.get_rng_state()
    frozen, trainable = (load_model(EXAMPLES / "vae", trainable=flag) for flag in (False, True))
    assert torch.equal(torch.get_rng_state(), before)
    torch.nn.Sequential(frozen, trainable).train()
    assert not any(module.training for module in frozen.modules())
    assert not any(parameter.requires_grad for parameter in frozen.parameters())
    assert trainable.training
    trainable.decode(trainable(preprocess(FRAMES))["mu"]).sum().backward()
    assert all(parameter.grad is not None for parameter in trainable.parameters())


@pytest.mark.parametrize("device", ["gpu", "cuda:99"])
def test_a_device_that_is_not_there_is_named(device):
    with pytest.raises(PylatentError, match=f"`device='{device}'`: cannot be used"):
        load_model(EXAMPLES / "vae", device)


def test_encode_takes_any_count_and_layout(vae):
    images = random_images(150, 64, 64, 3)[:, ::-1]
    expected = example_latents(images)["mu"]
    with torch.autocast("cpu"):
        assert relative_error(vae.encode(images)["mu"], expected) < 1e-5
    assert relative_error(vae.encode(torch.tensor(images[7].copy()))["mu"], expected[7]) < 1e-5
    assert vae.encode(images[:0])["mu"].shape == (0, 32)


def test_other_sizes_are_resized_with_pillows_bilinear_filter(vae):
    images = random_images(3, 96, 80, 3)
    expected = example_latents(resized(images, 64, Image.Resampling.BILINEAR))["mu"]
    assert relative_error(vae.encode(torch.from_numpy(images))["mu"], expected) < 1e-5


def test_channel_first_images_are_refused_with_the_layout_wanted(vae):
    with pytest.raises(ValueError, match=r"\(4, 3, 64, 64\).*\(N, H, W, C\) with C = 3"):
        vae.encode(FRAMES.transpose(0, 3, 1, 2))


def test_the_example_vae_reconstructs_far_better_than_the_mean_frame(vae):
    frames = np.concatenate([np.load(f)["sx"] for f in (EXAMPLES / "rollouts").iterdir()])
    images = preprocess(frames)
    assert (vae.reconstruct(frames) - images).square().mean() < 0.25 * images.var(0).mean()
