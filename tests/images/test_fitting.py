import math

import numpy as np
import pytest
from helpers import assert_same_array, random_images
from PIL import Image
from torchvision import transforms

from pylatent import PylatentError
from pylatent.images.decode import fit_opened
from pylatent.images.fit import FILTERS, Fitting

SHAPES = [(28, 28), (37, 50), (51, 36), (218, 178), (32, 32), (33, 32)]


def assert_fits_as(fitting, images, transform):
    pictures = [Image.fromarray(image.squeeze()) for image in images]
    expected = np.stack([np.atleast_3d(transform(picture)) for picture in pictures])
    assert_same_array(fitting.apply(images), expected)
    assert_same_array(np.stack([fit_opened(image, fitting, None) for image in pictures]), expected)


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("channels", [1, 3])
def test_squash_is_pillows_resize_of_each_image(name, channels, set_threads):
    set_threads(2)
    resample = Image.Resampling[name.upper()]
    for shape in SHAPES:
        images = random_images(9, *shape, channels)
        images[0] = (np.indices(shape).sum(0) % 2 * 255)[..., None]  # a checkerboard
        assert_fits_as(Fitting(32, 40, resize=name), images, lambda x: x.resize((40, 32), resample))


@pytest.mark.parametrize("shape", SHAPES)
def test_crop_is_taskonomys_rule(shape):
    rule = transforms.Compose([transforms.CenterCrop(min(shape)), transforms.Resize((32, 32))])
    assert_fits_as(Fitting(32, 32, fit="crop"), random_images(3, *shape, 3), rule)


@pytest.mark.parametrize(("fit", "mode"), [("resize-crop", "center"), ("squash", "squash")])
@pytest.mark.parametrize("size", [(32, 32), (24, 40)])
@pytest.mark.parametrize("fraction", [0.875, 0.95, 1.0])
def test_a_crop_fraction_gives_timms_eval_transform(fit, mode, size, fraction):
    from timm.data.transforms_factory import transforms_imagenet_eval

    steps = transforms_imagenet_eval(size, fraction, mode, interpolation="bicubic").transforms
    fitting = Fitting(*size, 3, fit, "bicubic", fraction)
    for shape in SHAPES:
        assert_fits_as(fitting, random_images(2, *shape, 3), transforms.Compose(steps[:2]))


def test_top_left_resizes_nothing():
    fitting = Fitting(32, 32, fit="top-left")
    assert_fits_as(fitting, random_images(2, 40, 50, 3), lambda x: x.crop((0, 0, 32, 32)))
    with pytest.raises(ValueError, match="28x50 is too small"):
        fitting.apply(random_images(2, 28, 50, 3))


def test_tf1_samples_from_the_corner_and_is_not_rounded():
    image = random_images(23, 31, 3)
    width = math.ceil(31 * 16 / 23)
    expected = np.empty((16, width, 3))
    for y, x in np.ndindex(16, width):
        (top, down), (left, across) = divmod(y * 23 / 16, 1), divmod(x * 31 / width, 1)
        rows, columns = [int(top), min(int(top) + 1, 22)], [int(left), min(int(left) + 1, 30)]
        weights = np.outer([1 - down, down], [1 - across, across])
        expected[y, x] = np.tensordot(weights, image[np.ix_(rows, columns)], 2)
    fitted = fit_opened(Image.fromarray(image), Fitting(16, 16, fit="tf1"), None)
    assert fitted.dtype == np.float32
    np.testing.assert_allclose(fitted, expected[:, (width - 16) // 2 :][:, :16], atol=1e-3)


def test_grey_is_repeated_and_colour_becomes_luma():
    for channels, wanted, mode in (1, 3, "RGB"), (3, 1, "L"):
        images = random_images(4, 28, 28, channels)
        for side in 28, 32:
            fitting = Fitting(side, side, wanted)
            assert_fits_as(
                fitting, images, lambda x, m=mode, s=side: x.convert(m).resize((s, s), 2)
            )


def test_bgr_is_reversed_before_anything_else():
    images = random_images(4, 28, 28, 3)
    fitted = Fitting(32, 32, 1, channel_order="bgr").apply(images[..., ::-1])
    assert_same_array(fitted, Fitting(32, 32, 1).apply(images))


@pytest.mark.parametrize("channels", [2, 4, 9])
def test_other_channel_counts_go_a_plane_at_a_time(channels):
    images = random_images(3, 20, 30, channels)[::-1, :, ::-1]
    planes = [Fitting(8, 9).apply(images[..., [channel]]) for channel in range(channels)]
    assert_same_array(Fitting(8, 9).apply(images), np.concatenate(planes, 3))


def test_floats_and_masks_are_not_quantised():
    floats = np.random.default_rng(0).random((3, 20, 20, 1), np.float32)
    for images in floats, floats.round().astype(np.uint8):
        planes = images[..., 0].astype(np.float32)
        expected = [Image.fromarray(plane).resize((32, 32), Image.BICUBIC) for plane in planes]
        fitted = Fitting(32, 32, resize="bicubic").apply(images, max_value=1)
        assert_same_array(fitted[..., 0], np.stack(expected).clip(0, 1))


@pytest.mark.parametrize(
    ("shape", "message"),
    [((2, 64, 64, 4), r"\(2, 64, 64, 4\).*C = 3"), ((2, 3, 64, 64), "C = 3, channels last")],
)
def test_other_mismatches_name_the_shape_and_layout(shape, message):
    with pytest.raises(ValueError, match=message):
        Fitting(64, 64, 3).apply(random_images(*shape))


@pytest.mark.parametrize("bad", [{"fit": "zoom"}, {"height": 0}, {"channel_order": "gbr"}])
def test_a_wrong_option_is_refused(bad):
    with pytest.raises(PylatentError, match="Use"):
        Fitting(**bad)
