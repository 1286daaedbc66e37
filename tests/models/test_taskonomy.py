"""Taskonomy's encoder and decoders, FCN5, and fetching their weights."""

import hashlib
import http.server
import threading
from functools import partial

import cloudpickle
import numpy as np
import pytest
import torch
from helpers import REFERENCE, flip_byte, random_images, relative_error
from PIL import Image
from reference.weights import stand_in_state, stand_in_tensor
from torch.nn import functional

from pylatent import PylatentError, load_model, preprocess
from pylatent.models import load_decoder, save_model
from pylatent.models.zoo.taskonomy.weights import HASHES

PHOTOS = np.load(REFERENCE / "images.npz")["photos"]
EXPECTED = np.load(REFERENCE / "taskonomy_encoder.npz")
SMALL = random_images(2, 64, 64, 3)


def scaled(images):
    return torch.tensor(images).permute(0, 3, 1, 2) / 127.5 - 1


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """As the RL code has them, and as old as the official files: legacy, and without counters."""
    folder = tmp_path_factory.mktemp("taskonomy")
    for name, part, salt in (
        ("normal", "encoder", 0),
        ("normal", "decoder", 0),
        ("curvature", "encoder", 1),
    ):
        state = stand_in_state(REFERENCE / f"taskonomy_{part}.json", salt)
        state = {key: value for key, value in state.items() if "num_batches" not in key}
        file = folder / f"{name}_{part}.dat"
        torch.save({"state_dict": state}, file, _use_new_zipfile_serialization=False)
    torch.save(stand_in_state(REFERENCE / "fcn5.json"), folder / "fcn5.pth")
    return folder


@pytest.fixture(scope="module")
def normal(folder):
    return load_model("taskonomy:normal", weights=folder)


def test_the_encoder_gives_the_originals_numbers(folder, normal):
    assert sum(weight.numel() for weight in normal.parameters()) == 23_655_504
    assert relative_error(normal.encode(PHOTOS)["features"], EXPECTED["features"]) < 5e-5
    assert relative_error(normal.encode(PHOTOS[1])["features"], EXPECTED["features"][1]) < 5e-5
    raw = load_model(folder / "normal_encoder.dat", group_norm=False)
    assert relative_error(raw(scaled(PHOTOS))["features"], EXPECTED["unnormalized"]) < 1e-5
    assert (normal.recipe()["group_norm"], raw.recipe()["group_norm"]) == (True, False)


def test_the_decoder_gives_the_originals_numbers(folder):
    (expected,) = np.load(REFERENCE / "taskonomy_decoder.npz").values()
    decoder = load_decoder(folder / "normal_decoder.dat")
    decoded = decoder(torch.tensor(EXPECTED["features"][:1]), allow_normalized=True)
    assert relative_error(decoded[..., ::4, ::4], expected) < 1e-5
    with pytest.raises(PylatentError, match="is a Taskonomy decoder"):
        load_model(folder / "normal_decoder.dat")


def test_the_decoder_gets_unnormalised_features_and_refuses_others(folder, normal):
    model, decoder = normal.fitted(64), load_decoder("taskonomy:normal", weights=folder)
    expected = decoder(normal.unnormalized(scaled(SMALL)))
    assert relative_error(model.reconstruct(SMALL), expected) < 1e-4
    features = model.encode(SMALL)["features"]
    for decode in model.decode, decoder:
        with pytest.raises(PylatentError, match="been through the GroupNorm"):
            decode(features)
    assert not any("decoder" in key for key in model.state_dict())
    assert len(cloudpickle.dumps(model)) < 100e6


@pytest.mark.parametrize("outputs", [1, 17])
def test_only_segment_semantics_decoder_gives_logits(tmp_path, outputs):
    state = stand_in_state(REFERENCE / "taskonomy_decoder.json")
    state["decoder_output.0.weight"] = torch.zeros(outputs, 16, 3, 3)
    state["decoder_output.0.bias"] = torch.full((outputs,), 2.0)
    torch.save(state, tmp_path / "decoder.pth")
    decoded = load_decoder(tmp_path / "decoder.pth").decode(np.ones((8, 1, 2)))
    expected = np.full((outputs, 16, 32), 2 if outputs == 17 else np.tanh(2))
    assert relative_error(decoded, expected) < 1e-6


def test_a_classifying_decoder_flattens_channels_last(tmp_path):
    shapes = {"fc0.weight": [2048, 2048], "fc2.weight": [63, 2048], "fc2.bias": [63]}
    shapes |= {f"bn0.{key}": [2048] for key in ("running_mean", "running_var", "weight", "bias")}
    state = {key: stand_in_tensor(key, shape) for key, shape in shapes.items()}
    torch.save(state, tmp_path / "class_scene_decoder.pth")
    first, last, bias, *norm = state.values()
    x = torch.tensor(EXPECTED["unnormalized"])
    hidden = torch.einsum("ncyx,oyxc->no", x, first.view(2048, 16, 16, 8))
    expected = functional.batch_norm(hidden, *norm).relu() @ last.T + bias
    decoder = load_decoder("taskonomy:class_scene", weights=tmp_path)
    assert relative_error(decoder.decode(x), expected) < 1e-5


def test_tasks_are_joined_in_the_order_asked(folder, normal):
    both = load_model("taskonomy:curvature, normal", weights=folder).fitted(64)
    curvature = load_model("taskonomy:curvature", weights=folder)
    expected = torch.cat([task(scaled(SMALL))["features"] for task in (curvature, normal)], 1)
    assert relative_error(both.encode(SMALL)["features"], expected) < 1e-4
    assert both.recipe()["tasks"] == ["curvature", "normal"]
    raw = both.fitted()
    raw.group_norm = False
    expected = torch.cat([task.unnormalized(scaled(SMALL)) for task in (curvature, normal)], 1)
    assert relative_error(raw.encode(SMALL)["features"], expected) < 1e-4
    assert both.group_norm


def test_images_are_cropped_to_a_square_and_then_resized(folder):
    model, image = load_model(folder / "fcn5.pth"), random_images(90, 130, 3)
    square = Image.fromarray(image[:, 20:110]).resize((256, 256), Image.Resampling.BILINEAR)
    expected = model(scaled(np.array(square)[None]))["features"][0]
    assert relative_error(model.encode(image)["features"], expected) < 1e-5


def test_fcn5_gives_the_originals_numbers(folder):
    features = load_model(folder / "fcn5.pth").encode(PHOTOS)["features"]
    assert relative_error(features, np.load(REFERENCE / "fcn5.npz")["features"]) < 1e-5


def test_the_official_fcn5_file_gives_the_originals_numbers(real_data):
    features = load_model(real_data / "fcn5/curvature-distilled.pth").encode(PHOTOS)["features"]
    expected = np.load(REFERENCE / "real_fcn5_curvature.npz")["features"]
    assert relative_error(features, expected) < 1e-5


def test_the_published_students_are_known_by_their_weights(real_data, folder, tmp_path, caplog):
    state = load_model(real_data / "fcn5/curvature-distilled.pth").state_dict()
    assert "appear untrained" in caplog.text
    torch.save(state, tmp_path / "normal_encoder.pth")
    (tmp_path / "curvature_encoder.dat").symlink_to(folder / "curvature_encoder.dat")
    (note,) = load_model("taskonomy:curvature,normal", weights=tmp_path).notes
    assert note.startswith(f"{tmp_path}/normal_encoder.pth: holds side-tuning's published")
    state["conv5.0.weight"] += 0.01
    torch.save(state, tmp_path / "curvature-distilled.pth")
    assert load_model(tmp_path / "curvature-distilled.pth").notes == ()


def test_a_decoder_is_chosen_among_several_too(tmp_path, folder, caplog):
    state = stand_in_state(REFERENCE / "taskonomy_decoder.json")
    state["decoder_output.0.weight"] = torch.zeros(3, 16, 3, 3)
    biases = {"model": 1.0, "model_ema": 2.0}
    key, file = "decoder_output.0.bias", tmp_path / "decoder.pth"
    torch.save({name: state | {key: torch.full((3,), x)} for name, x in biases.items()}, file)
    for name, bias in (f"{file}#model_ema", 2), (file, 1):
        assert not caplog.text
        model = load_model(folder / "fcn5.pth", decoder=name)
        np.testing.assert_allclose(model.decode(np.ones((8, 1, 2))), np.tanh(bias), rtol=1e-6)
    assert f"{file}#model_ema" in caplog.text


def test_fcn5s_residual_variant_without_groupnorm_keys(tmp_path):
    state = stand_in_state(REFERENCE / "fcn5.json")
    state = {key: value for key, value in state.items() if not key.startswith("groupnorm")}
    state["residual.0.weight"] = stand_in_tensor("first", [64, 3, 8, 8])
    state["residual.1.weight"] = stand_in_tensor("second", [256, 64, 3, 3])
    torch.save(state, tmp_path / "student.pth")

    def convolve(name, x, stride, padding=1):
        return functional.conv2d(x, state[f"{name}.weight"], None, stride, padding)

    def stage(name, *arguments):
        affine = state[f"{name}.1.weight"], state[f"{name}.1.bias"]
        return functional.group_norm(convolve(f"{name}.0", *arguments), 2, *affine).relu()

    x = scaled(SMALL).contiguous()
    x = stage("conv2", stage("conv1", x, 4, 2), 2) + convolve(
        "residual.1", convolve("residual.0", x, 4, 2), 2
    )
    x = stage("conv5", stage("conv4", stage("conv3", x, 2), 1), 1) + stage("skip", x, 2)
    features = load_model(tmp_path / "student.pth").fitted(64).encode(SMALL)["features"]
    assert relative_error(features, functional.group_norm(x, 2)) < 1e-5


@pytest.mark.parametrize("key", ["conv3.1.weight", "groupnorm.bias"])
def test_nothing_else_of_fcn5_may_be_missing(tmp_path, key):
    state = stand_in_state(REFERENCE / "fcn5.json")
    del state[key]
    torch.save(state, tmp_path / "model.pt")
    with pytest.raises(PylatentError, match=f"missing: {key}"):
        load_model(tmp_path)


def test_a_resnet_50_is_not_taken_for_taskonomy(tmp_path, normal):
    trunk = {key: torch.ones(1) for key in normal.state_dict() if "compress" not in key}
    torch.save(trunk | {"fc.bias": torch.ones(1000)}, tmp_path / "model.pt")
    with pytest.raises(PylatentError, match=r"unknown network.*fcn5, taskonomy"):
        load_model(tmp_path)


def test_a_saved_folder_keeps_the_size_and_the_groupnorm_option(tmp_path, folder):
    model = load_model(folder / "fcn5.pth", group_norm=False).fitted((64, 96), "squash")
    loaded = load_model(save_model(model, tmp_path))
    expected = model.unnormalized(preprocess(model.input.fitting.apply(SMALL), 0.5, 0.5))
    assert relative_error(loaded.encode(SMALL)["features"], expected) < 1e-5
    assert load_model(tmp_path, group_norm=True).group_norm


@pytest.fixture
def server(tmp_path, folder, monkeypatch):
    """Serves FCN5's small file as task normal's. Gives the URL, the file and the requests."""
    data, requests = (folder / "fcn5.pth").read_bytes(), []
    digest = hashlib.sha256(data).hexdigest()
    file = tmp_path / f"normal_encoder-{digest}.pth"
    file.write_bytes(data)
    monkeypatch.setitem(HASHES["normal"], "encoder", digest)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/", file, requests
        server.shutdown()


def test_weights_are_fetched_into_torchs_cache_and_again_only_if_damaged(tmp_path, server):
    url, file, requests = server
    for _ in range(2):
        model = load_model("taskonomy:normal", weights=url)
    assert requests == [f"/{file.name}"]
    assert model.file == tmp_path / "torch/hub/checkpoints" / file.name
    flip_byte(model.file, 1_000_000)
    assert load_model("taskonomy:normal", weights=url).file.read_bytes() == file.read_bytes()


def test_a_folders_official_file_is_checked_and_its_rival_is_named(tmp_path, server):
    _, file, _ = server
    (rival := tmp_path / "normal_encoder.pth").touch()
    (note,) = load_model("taskonomy:normal", weights=tmp_path).notes
    assert f"name {rival} as the model" in note
    flip_byte(file, 1_000_000)
    with pytest.raises(PylatentError, match="does not have the SHA-256 in its name"):
        load_model("taskonomy:normal", weights=tmp_path)


def test_a_download_with_another_hash_or_none_at_all_leaves_nothing(tmp_path, server):
    url, file, _ = server
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(PylatentError, match="has the sha256 hash"):
        load_model("taskonomy:normal", weights=url)
    with pytest.raises(PylatentError, match=r"curvature_encoder.*404"):
        load_model("taskonomy:curvature", weights=url)
    assert not list((tmp_path / "torch/hub/checkpoints").iterdir())


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("taskonomy:normals", "'normals' is not a task.*autoencoding"),
        ("taskonomy:", "is not a task"),
        ("taskonomy:normal,normal", "names normal twice"),
        ("taskonomy:jigsaw", "holds no jigsaw_encoder"),
        ("transformers:a/b", "`weights`: is for .*taskonomy"),
    ],
)
def test_a_wrong_name_is_explained(folder, name, message):
    with pytest.raises(PylatentError, match=message):
        load_model(name, weights=folder)
