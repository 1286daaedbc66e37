"""The native resize against Pillow's, on every instruction set that this CPU has."""

import numpy as np
import pytest
from PIL import Image

from pylatent import _cpu
from pylatent.images import resize
from pylatent.images.fit import FILTERS, Fitting


@pytest.fixture(autouse=True, params=_cpu.resize_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setattr(resize, "instruction_set", _cpu.resize_sets().index(request.param))


def assert_resizes_as_pillow(images, height, width, filter):
    resized = Fitting(height, width, resize=filter).apply(images)
    for n, c in np.ndindex(len(images), images.shape[3]):
        plane = Image.fromarray(images[n, :, :, c])
        expected = plane.resize((width, height), Image.Resampling[filter.upper()])
        assert np.array_equal(resized[n, :, :, c], expected), (images.shape, height, width)


@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 9])
def test_any_sizes_give_pillows_bits(filter, channels):
    rng = np.random.default_rng(channels)
    for trial in range(120):
        rows, columns, height, width = rng.integers(1, [6, 50][trial % 2], 4).tolist()
        # Black and white alone make the filters overshoot.
        values = [0, 255] if trial % 3 == 0 else range(256)
        images = rng.choice(np.uint8(values), (2, rows, columns, channels))[:, ::-1]
        planar = np.ascontiguousarray(images.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)
        assert_resizes_as_pillow(planar if trial % 5 == 0 else images, height, width, filter)


@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize(
    "shape",
    [(218, 178, 3), (375, 500, 3), (1200, 900, 3), (210, 160, 1), (9000, 7, 3), (5, 9000, 1)],
)
def test_photographs_of_any_size_give_pillows_bits(shape, filter):
    images = np.random.default_rng(0).integers(0, 256, (1, *shape), np.uint8)
    for height, width in (64, 48), (1, 2), (301, 257):
        assert_resizes_as_pillow(images, height, width, filter)
