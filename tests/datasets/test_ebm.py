import numpy as np
import pytest
import scipy.stats
import torch
from helpers import assert_same_bits, random_images

from pylatent import Preprocess
from pylatent.datasets.loader.ebm import RECIPES, EbmRecipe
from pylatent.kernels.noise import Noise, Stream

IMAGES = random_images(64, 16, 16, 3)
PIXELS = torch.from_numpy(IMAGES).permute(0, 3, 1, 2).double()
LABELS, IDS = np.arange(64) % 3, np.arange(64)
CPU = torch.device("cpu")


def mix(state):
    state = (state + 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31


def assert_follows(values, distribution, *parameters):
    expected = getattr(scipy.stats, distribution)(*parameters)
    assert scipy.stats.kstest(values.double().flatten().numpy(), expected.cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("seed", "epoch", "sample"), [(0, 0, 0), (2**64 - 1, 7, 2**40), (5, 1, -3)]
)
def test_noise_follows_the_documented_generator(seed, epoch, sample):
    start = mix(mix(mix(mix(seed) ^ epoch) ^ sample % 2**64) + 7)
    words = [mix((start + n * 0x9E3779B97F4A7C15) % 2**64) for n in range(3)]
    expected = [(word >> shift) % 2**24 / 2**24 for word in words for shift in (0, 32)]
    noise = Noise([sample], epoch, seed, CPU)
    assert noise.uniform(Stream.CORRUPTION, [5]).tolist() == [expected[:5]]


def test_normal_noise_is_uncorrelated_between_positions_and_between_samples():
    values = Noise(range(4000), 0, 0, CPU).normal(Stream.LATENT, [7])
    assert_follows(values, "norm")
    pairs = torch.cat([values[:-1], values[1:]], 1)
    assert (pairs.T.corrcoef() - torch.eye(14)).abs().max() < 0.06


@pytest.mark.parametrize("name", ["cifar10", "mnist", "imagenet"])
@pytest.mark.parametrize("rescale", [1, 4])
def test_dequantisation_spreads_each_byte_over_its_own_bin(name, rescale):
    bins = EbmRecipe(name, rescale=rescale)(IMAGES, LABELS, IDS, 0).images * 256 / rescale
    assert torch.equal(bins.floor().double(), PIXELS)
    assert_follows(bins - PIXELS, "uniform")


@pytest.mark.parametrize("name", ["cifar100", "svhn", "imagenet32", "dtd"])
def test_centred_noise_is_not_clipped(name):
    x = EbmRecipe(name)(IMAGES, LABELS, IDS, 0).images
    assert_follows(x - PIXELS / 255, "uniform", -1 / 512, 1 / 256)
    assert x.min() < 0
    assert x.max() > 1


def test_scalings_without_noise():
    def images(name, pixels=IMAGES, **options):
        return EbmRecipe(name, **options)(pixels, LABELS, IDS, 0).images.double()

    assert torch.equal(images("cifar10", noise=False, rescale=2), PIXELS / 256)
    assert torch.equal(images("dsprites", IMAGES % 2), PIXELS % 2)
    torch.testing.assert_close(images("celeba"), PIXELS / 255)
    floats = images("imagenet", IMAGES / np.float32(255), noise=False, max_value=1)
    torch.testing.assert_close(floats, PIXELS / 256, atol=1e-6, rtol=0)


def test_each_corruption_has_its_distribution():
    corrupted, x, _ = EbmRecipe("cifar10")(IMAGES, LABELS, IDS, 0)
    assert_follows(corrupted - x, "norm", 0, 0.3)
    uniform = EbmRecipe("cifar10", "uniform", rescale=2)(IMAGES, LABELS, IDS, 0).corrupted
    assert_follows(uniform, "uniform", 0, 2)
    assert torch.stack([uniform, x * 256 % 1]).flatten(1).corrcoef()[0, 1].abs() < 0.02
    assert_follows(
        EbmRecipe("dsprites", "uniform")(IMAGES % 2, LABELS, IDS, 0)[0], "norm", 0.5, 0.5
    )


def test_a_sample_depends_on_seed_epoch_and_id_alone():
    images = random_images(64, 7, 9, 1)
    recipe = EbmRecipe("cifar10", cutout=4, crop_padding=2, mirror=True)
    whole = recipe(images, LABELS, IDS, 3)
    for rows in [5], [63, 0, 9]:
        for part, expected in zip(recipe(images[rows], LABELS[rows], rows, 3), whole, strict=True):
            assert_same_bits(part, expected[rows])
    plain = EbmRecipe("cifar10")(images, LABELS, IDS, 3)
    for seed, epoch, ids in (1, 3, IDS), (0, 4, IDS), (0, 3, IDS + 1):
        other = EbmRecipe("cifar10", seed=seed)(images, LABELS, ids, epoch)
        assert (other.images == plain.images).float().mean() < 0.01
        assert (other.corrupted == plain.corrupted).float().mean() < 0.01


def test_augmentation_comes_before_the_noise_and_half_types_round_after_it():
    options = {"cutout": 4, "crop_padding": 2, "mirror": True, "seed": 2}
    exact = EbmRecipe("cifar10", **options)(IMAGES, LABELS, IDS, 1)
    augmented = Preprocess(max_value=1, **options)(IMAGES, IDS, 1)
    assert torch.equal((exact.images * 256).floor(), augmented)
    options |= {"dtype": torch.float16, "memory_format": torch.channels_last}
    half = EbmRecipe("cifar10", **options)(IMAGES, LABELS, IDS, 1)
    for actual, expected in zip(half, exact, strict=True):
        assert_same_bits(actual, expected.half())
    assert half.corrupted.permute(0, 2, 3, 1).is_contiguous()


@pytest.mark.parametrize("name", RECIPES)
def test_labels_are_one_hot_where_ebm_has_them_so(name):
    classes = {"cifar100": 100, "imagenet": 1000, "imagenet32": 1000, "dsprites": 3}.get(name, 10)
    labels = EbmRecipe(name)(IMAGES[:3], [2, -1, 0], IDS[:3], 0).labels
    expected = np.eye(classes)[[2, 0, 0]] * [[1], [0], [1]]
    assert labels.tolist() == ([2, -1, 0] if name in ("celeba", "dtd") else expected.tolist())


def test_factor_values_pass_through():
    factors = np.array([[0.25, 0.5], [1, 0]])
    assert EbmRecipe("dsprites")(IMAGES[:2], factors, [0, 1], 0).labels.tolist() == factors.tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: EbmRecipe("cifar"), "one of cifar10"),
        (lambda: EbmRecipe("mnist", "salt"), "gaussian or uniform"),
        (lambda: EbmRecipe("svhn", rescale=2), "does not rescale svhn"),
        (lambda: EbmRecipe("svhn")(IMAGES[:1], [10], [0], 0), "10 classes, but a label is 10"),
        (lambda: EbmRecipe("svhn")(IMAGES, LABELS, [0], 0), "1 ids and 64 labels"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
