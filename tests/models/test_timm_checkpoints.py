"""timm's ViTs at other sizes, and users' own checkpoints, against timm."""

import argparse
import copy

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from helpers import relative_error
from test_hubs import PHOTOS, transformed

from pylatent import PylatentError, extract, load_model, verify

pytestmark = pytest.mark.usefixtures("no_hub")
TINY = {"embed_dim": 16, "depth": 1, "num_heads": 2}


@pytest.fixture
def no_hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)


def trained(name, **options):
    network = timm.create_model(name, **options).eval()
    for weight in network.parameters():
        weight.data += torch.randn_like(weight) / 20
    return network


@torch.no_grad()
def assert_equals(model, network, **rule):
    rule = timm.data.resolve_model_data_config(network, rule)
    headless = copy.deepcopy(network)
    headless.reset_classifier(0)
    expected = headless(transformed(timm.data.create_transform(**rule)))
    assert relative_error(model.encode(PHOTOS)["features"], expected) < 2e-5


@pytest.mark.parametrize(
    ("name", "side"),
    [("vit_tiny_patch16_224", 64), ("deit_tiny_distilled_patch16_224", 64),
     ("eva02_tiny_patch14_224", 56), ("vit_so400m_patch14_siglip_384", 56)],
)  # fmt: skip
def test_a_vit_takes_other_sizes_as_when_timm_builds_it_for_them(tmp_path, name, side):
    network = trained(name, **TINY)
    timm.models.save_for_hf(network, tmp_path, model_args=TINY, safe_serialization=True)
    model = load_model(f"timm:{tmp_path}")
    assert_equals(model, network)
    size = side, 2 * side
    other = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, img_size=size).eval()
    assert_equals(model.fitted(size), other, input_size=(3, *size))
    assert model.fitted(2 * side, "buckets").input.bucket_step == side
    with pytest.raises(PylatentError, match=f"does not suit .*multiple of .*such as {side}"):
        model.fitted(side + 1)


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_vit"])
def test_safetensors_with_other_classes_and_a_prefix_load(tmp_path, name):
    network = trained(name, num_classes=7)
    state = {f"module.{key}": x for key, x in network.state_dict().items()}
    safetensors.torch.save_file(state, file := tmp_path / "tuned.safetensors")
    assert_equals(load_model(f"timm:{name}", weights=file), network)


def test_the_size_that_a_vit_was_tuned_at_is_found_from_its_positions(tmp_path):
    network = trained("test_vit", img_size=96)
    torch.save(network.state_dict(), file := tmp_path / "tuned.pth")
    assert_equals(load_model("timm:test_vit", weights=file), network, img_size=96)


def test_a_training_checkpoint_gives_its_average_under_its_own_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain, average = (
        trained("test_vit", num_classes=3, img_size=64, global_pool="avg") for _ in "ab"
    )
    rule = {"img_size": 64, "mean": [0.1, 0.2, 0.3], "std": None, "crop_pct": 0.8}
    saved = {
        "arch": "test_vit", "args": argparse.Namespace(model="test_vit", gp="avg", **rule),
        "state_dict": plain.state_dict(), "state_dict_ema": average.state_dict(),
        "optimizer": torch.optim.SGD(plain.parameters()).state_dict(), "metric": np.float64(1),
    }  # fmt: skip
    torch.save(saved, "last.pth.tar")
    model = load_model("timm:test_vit", weights="last.pth.tar")
    assert_equals(model, average, **rule)
    assert model.notes[0].endswith("name last.pth.tar#state_dict.")
    model = load_model("timm:test_vit", weights="last.pth.tar#state_dict")
    assert_equals(model, plain, **rule)

    np.save("photos.npy", PHOTOS)
    extract("photos.npy", model, "a", quiet=True)
    extract("photos.npy", "timm:test_vit", "b", weights="last.pth.tar#state_dict", quiet=True)
    monkeypatch.chdir("a")
    assert all(verify(store)[-1].startswith("Sample: ") for store in (".", "../b"))


def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path):
    state, file = trained("test_resnet").state_dict(), tmp_path / "tuned.pth"
    for saved, name, problem in [
        (state, "test_vit", "holds no weights of a test_vit"),
        ({k: x for k, x in state.items() if k != "bn1.bias"}, "test_resnet", "missing: bn1.bias"),
        (state | {"layer5.weight": torch.ones(1)}, "test_resnet", "unexpected: layer5.weight"),
        ({"student": state, "teacher": state}, "test_resnet", "Name .*#student or .*#teacher"),
    ]:
        torch.save(saved, file)
        with pytest.raises(PylatentError, match=problem):
            load_model(f"timm:{name}", weights=file)
    with pytest.raises(PylatentError, match="is not a file"):
        load_model("timm:test_resnet", weights=tmp_path)
