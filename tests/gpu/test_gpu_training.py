import numpy as np
import pytest
import torch
from helpers import assert_same_bits, random_images

from pylatent import Preprocess, open_dataset
from pylatent.datasets.loader.ebm import EbmRecipe
from pylatent.datasets.loader.loader import Loader
from pylatent.training import train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = torch.device("cuda", max(torch.cuda.device_count() - 1, 0))


@pytest.fixture(scope="module")
def data():
    return open_dataset(random_images(1000, 32, 32, 3), labels=np.arange(1000) % 10)


@pytest.mark.parametrize("in_memory", [True, False])
def test_batches_equal_the_hosts_while_the_gpu_lags_behind(data, in_memory):
    transform = Preprocess(0.5, 0.25, cutout=16, crop_padding=4, mirror=True)
    batches = []
    with torch.cuda.stream(torch.cuda.Stream(DEVICE)):
        for batch in Loader(data, 64, transform, True, device=DEVICE, in_memory=in_memory):
            batches.append(batch)
            torch.cuda._sleep(20_000_000)
    torch.cuda.synchronize(DEVICE)
    for (x, labels), expected in zip(batches, Loader(data, 64, transform, True), strict=True):
        assert x.device == labels.device == DEVICE
        assert_same_bits(x.cpu(), expected[0])
        assert torch.equal(labels.cpu(), expected[1])


def test_a_recipes_noise_is_the_hosts(data):
    first, second = (
        next(iter(Loader(data, 64, EbmRecipe("cifar10"), True, device=device)))
        for device in (DEVICE, "cpu")
    )
    assert_same_bits(first.images.cpu(), second.images)
    torch.testing.assert_close(first, second, check_device=False)


@pytest.mark.parametrize("arch", ["burgess", "world-models"])
def test_resuming_gives_the_weights_of_one_run(tmp_path, data, arch):
    options = {"arch": arch, "cutout": 8, "device": DEVICE, "quiet": True}
    whole = train(data, tmp_path / "whole", epochs=2, **options)
    train(data, tmp_path / "parts", epochs=1, **options)
    resumed = train(data, tmp_path / "parts", epochs=2, **options)
    assert resumed.weights_hash() == whole.weights_hash()
