"""Extracting what is not an episode: labels, ids, bad rows, views and float16."""

import io
import tarfile

import numpy as np
import pytest
import torch
from helpers import (
    EXAMPLES,
    REFERENCE,
    assert_same_array,
    example_latents,
    random_images,
    relative_error,
)
from PIL import Image
from simulated_gpu import simulate

from pylatent import PylatentError, cutout_boxes, extract, open_dataset, verify, wrap_module
from pylatent.extraction import plan

PIXELS = wrap_module(torch.nn.Identity(), size=8)


def png(image):
    Image.fromarray(image).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def write_images(folder, paths, size=64):
    images = {}
    for path in paths:
        images[path] = random_images(size, size, 3, seed=list(path.encode()))
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(png(images[path]))
    return images


def assert_holds(store, images):
    assert list(store.ids) == list(images)
    expected = example_latents(np.stack(list(images.values())))
    np.testing.assert_allclose(store["mu"], expected["mu"], atol=2e-4)
    verify(store)


def as_pixels(features):
    return np.moveaxis(features[:] * 255, -3, -1).round().astype(np.uint8)


def test_mnist_needs_no_option_and_gives_disvaes_numbers(tmp_path, real_data):
    store = extract(real_data / "mnist", real_data / "disvae/VAE_mnist", tmp_path)
    for field, expected in np.load(REFERENCE / "real_disvae_mnist.npz").items():
        assert relative_error(store[field][:256], expected) < 1e-5
    mu, logvar = store["mu"][:], store["logvar"][:]
    assert round(float((mu**2 + np.exp(logvar) - 1 - logvar).sum(1).mean() / 2), 2) == 19.33
    assert store["labels"][:8].tolist() == [7, 2, 1, 0, 4, 1, 4, 9]


def test_dsprites_pixels_are_not_divided_by_255(tmp_path, real_data):
    store = extract(real_data / "dsprites_32.npz", real_data / "disvae/btcvae_dsprites", tmp_path)
    expected = np.load(REFERENCE / "real_disvae_dsprites.npz")["mu"]
    assert relative_error(store["mu"][:], expected) < 1e-5


def test_a_new_class_renumbers_the_labels_and_only_its_images_are_encoded(tmp_path, vae):
    source, out = tmp_path / "in", tmp_path / "out"
    images = write_images(source, ["cat/2.png", "cat/10.png", "dog/a.jpg", "dog/a.png"])
    assert extract(source, vae, out, batch_size=3)["labels"][:].tolist() == [0, 0, 1, 1]
    images = write_images(source, ["ant/1.png"]) | images
    store = extract(source, vae, out)
    assert_holds(store, images)
    assert store["labels"][:].tolist() == [0, 1, 1, 2, 2]
    assert store.manifest["classes"] == ["ant", "cat", "dog"]
    assert store.manifest["runs"][-1]["frames_encoded"] == 1
    with pytest.raises(PylatentError, match="holds images, not episodes"):
        store.episode(0)


def test_half_an_image_is_named_and_tried_again(tmp_path, vae):
    source, out = tmp_path / "in", tmp_path / "out"
    images = write_images(source, [f"{n}.png" for n in range(40)])
    (source / "0.png").write_bytes(png(images["0.png"])[:6000])
    with pytest.raises(PylatentError, match=r"\A\S+/0\.png: .*truncated.*\Z"):
        extract(source, vae, out)
    assert_holds(extract(source, vae, out, allow_skips=True), dict(list(images.items())[1:]))
    write_images(source, ["0.png"])
    assert_holds(store := extract(source, vae, out), images)
    assert store.manifest["runs"][-1]["frames_encoded"] == 1


def test_images_that_are_all_broken_never_wipe_a_store(tmp_path, vae):
    images = write_images(tmp_path / "in", ["1.png", "2.png"])
    store = extract(tmp_path / "in", vae, tmp_path / "out")
    for path in images:
        (tmp_path / "in" / path).write_bytes(b"")
    with pytest.raises(PylatentError, match=r"1\.png: .*\n.*2\.png: "):
        extract(tmp_path / "in", vae, tmp_path / "out", allow_skips=True, overwrite=True)
    store.check()


def test_many_tiny_images_make_few_shards(tmp_path):
    write_images(tmp_path / "in", [f"{n}.png" for n in range(1500)], size=8)
    store = extract(tmp_path / "in", PIXELS, tmp_path / "out")
    assert (len(store), len(list((store.path / "shards").iterdir()))) == (1500, 1)


@pytest.mark.parametrize("shares", [["0/1"], ["0/2", "1/2"]])
def test_a_broken_image_in_a_tar_costs_only_its_row(tmp_path, monkeypatch, vae, shares):
    monkeypatch.setattr(plan, "UNIT_ROWS", 4)
    images = {f"a.tar:key{n}": random_images(64, 64, 3, seed=n) for n in range(10)}
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for n, image in enumerate(images.values()):
            for suffix, data in (
                ("png", png(image)[: 99 if n in (0, 6) else None]),
                ("cls", b"%d" % n),
            ):
                member = tarfile.TarInfo(f"key{n}.{suffix}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    del images["a.tar:key0"], images["a.tar:key6"]
    for share in shares * 2:
        store = extract(tmp_path / "a.tar", vae, tmp_path / "out", allow_skips=True, share=share)
    assert_holds(store, images)
    assert store["labels"][:].tolist() == [1, 2, 3, 4, 5, 7, 8, 9]
    assert "key6" in store.manifest["failures"]["a.tar:6"]


def test_arrays_in_memory_and_subsets_keep_their_ids_and_labels(tmp_path):
    images, labels = random_images(9, 8, 8, 3), np.arange(9) % 4
    data = open_dataset(images, labels=labels).subset([2, 5, 6])
    store = extract(data, PIXELS, tmp_path)
    assert list(store.ids) == ["array:2", "array:5", "array:6"]
    assert_same_array(as_pixels(store["features"]), images[[2, 5, 6]])
    assert_same_array(store["labels"][:], labels[[2, 5, 6]])
    verify(store, data, PIXELS)
    extract(images, PIXELS, tmp_path, overwrite=True)
    with pytest.raises(PylatentError, match="another source"):
        extract(255 - images, PIXELS, tmp_path)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_float_images_are_not_quantised(tmp_path, monkeypatch, on_gpu):
    if on_gpu:
        simulate(monkeypatch)
    images = np.random.default_rng(0).random((5, 8, 8, 3), np.float32)
    model = wrap_module(torch.nn.Hardtanh(), size=8, capturable=True)
    store = extract(images, model, tmp_path, devices="cpu", batch_size=2)
    assert_same_array(store["features"][:], images.transpose(0, 3, 1, 2))


def test_size_fit_and_channel_order_are_applied_and_recorded(tmp_path):
    images = random_images(2, 6, 12, 3)
    options = {"size": 6, "fit": "crop", "channel_order": "bgr"}
    store = extract(images, PIXELS, tmp_path, **options)
    assert_same_array(as_pixels(store["features"]), images[:, :, 3:9, ::-1])
    verify(store, images, PIXELS)
    with pytest.raises(PylatentError, match="channel_order bgr, not rgb"):
        extract(images, PIXELS, tmp_path, **options | {"channel_order": "rgb"})
    assert PIXELS.input.shape == (8, 8, 3)


def test_views_are_a_second_axis_under_one_id(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "UNIT_ROWS", 4)
    images = random_images(6, 8, 8, 3) | 1
    options = {"views": "mirror,cutout,mirror+cutout", "cutout": 4, "seed": 5}
    store = extract(images, PIXELS, tmp_path, batch_size=5, **options)
    expected = np.stack([images, images[:, :, ::-1]] * 2, 1)
    for view in 2, 3:
        boxes = cutout_boxes(list(store.ids), 8, 8, epoch=view, size=4, seed=5)
        for image, (top, left, bottom, right) in zip(expected[:, view], boxes, strict=True):
            image[top:bottom, left:right] = 0
    assert (len(store), store.views) == (6, 4)
    assert_same_array(as_pixels(store["features"]), expected)
    verify(store, images, PIXELS)
    with pytest.raises(PylatentError, match="seed 5, not 6"):
        extract(images, PIXELS, tmp_path, **options | {"seed": 6})


def test_a_count_of_views_gives_the_image_and_random_ones(tmp_path):
    images = random_images(1, 8, 8, 3) | 1
    plain, *others = as_pixels(extract(images, PIXELS, tmp_path, views=20)["features"])[0]
    assert_same_array(plain, images[0])
    sides = [[((v == x) | (v == 0)).all() for x in (plain, plain[:, ::-1])] for v in others]
    assert {tuple(side) for side in sides} == {(True, False), (False, True)}
    assert len({view.tobytes() for view in others}) > 12


def test_float16_halves_the_store(tmp_path, vae):
    full, half = (
        extract(EXAMPLES / "rollouts", vae, tmp_path / dtype, store_dtype=dtype)
        for dtype in ("float32", "float16")
    )
    assert_same_array(half["mu"][:], full["mu"][:].astype(np.float16))
    sizes = [sum(f.stat().st_size for f in (s.path / "shards").iterdir()) for s in (full, half)]
    assert sizes[0] - sizes[1] >= 256 * 64 * 2
    verify(half)


def test_a_value_past_float16_fails_by_name_and_is_never_stored(tmp_path):
    images = np.zeros((5, 8, 8, 3), np.uint8)
    images[3] = 255
    model = wrap_module(torch.nn.Identity(), size=8, std=1e-5)
    with pytest.raises(PylatentError, match=r":3: gives NaN or infinity.*`store_dtype"):
        extract(images, model, tmp_path, store_dtype="float16")
    store = extract(images, model, tmp_path, store_dtype="float16", allow_skips=True)
    assert list(store.ids) == ["array:0", "array:1", "array:2", "array:4"]
    assert not store["features"][:].any()
