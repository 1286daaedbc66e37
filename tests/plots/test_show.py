import numpy as np
import pytest
import torch
from helpers import EXAMPLES, random_images
from PIL import Image
from sources import encoded, tfrecord, write
from torch.distributions import Normal, kl_divergence
from typer.testing import CliRunner

from pylatent import Preprocess, PylatentError, cutout_boxes, extract, open_dataset
from pylatent.cli import app
from pylatent.datasets.loader.ebm import EbmRecipe
from pylatent.models import FCN5, wrap_module
from pylatent.plots import captions, show
from pylatent.plots.latents import neighbour_map

IMAGES = random_images(6, 64, 64, 3)
NAMES = ["$\\nope$", "_under", "{0} %s"]


def cells(figure):
    """The grid's 64x64 images, as (line, column, H, W, C)."""
    sheet = np.asarray(figure.axes[0].images[0].get_array())
    return sheet.reshape(len(sheet) // 68, 68, -1, 68, 3).swapaxes(1, 2)[:, :, 2:-2, 2:-2]


def holds(file, image):
    picture = np.asarray(Image.open(file).convert("RGB"))
    height, width, _ = image.shape
    corners = np.argwhere((picture == image[0, 0]).all(2))
    return any(np.array_equal(picture[y : y + height, x : x + width], image) for y, x in corners)


@pytest.fixture
def folder(tmp_path):
    for number, image in enumerate(IMAGES):
        file = tmp_path / "in" / NAMES[number % 3] / f"{number}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(file)
    return tmp_path / "in"


def test_each_class_has_a_line_under_its_own_name(tmp_path, folder):
    figure = show(folder, tmp_path / "a.png")
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == NAMES
    for label, line in enumerate(cells(figure)):
        assert {x.tobytes() for x in line} == {x.tobytes() for x in IMAGES[label::3]}
    assert all(holds(tmp_path / "a.png", image) for image in IMAGES)


def test_names_in_any_script_are_whole_and_told_apart(tmp_path, folder, vae, monkeypatch):
    # STIX comes with Matplotlib, and has this kana but not the ideographs.
    monkeypatch.setattr(captions, "FONTS", ("DejaVu Sans", "Absent Sans", "STIXGeneral"))
    for name, new in zip(NAMES, ["W" * 40 + "1", "の犬", "の猫"], strict=True):
        (folder / name).rename(folder / new)
    expected = [f"{'W' * 14}…{'W' * 12}1", "の\\u72ac", "の\\u732b"]
    grid = show(folder, tmp_path / "a.png", seed=np.int64(1))  # a missing glyph would warn
    labels = grid.axes[0].get_yticklabels()
    assert [label.get_text() for label in labels] == expected
    assert labels[0].get_window_extent().x0 >= 0
    store = extract(folder, vae, tmp_path / "store", quiet=True)
    bars, points = show(store, tmp_path / "a.png").axes
    assert [text.get_text().strip() for text in points.get_legend().texts] == expected
    assert not bars.title.get_window_extent().overlaps(points.title.get_window_extent())


def test_a_compressed_file_is_not_kept_whole_for_a_few_samples(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", images=IMAGES)
    data = open_dataset(tmp_path / "a.npz")
    (line,) = cells(show(data, rows=1, columns=2))
    assert {x.tobytes() for x in line} < {x.tobytes() for x in IMAGES}
    assert data.inputs[0] not in data.table.cache


@pytest.mark.parametrize(
    "transform", [Preprocess(0.1307, (0.3, 0.4, 0.5), 16), EbmRecipe("cifar10", cutout=16)]
)
def test_augmentation_shows_and_scaling_is_undone(transform):
    expected = IMAGES.copy()
    for image, box in zip(expected, cutout_boxes(range(6), 64, 64, 0), strict=True):
        image[box[0] : box[2], box[1] : box[3]] = 0
    assert np.array_equal(cells(show(open_dataset(IMAGES), transform=transform))[0], expected)


def test_a_small_mask_is_white_and_enlarged():
    masks = random_images(2, 8, 8, 1) % 2
    figure = show(open_dataset(masks, pixel_range="0,1"))
    shown = figure.axes[0].images[0].get_array()
    assert np.array_equal(shown[2:58, 2:58, :1], masks[0].repeat(7, 0).repeat(7, 1) * 255)


def test_images_of_several_sizes_keep_their_shapes(tmp_path, folder):
    wide = random_images(30, 90, 3, seed=1)
    Image.fromarray(wide).save(folder / NAMES[0] / "wide.png")
    show(folder, tmp_path / "a.png")
    assert holds(tmp_path / "a.png", wide)
    assert holds(tmp_path / "a.png", IMAGES[0])


@pytest.mark.parametrize("order", ["rgb", "bgr"])
def test_each_input_stands_over_its_reconstruction(vae, order):
    frames = open_dataset(EXAMPLES / "rollouts")[::64]
    model = vae.fitted(channel_order=order)
    figure = show(open_dataset(frames), model=model)
    inputs, outputs = cells(figure)
    assert {x.tobytes() for x in inputs} == {x.tobytes() for x in frames}
    decoded = model.reconstruct(inputs).permute(0, 2, 3, 1).numpy() * 255
    decoded = decoded[..., :: 1 if order == "rgb" else -1]
    np.testing.assert_allclose(outputs, decoded, atol=0.6)
    psnr = 10 * np.log10(255**2 / np.mean((decoded - inputs) ** 2))
    assert f"PSNR {psnr:.1f} dB" in figure.axes[0].get_title("left")


def test_a_store_shows_its_kl_and_its_classes(tmp_path, folder, vae):
    store = extract(folder, vae, tmp_path / "$\\store$", quiet=True)
    bars, points = show(store.path, tmp_path / "a.png").axes
    mu, logvar = (torch.from_numpy(store[name][:]).double() for name in ("mu", "logvar"))
    kl = kl_divergence(Normal(mu, logvar.exp().sqrt()), Normal(0, 1)).mean(0)
    dimensions = [int(label.get_text()) for label in bars.get_xticklabels()]
    assert dimensions == kl.argsort(descending=True).tolist()
    np.testing.assert_allclose([bar.get_height() for bar in bars.patches], kl[dimensions], 1e-4)
    assert [text.get_text().strip() for text in points.get_legend().texts] == NAMES
    colours = points.collections[0].get_facecolors()
    assert np.unique(colours, axis=0, return_counts=True)[1].tolist() == [2, 2, 2]


def test_a_store_of_features_shows_each_channels_spread(tmp_path):
    model = wrap_module(torch.nn.Conv2d(3, 5, 16, 16), size=64)
    store = extract(open_dataset(IMAGES), model, tmp_path, quiet=True)
    heights = [bar.get_height() for bar in show(store).axes[0].patches]
    np.testing.assert_allclose(heights[::-1], np.sort(store["features"][:].std((0, 2, 3))), 1e-5)


def test_a_store_of_one_number_a_row_is_drawn(tmp_path):
    class Brightness(torch.nn.Module):
        def forward(self, x):
            return x.mean((1, 2, 3))

    store = extract(open_dataset(IMAGES), wrap_module(Brightness(), size=64), tmp_path, quiet=True)
    (bar,) = show(store).axes[0].patches
    assert bar.get_height() == pytest.approx(store["features"][:].std())


@pytest.mark.parametrize("dimensions", [8, 600])
def test_the_map_parts_clusters_that_two_components_cannot(dimensions):
    groups = np.arange(240) % 8
    rows = np.eye(8, dimensions)[groups] * 30 + np.random.default_rng(0).normal(
        size=(240, dimensions)
    )
    distances = torch.cdist(*[torch.from_numpy(neighbour_map(rows, 0))] * 2)
    nearest = distances.topk(10, largest=False).indices.numpy()
    assert (groups[nearest] == groups[:, None]).mean() > 0.99


@pytest.mark.parametrize("shape", [(1, 4), (2, 1), (40, 1), (40, 3)])
def test_the_map_of_few_or_equal_rows_is_finite(shape):
    for rows in np.ones(shape), np.arange(np.prod(shape)).reshape(shape) // 20.0:
        places = neighbour_map(rows, 0)
        assert places.shape == (shape[0], 2)
        assert np.isfinite(places).all()


def test_the_command_draws_what_the_function_does(tmp_path, vae):
    out = tmp_path / "new/a.PNG"
    options = ["--model", EXAMPLES / "vae", "--rows", 1, "--columns", 2, "--cutout", 9, "--mirror"]
    arguments = ["show", EXAMPLES / "rollouts", "--out", out, *options]
    assert CliRunner().invoke(app, list(map(str, arguments))).exit_code == 0
    transform = Preprocess(cutout=9, mirror=True)
    figure = show(EXAMPLES / "rollouts", model=vae, transform=transform, rows=1, columns=2)
    assert all(holds(out, image) for image in cells(figure).reshape(4, 64, 64, 3))


def test_a_picture_may_lie_beside_tfrecords(tmp_path):
    image = encoded(Image.fromarray(IMAGES[0]), "PNG")
    write(tmp_path / "a.tfrecord", tfrecord({"image/encoded": image}))
    show(tmp_path, tmp_path / "a.png", rows=1, columns=1)
    assert holds(tmp_path / "a.png", IMAGES[0])


def test_mistakes_are_named_and_the_source_is_left_alone(tmp_path, folder, vae):
    store = extract(folder, vae, tmp_path / "store", quiet=True)
    for arguments, options, message in [
        ((folder, folder / "_under/1.png"), {}, "among the source's images"),
        ((folder, tmp_path / "a.npz"), {}, "not a picture's name"),
        ((folder,), {"rows": 0}, "`rows=0`"),
        ((folder,), {"model": FCN5()}, "has no decoder"),
        ((store,), {"transform": Preprocess()}, "is a store"),
    ]:
        with pytest.raises(PylatentError, match=message):
            show(*arguments, **options)
    assert np.array_equal(Image.open(folder / "_under/1.png"), IMAGES[1])
