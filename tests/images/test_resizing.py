import numpy as np
import pytest
from PIL import Image

from pylatent.images import resize


@pytest.mark.parametrize("filter", ["bilinear", "bicubic", "lanczos", "hamming"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 9])
def test_any_sizes_give_pillows_bits(filter, channels):
    rng = np.random.default_rng(channels)
    for trial in range(120):
        rows, columns, height, width = rng.integers(1, [6, 50][trial % 2], 4).tolist()
        # Black and white alone make the filters overshoot.
        values = [0, 255] if trial % 3 == 0 else range(256)
        images = rng.choice(np.uint8(values), (2, rows, columns, channels))[:, ::-1]
        resized = resize.resize_as_pillow(images, height, width, filter)
        for n, c in np.ndindex(2, channels):
            plane = Image.fromarray(images[n, :, :, c])
            expected = plane.resize((width, height), Image.Resampling[filter.upper()])
            assert np.array_equal(resized[n, :, :, c], expected), (images.shape, height, width)


@pytest.mark.parametrize("shape", [(218, 178, 3), (375, 500, 3), (1200, 900, 3), (210, 160)])
def test_photographs_of_any_size_give_pillows_bits(shape):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
    resized = resize.resize_image(image, 64, 48, "lanczos").squeeze()
    assert np.array_equal(resized, image.resize((48, 64), Image.Resampling.LANCZOS))
