"""Channels-first images are refused, and images whose layout is known are not."""

import numpy as np
import pytest
import torch
from cases import by_slicing
from helpers import assert_same_bits, random_images

import pylatent
from pylatent import Preprocess, preprocess

# Line scans of 3 rows, 20 columns and 24 bands.
SCANS = random_images(5, 3, 20, 24)


@pytest.mark.parametrize(
    "shape", [(16, 3, 96, 96), (3, 96, 64), (2, 1, 8, 8), (2, 4, 84, 84), (12, 84, 84)]
)
@pytest.mark.parametrize(
    "call",
    [
        preprocess,
        lambda images: preprocess(torch.from_numpy(images), [0.5], 0.5),
        lambda images: preprocess(images.astype(np.float32), max_value=255),
        Preprocess(0.5, 0.5, cutout=4),
        Preprocess().eval(),
    ],
)
def test_a_channels_first_shape_is_refused_and_the_advice_works(call, shape):
    images = random_images(*shape)
    with pytest.raises(ValueError, match=r"channels-first.*moveaxis\(images, -3, -1\)"):
        call(images)
    assert call(np.moveaxis(images, -3, -1)).shape == shape


def test_compiled_and_exported_calls_refuse_it_too():
    torch.compiler.reset()
    images = torch.from_numpy(SCANS)
    compiled = torch.compile(preprocess, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="channels-first"):
        compiled(images, 0.5)
    assert_same_bits(compiled(images, [0.5] * 24), by_slicing(SCANS, 0.5, 1, 255, 0))
    with pytest.raises(ValueError, match="channels-first"):
        torch.export.export(Preprocess().eval(), (images,)).module()(images)


@pytest.mark.parametrize("shape", [(2, 3, 96, 3), (2, 4, 6, 9), (2, 9, 9, 200), (2, 32, 64, 64)])
def test_thin_images_and_many_channels_need_no_statement(shape):
    images = random_images(*shape)
    assert_same_bits(preprocess(images, 0.5), by_slicing(images, 0.5, 1, 255, 0))


def test_a_mean_for_each_channel_states_that_the_shape_is_meant():
    assert_same_bits(Preprocess(np.full(24, 0.5))(SCANS), by_slicing(SCANS, 0.5, 1, 255, 0))


@pytest.mark.parametrize("in_memory", [True, False])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_a_loader_knows_its_layout(dtype, in_memory):
    data = pylatent.open_dataset(SCANS.astype(dtype), layout="NHWC", pixel_range=(0, 255))
    ((x, _),) = pylatent.Loader(data, 5, Preprocess(0.5), in_memory=in_memory)
    torch.testing.assert_close(x, by_slicing(SCANS, 0.5, 1, 255, 0))


def test_a_model_knows_its_layout(tmp_path):
    model = pylatent.wrap_module(torch.nn.Flatten(), (3, 20), 24, mean=0.5)
    expected = by_slicing(SCANS, 0.5, 1, 255, 0).flatten(1)
    torch.testing.assert_close(model.encode(SCANS)["features"], expected)
    np.save(tmp_path / "scans.npy", SCANS)
    store = pylatent.extract(tmp_path / "scans.npy", model, tmp_path / "out", layout="NHWC")
    np.testing.assert_allclose(store["features"][:], expected, atol=1e-6)
    assert "encoded again" in pylatent.verify(store, model=model)[-1]
