import numpy as np
import pytest
import torch
from helpers import assert_same_bits, random_images

from pylatent import Preprocess, preprocess

BYTES = random_images(4, 9, 11, 3)
FLOATS = np.random.default_rng(0).random((4, 9, 11, 3), np.float32)


@pytest.mark.parametrize("images", [FLOATS, FLOATS[:, ::-1], torch.from_numpy(FLOATS)])
def test_floats_are_not_quantised(images):
    assert np.array_equal(preprocess(images, max_value=1).permute(0, 2, 3, 1), images)


def test_floats_up_to_255_are_taken_once_that_is_stated():
    assert_same_bits(preprocess(np.float32(BYTES), max_value=255), preprocess(BYTES))
    with pytest.raises(TypeError, match="pass max_value=1"):
        Preprocess(cutout=2)(np.float32(BYTES))


def test_floats_are_augmented_as_bytes_are():
    transform = Preprocess((0.1, 0.2, 0.3), 0.5, 4, 2, True, max_value=1, fill=1)
    expected = transform(BYTES % 2, range(4), 0)
    assert_same_bits(transform(np.float32(BYTES % 2), range(4), 0), expected)


def test_floats_compile_and_carry_no_gradient():
    images = torch.tensor(FLOATS, requires_grad=True)
    compiled = torch.compile(preprocess, fullgraph=True, backend="aot_eager")
    for function in preprocess, compiled:
        result = function(images, 0.5, 0.25, 1)
        assert_same_bits(result, (torch.from_numpy(FLOATS).permute(0, 3, 1, 2) - 0.5) * 4)
        assert not result.requires_grad


def test_a_compiled_call_takes_other_constants_each_time():
    torch.compiler.reset()
    compiled = torch.compile(preprocess, fullgraph=True, backend="aot_eager")
    images = torch.from_numpy(FLOATS)
    for mean, std in (0.5, 0.25), (0.25, 0.5), (0.125, 2.0), (np.float32(0.5), torch.tensor(4.0)):
        assert_same_bits(compiled(images, mean, std, 1), (images.permute(0, 3, 1, 2) - mean) / std)


@pytest.mark.parametrize("kind", [torch.Tensor.numpy, torch.Tensor.detach])
def test_out_may_touch_the_images_but_not_overlap_their_last_value(kind):
    memory = torch.arange(96.0)
    images = kind(memory[:48].view(1, 4, 4, 3))
    with pytest.raises(ValueError, match="shares memory"):
        preprocess(images, max_value=1, out=memory[47:95].view(1, 3, 4, 4))
    out = preprocess(images, max_value=1, out=memory[48:].view(1, 3, 4, 4))
    assert out.permute(0, 2, 3, 1).flatten().tolist() == list(range(48))


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (FLOATS, {}, "pass max_value=1"),
        (FLOATS.astype(float), {"max_value": 1}, "got float64"),
        (FLOATS, {"max_value": 1, "backend": "cpu"}, "cpu backend takes uint8"),
    ],
)
def test_floats_never_reach_a_kernel_for_bytes(images, options, message):
    with pytest.raises(TypeError, match=message):
        preprocess(images, **options)
