"""The options `fields` and `normalize`."""

import numpy as np
import pytest
import timm
import torch
from helpers import EXAMPLES, random_images, relative_error
from test_hubs import PHOTOS, timm_folder, transformed, vae_folder

from pylatent import PylatentError, extract, load_model, save_model, verify, wrap_module
from pylatent.models.inference.prepare import FUSED, prepare_for_cpu


def unit(values):
    values = np.asarray(values, np.float64)
    return values / np.linalg.norm(values, axis=-1, keepdims=True)


@pytest.mark.parametrize(
    ("name", "patches_of"),
    [("test_vit", lambda x: x[:, 1:]),
     ("test_resnet", lambda x: x.permute(0, 2, 3, 1).flatten(1, 2))],
)  # fmt: skip
def test_timms_normalized_patches_are_stored_and_verified(tmp_path, name, patches_of):
    folder, out = timm_folder(tmp_path / "net", name), tmp_path / "out"
    np.save(source := tmp_path / "photos.npy", PHOTOS)
    network = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0).eval()
    x = transformed(timm.data.create_transform(**timm.data.resolve_model_data_config(network)))
    with torch.no_grad():
        expected = {"features": network(x), "patches": patches_of(network.forward_features(x))}
    options = {"fields": ["patches", "features"], "normalize": True}
    store = extract(source, f"timm:{folder}", out, **options, quiet=True)
    for field, values in expected.items():
        assert relative_error(store[field][:], unit(values)) < 2e-5
    assert verify(out)[-1].startswith("Sample: ")

    again = extract(source, load_model(f"timm:{folder}", **options), out, quiet=True)
    assert again.manifest["runs"][-1]["frames_encoded"] == 0
    assert verify(out)[-1].startswith("Sample: ")
    with pytest.raises(PylatentError, match="was made with normalize True"):
        extract(source, f"timm:{folder}", out, fields="features,patches")
    only = extract(source, f"timm:{folder}", out, fields=["patches"], overwrite=True, quiet=True)
    assert list(only.manifest["fields"]) == ["patches"]
    assert relative_error(only["patches"][:], expected["patches"]) < 2e-5


def test_the_usual_fields_leave_the_recipe_alone_and_normalizing_keeps_the_graph(tmp_path):
    model = load_model(f"timm:{timm_folder(tmp_path)}")
    assert set(model.recipe()) == {"architecture", "weights", "name", "pooling", "options"}
    assert model.with_outputs(["features"], False).recipe() == model.recipe()
    assert prepare_for_cpu(model.with_outputs(normalize=True)).name == FUSED
    with pytest.raises(PylatentError, match=r"no field tokens\. Choose from: features, patches"):
        model.with_outputs(["tokens"])
    with pytest.raises(PylatentError, match="`fields`: is empty"):
        model.with_outputs([])


def test_a_vae_can_keep_mu_alone_but_is_never_normalized(tmp_path):
    images, model = random_images(3, 64, 64, 3), load_model(EXAMPLES / "vae")
    store = extract(images, model, tmp_path / "out", fields=["mu"], quiet=True)
    assert list(store.manifest["fields"]) == ["mu"]
    assert relative_error(store["mu"][:], model.encode(images)["mu"]) < 1e-5
    with pytest.raises(PylatentError, match="`normalize`: is for embeddings"):
        load_model(EXAMPLES / "vae", normalize=True)
    with pytest.raises(PylatentError, match="keeps neither `fields`"):
        save_model(model.with_outputs("mu"), tmp_path / "saved")


def test_a_map_is_normalized_as_a_whole_and_zeros_stay_zeros(tmp_path):
    images = random_images(3, 8, 8, 3)
    images[0] = 0
    model = wrap_module(torch.nn.Identity(), 8)
    found = extract(images, model, tmp_path, normalize=True, quiet=True)["features"][:]
    assert not found[0].any()
    expected = unit(images[1:].transpose(0, 3, 1, 2).reshape(2, -1))
    assert relative_error(found[1:].reshape(2, -1), expected) < 1e-6


def test_a_diffusers_vae_can_keep_mu_alone(tmp_path):
    vae_folder(tmp_path)
    whole, part = (load_model(f"diffusers:{tmp_path}", fields=x).fitted(16) for x in (None, "mu"))
    assert list(latents := part.encode(PHOTOS)) == ["mu"]
    assert torch.equal(latents["mu"], whole.encode(PHOTOS)["mu"])


def test_class_tokens_never_pass_for_patches(tmp_path):
    sizes = {"depth": [1, 1, 1], "base_dims": [4, 4, 4]}
    network = timm.create_model("pit_ti_224", **sizes)
    timm.models.save_for_hf(network, tmp_path, model_args=sizes, safe_serialization=True)
    with pytest.raises(PylatentError, match="not one grid of patches"):
        load_model(f"timm:{tmp_path}", fields="patches")


def test_a_model_that_gives_no_mu_still_reconstructs():
    model, frames = load_model(EXAMPLES / "vae"), random_images(2, 64, 64, 3)
    expected = model.decode(model(torch.tensor(frames).permute(0, 3, 1, 2) / 255)["mu"])
    found = model.with_outputs("logvar").reconstruct(frames)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
