"""Pictures of a store's decoded latents and of its nearest neighbours."""

import shutil

import numpy as np
import pytest
import torch
from helpers import EXAMPLES, random_images
from latent_stores import BUCKETS, Pooler, write_photos
from made_stores import make_store
from PIL import Image
from scipy.spatial.distance import cdist
from typer.testing import CliRunner

from pylatent import PylatentError, extract, open_store, show, wrap_module
from pylatent.cli import app
from pylatent.plots import neighbours
from pylatent.plots.stores import usual_kind


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "in", 7)


@pytest.fixture
def features(tmp_path, photos):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 8))
    return extract(photos, wrap_module(network, 8, mean=0.5), tmp_path / "features")


def names(figure):
    return [text for text in figure.axes[0].texts if text.get_color() == "dimgrey"]


def is_above(figure, name, image):
    """Tell whether the card of that name shows the image, enlarged by a whole factor."""
    factor = 160 // max(image.shape)
    image, (left, base) = image.repeat(factor, 0).repeat(factor, 1), name.get_position()
    sheet = np.asarray(figure.axes[0].images[0].get_array())
    shown = sheet[base - 15 - len(image) : base - 15, left : left + image.shape[1]]
    return np.abs(shown - image.astype(float)).max() <= 0.51


def test_each_view_of_each_row_is_decoded_in_its_own_shape(tmp_path, photos):
    store = extract(photos, Pooler(2.0), tmp_path / "out", views="mirror", **BUCKETS)
    figure = show(store, tmp_path / "a.png", model=Pooler(2.0), rows=9)
    expected = [(row, view) for row in range(7) for view in range(2)]
    for name, (row, view) in zip(names(figure), expected, strict=True):
        assert name.get_text() == "mirror: " * view + store.ids[row]
        image = store["mu"][row][view].transpose(1, 2, 0).repeat(4, 0).repeat(4, 1) / 2 * 255
        assert is_above(figure, name, image)
    heights = [bar.get_height() for bar in show(store).axes[0].patches]
    kl = [((mu[0] ** 2 + np.exp(-4) + 3) / 2).mean((1, 2)) * 64 for mu in store["mu"][:]]
    np.testing.assert_allclose(heights[::-1], np.sort(np.mean(kl, 0)), 0.01)


def test_the_manifests_model_decodes_and_another_is_refused(tmp_path, photos, vae):
    store = extract(photos, EXAMPLES / "vae", tmp_path / "out")
    arguments = ["show", store.path, "--kind", "decoded", "--out", tmp_path / "a.png"]
    assert CliRunner().invoke(app, list(map(str, arguments))).exit_code == 0
    figure = show(store, tmp_path / "b.png", model=vae)
    assert np.array_equal(*(Image.open(tmp_path / name) for name in ("a.png", "b.png")))
    image = vae.decode(store["mu"][0]).permute(1, 2, 0).numpy() * 255
    assert is_above(figure, names(figure)[0], image)
    pooled = extract(photos, Pooler(), tmp_path / "pooled")
    for what, options, message in [
        (pooled, {"model": Pooler(2.0)}, "has other weights"),
        (pooled, {"model": EXAMPLES / "vae", "kind": "neighbours"}, "has other weights"),
        (pooled, {"kind": "decoded"}, "made by a Python object"),
        (pooled, {"kind": "map"}, "is not known"),
        (photos, {"kind": "decoded"}, "is for a store"),
    ]:
        with pytest.raises(PylatentError, match=message):
            show(what, **options)


def test_any_caption_stays_text_within_its_card(tmp_path, photos):
    captions = ["$5 or $\\nope{6$", "W" * 5000, "word\r\n" * 999, "Кот \U000e0100 " * 40, ""]
    for number, text in enumerate(captions):
        (photos / f"b/{number}.txt").write_text(text)
    store = extract(photos, Pooler(), tmp_path / "out")
    figure = show(store, tmp_path / "a.png", model=Pooler(), columns=7)
    cards = {name.get_position()[0]: [] for name in names(figure)}
    for text in figure.axes[0].texts[1:]:
        cards[text.get_position()[0]].append(text.get_text())
        assert text.get_window_extent().width < 172  # where the next card starts
        assert text.get_window_extent().y0 >= 0
    dollars, wide, long, foreign, empty, plain, _ = (lines[1:] for lines in cards.values())
    assert (dollars, plain) == ([captions[0]], ["photo № 5"])
    assert empty == store.manifest["classes"]
    assert foreign[0].startswith("Кот \\U000e0100")
    assert [(len(x), x[-1][-1]) for x in (wide, long, foreign)] == [(6, "…")] * 3


def test_the_picture_suits_the_model_that_the_manifest_names(features, tmp_path, photos):
    store = extract(photos, Pooler(), tmp_path / "out")
    assert {usual_kind(x, False, False) for x in (features, store)} == {"statistics"}
    assert [usual_kind(x, True, False) for x in (features, store)] == ["neighbours", "decoded"]
    features.manifest["model"]["name"] = "timm:resnet18"
    store.manifest["recipe"]["model"]["architecture"] = "diffusers"
    assert "nearest of 7" in show(features, rows=1).axes[0].texts[0].get_text()
    store.manifest["model"]["name"] = str(tmp_path / "gone")
    with pytest.raises(PylatentError, match=r"gone: no such file.*\n.*Name it with `model`"):
        show(store)


def test_neighbours_are_found_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(neighbours, "_BLOCK_ROWS", 3)
    expected, _ = make_store(tmp_path, [30, 20], lambda number: number)
    queries = np.array([0, 17, 49])
    distances = cdist(expected["mu"][queries], expected["mu"], "cosine")
    rows, cosines = neighbours.nearest_rows(open_store(tmp_path), "mu", queries, 5)
    assert rows.tolist() == distances.argsort()[:, 1:6].tolist()
    np.testing.assert_allclose(cosines, 1 - np.sort(distances)[:, 1:6], atol=1e-6)


def test_source_images_are_drawn_beside_their_neighbours(features, photos):
    figure = show(features, kind="neighbours", rows=7, columns=3)
    distances = cdist(features["features"][:], features["features"][:], "cosine")
    expected = [(query, row) for query in range(7) for row in distances[query].argsort()[:3]]
    for name, (query, row) in zip(names(figure), expected, strict=True):
        cosine = f"{1 - distances[query, row]:.2f}  " * (row != query).item()
        assert name.get_text() == cosine + features.ids[row]
        assert is_above(figure, name, np.asarray(Image.open(photos / features.ids[row])))


def test_a_source_that_has_moved_or_changed_is_named(features, photos, tmp_path):
    shutil.copytree(photos, moved := tmp_path / "moved")
    shutil.rmtree(photos)
    with pytest.raises(PylatentError, match=r"its source .*in has gone.*`source`"):
        show(features, kind="neighbours")
    assert len(names(show(features, source=moved, rows=1, columns=99))) == 7
    Image.fromarray(random_images(9, 9, 3)).save(moved / "b/3.png")
    with pytest.raises(PylatentError, match=r"b/3\.png: has changed"):
        show(features, source=moved, rows=7)
    (moved / "b/3.png").unlink()
    with pytest.raises(PylatentError, match=r"b/3\.png: has gone"):
        show(features, source=moved, rows=7)


@pytest.mark.parametrize("suffix", ["png", "npy"])
def test_a_source_is_reconstructed_in_each_images_bucket(tmp_path, suffix):
    for level, shape in (60, (32, 128, 3)), (200, (128, 32, 3)):
        pixels, file = np.full(shape, level, np.uint8), tmp_path / f"{level}.{suffix}"
        Image.fromarray(pixels).save(file) if suffix == "png" else np.save(file, pixels[None])
    sheet = show(tmp_path, model=Pooler(), **BUCKETS).axes[0].images[0].get_array()[..., 0]
    for level, size in (60, (16, 64)), (200, (64, 16)):
        for line in np.split(np.asarray(sheet) == level, 2):  # the inputs, and their decodings
            assert (line.any(1).sum(), line.any(0).sum()) == size
