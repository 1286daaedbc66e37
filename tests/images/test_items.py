"""`decode_images` and `model.encode`, on images as users hand them over."""

import io
import os

import numpy as np
import pytest
import torch
from helpers import assert_same_array, example_latents, random_images, run_python
from PIL import Image, ImageOps
from sources import encoded, write, write_files
from torchvision.transforms import functional

from pylatent import PylatentError, decode_images, extract, open_dataset, wrap_module
from pylatent.models.inference import cache

(TURNED := Image.Exif())[0x0112] = 6
FILES = {
    "wide.jpg": encoded(random_images(50, 81, 3), "JPEG"),
    "turned.jpg": encoded(random_images(47, 70, 3), "JPEG", exif=TURNED),
    "grey.jpg": encoded(random_images(64, 64), "JPEG"),
    "cmyk.jpg": encoded(Image.fromarray(random_images(45, 60, 3)).convert("CMYK"), "JPEG"),
    "turned.png": encoded(random_images(90, 41, 3), exif=TURNED),
    "jpeg.png": encoded(random_images(42, 42, 3), "JPEG", progressive=True),
}
IMAGES = [ImageOps.exif_transpose(Image.open(io.BytesIO(x))).convert("RGB") for x in FILES.values()]


@pytest.fixture
def paths(tmp_path):
    write_files(tmp_path / "in", FILES)
    return [tmp_path / "in" / name for name in FILES]


def centre_crops(images):
    return np.stack([functional.center_crop(functional.resize(x, 32), 28) for x in images])


def test_paths_and_bytes_of_any_format_give_torchvisions_bytes(paths):
    data, opened = list(FILES.values()), [Image.open(io.BytesIO(x)) for x in FILES.values()]
    mixed = [
        paths[0],
        bytearray(data[1]),
        memoryview(data[2]),
        opened[3],
        *map(np.array, IMAGES[4:]),
    ]
    for items in paths, map(str, paths), np.array(paths, str), data, opened, mixed:
        found = decode_images(items, 28, fit="resize-crop", crop_fraction=0.875)
        assert_same_array(found, centre_crops(IMAGES))
    assert decode_images([], (3, 4), crops=[]).shape == (0, 3, 4, 3)


@pytest.mark.parametrize("fit", ["squash", "tf1"])
def test_crops_are_of_the_upright_image_and_come_before_the_fit(paths, fit):
    crops = [[number, 2 * number, 30 + number, 40] for number in range(len(paths))]
    parts = [np.asarray(x)[t:b, left:r] for x, (t, left, b, r) in zip(IMAGES, crops, strict=True)]
    if fit == "tf1":
        expected = [open_dataset(part[None], size=(9, 12), fit=fit)[0] for part in parts]
    else:
        expected = [Image.fromarray(part).resize((12, 9), Image.LANCZOS) for part in parts]
    found = decode_images(paths, (9, 12), fit, "lanczos", crops=torch.tensor(crops))
    assert_same_array(found, np.stack(expected))


def test_each_bad_image_is_named_with_its_cause(paths, tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    cut = write(tmp_path / "cut.jpg", FILES["wide.jpg"][:900] + b"\xff\xd9")
    items = [
        paths[0],
        tmp_path / "absent.jpg",
        cut,
        b"",
        b"text",
        tmp_path / "pipe.jpg",
        tmp_path,
        7,
    ]
    with pytest.raises(PylatentError) as raised:
        decode_images(items, 8)
    starts = [
        f"{tmp_path}/absent.jpg: cannot be read (No such file or directory)",
        f"{cut}: is damaged or unreadable (its pixel data is truncated)",
        "image 3: is empty",
        "image 4: is not an image",
        f"{tmp_path}/pipe.jpg: is not a regular file",
        f"{tmp_path}: is a folder",
        "image 7: is of type int",
    ]
    for line, start in zip(str(raised.value).splitlines(), starts, strict=True):
        assert line.startswith(start)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crops": [[0, 0, 51, 9]]}, r"wide\.jpg: the crop \(0, 0, 51, 9\) .* 50x81"),
        ({"crops": [[0, 0, 2**62, 9]]}, "does not lie"),
        ({"crops": [[5, 0, 5, 9]]}, "at least one pixel"),
        ({"crops": [[-1, 0, 5, 9]]}, "from 0 on"),
        ({"crops": [[0.5, 0, 5, 9]]}, "Give integers"),
        ({"crops": [0, 0, 5, 9]}, r"shape \(1, 4\)"),
        ({"crop_fraction": 0.9, "fit": "crop"}, "does nothing"),
        ({"size": None}, "must be one side"),
        ({"crop_fraction": 87.5}, "at most 1"),
        ({"crop_fraction": 1e-300}, "too narrow"),
        ({"size": 60, "fit": "top-left"}, "50x81 is too small"),
    ],
)
def test_bad_options_are_refused(paths, options, message):
    with pytest.raises(PylatentError, match=message):
        decode_images(paths[:1], **{"size": 8} | options)


def test_without_libjpeg_pillow_gives_the_same_bytes_and_info_says_so(paths, tmp_path):
    script = """
        import sys
        sys.modules["pylatent._jpeg"] = None
        import numpy, pylatent, pylatent.cli
        images = pylatent.decode_images(sys.argv[2:], 28, "resize-crop", crop_fraction=0.875)
        numpy.save(sys.argv[1], images)
        sys.argv[1:] = ["info"]
        pylatent.cli.main()
    """
    assert "JPEG decoder: Pillow" in run_python(script, tmp_path / "out.npy", *paths)
    assert_same_array(np.load(tmp_path / "out.npy"), centre_crops(IMAGES))


@pytest.mark.parametrize(
    "image", ["a.jpg", FILES["wide.jpg"], np.asarray(IMAGES[0])], ids=["path", "bytes", "array"]
)
def test_one_image_is_not_taken_for_a_list_of_its_parts(image):
    with pytest.raises(TypeError, match="brackets"):
        decode_images(image, 8)


def test_an_image_that_is_not_loaded_yet_may_be_given_many_times(set_threads):
    set_threads(4)
    pixels = random_images(600, 600, 3)
    crops = [[n, n, n + 8, n + 8] for n in range(8)]
    found = decode_images([Image.open(io.BytesIO(encoded(pixels)))] * 8, 8, crops=crops)
    assert_same_array(found, np.stack([pixels[n : n + 8, n : n + 8] for n in range(8)]))


def test_encode_takes_bytes_that_fitting_turns_into_floats(vae):
    masks = random_images(2, 90, 90, 3) % 2
    planes = (
        Image.fromarray(np.float32(x)) for x in masks.transpose(0, 3, 1, 2).reshape(6, 90, 90)
    )
    resized = np.stack([plane.resize((64, 64), Image.BILINEAR) for plane in planes])
    expected = vae(torch.from_numpy(resized).reshape(2, 3, 64, 64))["mu"]
    np.testing.assert_allclose(vae.encode(masks, max_value=1)["mu"], expected, atol=1e-4)
    photos = masks * 255
    fitted = torch.from_numpy(open_dataset(photos, size=64, fit="tf1")[:])
    expected = vae(fitted.permute(0, 3, 1, 2) / 255)["mu"]
    np.testing.assert_allclose(vae.fitted(fit="tf1").encode(photos)["mu"], expected, atol=1e-4)


def test_a_datasets_crop_fraction_reaches_its_rows_and_its_store(paths, tmp_path):
    options = {"size": 28, "fit": "resize-crop", "crop_fraction": 0.875}
    data = open_dataset(paths[0].parent, **options)
    expected = centre_crops(IMAGES[list(FILES).index(name)] for name in data.ids)
    assert_same_array(data[:], expected)
    model = wrap_module(torch.nn.Flatten(), size=28)
    store = extract(paths[0].parent, model, tmp_path / "out", **options)
    np.testing.assert_allclose(
        store["features"][:] * 255, expected.transpose(0, 3, 1, 2).reshape(6, -1), atol=1e-3
    )
    with pytest.raises(PylatentError, match=r"crop_fraction 0\.875, not 1"):
        extract(paths[0].parent, model, tmp_path / "out", fit="resize-crop")


def test_encode_takes_any_images_in_blocks(paths, vae, monkeypatch):
    monkeypatch.setattr(cache, "_BLOCK_BYTES", 4 * 64 * 64 * 3)
    expected = example_latents(np.stack([x.resize((64, 64), Image.BILINEAR) for x in IMAGES]))["mu"]
    tensors = [torch.from_numpy(np.array(image)) for image in IMAGES]
    for items in (
        paths,
        np.array(paths),
        iter(FILES.values()),
        IMAGES,
        tensors,
        (paths[0], *IMAGES[1:]),
    ):
        np.testing.assert_allclose(vae.encode(items)["mu"], expected, atol=1e-4)
    for single in paths[1], str(paths[1]), FILES["turned.jpg"], IMAGES[1]:
        np.testing.assert_allclose(vae.encode(single)["mu"], expected[1], atol=1e-4)
    assert vae.encode([])["mu"].shape == (0, *expected.shape[1:])
    with pytest.raises(PylatentError, match="image 6: is empty"):
        vae.encode([*paths, b""])
    with pytest.raises(ValueError, match="max_value is for arrays"):
        vae.encode(paths, max_value=1)


def test_encode_fits_a_list_only_once(paths):
    model = wrap_module(torch.nn.Flatten(), size=28)
    rule = model.input.fitting.overridden(
        fit="resize-crop", crop_fraction=0.875, channel_order="bgr"
    )
    features = model.with_fitting(rule).encode(paths)["features"] * 255
    expected = centre_crops(IMAGES)[..., ::-1].transpose(0, 3, 1, 2).reshape(6, -1)
    np.testing.assert_allclose(features, expected, atol=1e-3)
