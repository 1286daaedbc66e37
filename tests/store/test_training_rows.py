"""`rows` with sampling, scaling and views, against the formula on what NumPy reads."""

import pickle

import numpy as np
import pytest
import torch
from latent_stores import BUCKETS, MEAN, SCALE, SHIFT, STD, Pooler, write_photos
from PIL import Image
from torch.utils.data import DataLoader

from pylatent import PylatentError, extract, open_store, wrap_module


def scaled(z):
    mean, std = (np.reshape(x, (3, 1, 1)) for x in (MEAN, STD))
    return ((np.asarray(z, float) - mean) / std - SHIFT) * SCALE


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="module", params=[{}, BUCKETS], ids=["fixed", "ragged"])
def store(request, photos, tmp_path_factory):
    options = request.param | {"views": "mirror", "store_dtype": "float16"}
    return extract(photos, Pooler(), tmp_path_factory.mktemp("store"), **options)


def views_in(store, batch, rows):
    """Return the view that each row of a batch is, and check the rest of it."""
    views = []
    for at, row in enumerate(rows):
        (view,) = [v for v in (0, 1) if np.array_equal(store["mu"][row][v], batch["mu"][at])]
        np.testing.assert_allclose(batch["z"][at], scaled(store["mu"][row][view]), atol=1e-5)
        assert (batch["labels"][at], batch["caption"][at]) == (row // 12, f"photo № {row}")
        assert batch["original_size"][at].tolist() == store["original_size"][row].tolist()
        views.append(view)
    return views


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_gives_scaled_latents_of_views_that_change_each_epoch(store, workers):
    torch.manual_seed(0)
    batches, rows = list(store.batch_sampler(4)), store.rows(scaled=True, view="random")
    loader = DataLoader(
        pickle.loads(pickle.dumps(rows)), batch_sampler=batches, num_workers=workers
    )
    first, second = (
        [views_in(store, *pair) for pair in zip(loader, batches, strict=True)] for _ in range(2)
    )
    assert first != second
    assert [0, 1] in [sorted(set(views)) for views in first]


def test_a_view_is_chosen_by_number_or_name(store):
    for view, number in ("plain", 0), (0, 0), ("mirror", 1), (np.int64(1), 1):
        rows = store.rows(scaled=True, view=view)
        assert views_in(store, rows[[5, 0]], [5, 0]) == [number] * 2
        assert np.array_equal(rows[-1]["mu"], store["mu"][22][number])
    for view in 2, -1, True, "cutout", 1.0:
        with pytest.raises(PylatentError, match=r"has no view .* 'plain', 'mirror', 'random'"):
            store.rows(view=view)


def test_a_sample_is_scaled_after_it_is_drawn_and_can_be_unscaled(store):
    torch.manual_seed(0)
    batch = store.rows(sample=True, scaled=True)[[0] * 100]
    z = store.unscale(batch["z"])
    np.testing.assert_allclose(batch["z"], scaled(z), atol=1e-5)
    np.testing.assert_allclose(store.scale(z.numpy()), scaled(z), atol=1e-5)
    noise = (z - batch["mu"]) / np.exp(-2)
    assert (noise.mean().item(), noise.std().item()) == pytest.approx((0, 1), abs=0.02)
    with pytest.raises(ValueError, match=r"shape \(\.\.\., 3, H, W\)"):
        store.unscale(z[:, :, :1])


def test_a_model_without_a_posterior_a_scale_or_views(tmp_path, photos):
    store = extract(photos, Pooler(logvar=None, latent_scale=None), tmp_path / "a")
    assert np.array_equal(store.rows(sample=True, view="random")[:]["z"], store["mu"][:])
    with pytest.raises(PylatentError, match="states no scale"):
        store.rows(scaled=True)
    store = extract(photos, Pooler(latents_mean=None, latents_std=None), tmp_path / "b")
    expected = (store["mu"][3] - SHIFT) * SCALE
    np.testing.assert_allclose(store.rows(scaled=True)[3]["z"], expected, atol=1e-6)
    store = extract(photos, Pooler(), tmp_path / "mu", fields="mu")
    with pytest.raises(PylatentError, match="only the fields mu"):
        store.rows(sample=True)
    store = extract(photos, wrap_module(torch.nn.Identity(), 8), tmp_path / "c")
    with pytest.raises(PylatentError, match="holds features, but z"):
        store.rows(sample=True)


@pytest.mark.parametrize("fit", ["top-left", "crop", "resize-crop", "resize-crop-floor"])
def test_each_views_crop_says_where_it_lies_in_the_image_or_its_mirror_image(tmp_path, fit):
    for number in range(8):
        ramp = np.tile(np.arange(41 + 2 * number, dtype=np.uint8) * 4, (32, 1))  # is not resized
        Image.fromarray(ramp).save(tmp_path / f"{number}.png")
    options = {"fit": fit, "views": "mirror,random", "cutout": 1, "seed": 5}
    store, flips = extract(tmp_path, Pooler(), tmp_path / "out", **options), []
    for view in range(3):
        for item in store.rows(view=view).__getitems__(range(8)):
            line = item["mu"][0].median(0).values.numpy() * 255 / 4
            flips.append(line[0] > line[-1])
            columns = np.arange(int(item["original_size"][1]))[:: -1 if flips[-1] else 1]
            top, left = item["crop_top_left"].tolist()
            np.testing.assert_allclose(line, columns[left:][:32].reshape(8, 4).mean(1), atol=1e-3)
            assert top == 0
    assert flips[:16] == [False] * 8 + [True] * 8
    assert set(flips[16:]) == {False, True}


def test_a_batch_of_several_shapes_needs_a_collate_function(tmp_path, photos):
    store = extract(photos, Pooler(), tmp_path, **BUCKETS)
    items = next(iter(DataLoader(store.rows(scaled=True), 5, collate_fn=list)))
    for row, item in enumerate(items):
        np.testing.assert_allclose(item["z"], scaled(store["mu"][row]), atol=1e-5)
    for read in lambda: next(iter(DataLoader(store, 5))), lambda: store.rows()[:5]:
        with pytest.raises(PylatentError, match=r"differ in shape.*batch_sampler"):
            read()


def test_a_remote_store_gives_the_same_batches(tmp_path, photos, bucket):
    local = extract(photos, Pooler(), tmp_path / "local", views="mirror", **BUCKETS)
    extract(photos, Pooler(), f"{bucket}/store", views="mirror", **BUCKETS)
    batches = list(local.batch_sampler(8, True))
    for cache in None, tmp_path / "cache":
        store = open_store(f"{bucket}/store", cache)
        assert list(store.batch_sampler(8, True)) == batches
        assert not list(tmp_path.glob("cache/*"))
        rows = store.rows(scaled=True, view="random")
        loader = DataLoader(rows, batch_sampler=batches, num_workers=1)
        seen = [view for x in zip(loader, batches, strict=True) for view in views_in(local, *x)]
        assert set(seen) == {0, 1}
