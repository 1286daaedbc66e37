"""Checkpoints in object storage, compared with the same files on disk."""

import dataclasses
import pickle
import shutil

import diffusers
import pytest
import torch
from helpers import EXAMPLES, REFERENCE, assert_same_bits, random_images
from reference.weights import stand_in_state
from remote_sources import Traffic, upload

from pylatent import PylatentError, extract, load_model, save_model, verify
from pylatent.io import urls

IMAGES = random_images(2, 64, 64, 3)


def assert_same_model(actual, expected):
    assert (actual.recipe(), actual.input) == (expected.recipe(), expected.input)


@pytest.fixture
def folder(tmp_path):
    """A model whose resize rule is only in its specs.json."""
    model = load_model(EXAMPLES / "vae")
    model.input = dataclasses.replace(model.input, resize="lanczos")
    save_model(model, folder := tmp_path / "vae")
    shutil.copy(folder / "model.pt", folder / "best.pt")
    torch.save({"a": model.state_dict(), "b": model.state_dict()}, folder / "two.pth")
    return folder


def test_a_url_loads_as_the_same_files_on_disk(folder, bucket):
    url = upload(folder, f"{bucket}/vae")
    for name in "", "/model.pt", "/best.pt", "/two.pth#b":
        assert_same_model(load_model(url + name), load_model(f"{folder}{name}"))
    assert load_model(f"{url}/best.pt").input.resize == "lanczos"
    with pytest.raises(PylatentError, match=f"{url}/other.pt: no such file or folder"):
        load_model(f"{url}/other.pt")


def test_a_store_records_the_url_and_verify_loads_it_again(folder, bucket, tmp_path):
    url = upload(folder, f"{bucket}/vae")
    for model, name in (url, url), (load_model(url), f"{url}/model.pt"):
        store = extract(EXAMPLES / "rollouts", model, tmp_path / "out")
        assert store.manifest["model"]["name"] == name
    assert "encoded again, within" in verify(store)[-1]


def test_an_outage_does_not_pass_for_a_damaged_specs_file(folder, bucket, monkeypatch):
    url = upload(folder, f"{bucket}/vae")
    monkeypatch.setattr(urls, "RETRY_SECONDS", 0)
    Traffic(monkeypatch).fails = lambda method, name, query: name == "specs.json"
    with pytest.raises(PylatentError, match=r"specs\.json: storage could not be reached"):
        load_model(f"{url}/best.pt")


def test_taskonomy_finds_its_files_in_a_bucket_even_after_pickling(tmp_path, bucket):
    torch.save(stand_in_state(REFERENCE / "fcn5.json"), tmp_path / "normal_encoder.pth")
    (tmp_path / "normal_decoder.pth").write_text("text")
    model = load_model("taskonomy:normal", weights=(url := upload(tmp_path, f"{bucket}/all")))
    assert_same_model(model, load_model("taskonomy:normal", weights=tmp_path))
    with pytest.raises(PylatentError, match=f"{url}/normal_decoder.pth: is not a checkpoint"):
        pickle.loads(pickle.dumps(model)).load_decoder()


def test_a_pipelines_vae_loads_from_a_bucket(tmp_path, bucket):
    diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=4).save_pretrained(
        tmp_path / "in/vae"
    )
    url = upload(tmp_path / "in", f"{bucket}/in")
    model, expected = load_model(f"diffusers:{url}"), load_model(f"diffusers:{tmp_path}/in")
    assert_same_bits(model.encode(IMAGES)["mu"], expected.encode(IMAGES)["mu"])
    store = extract(IMAGES, model, tmp_path / "out")
    assert store.manifest["model"]["name"] == f"diffusers:{url}/vae"
