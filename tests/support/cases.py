"""Seeded calls of `preprocess`, and their results by an independent route."""

import numpy as np
import torch
from helpers import assert_same_bits, random_images

from pylatent import preprocess

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MEMORY_FORMATS = (torch.contiguous_format, torch.channels_last)


def by_slicing(images, mean, std, max_value, fill, boxes=None, shifts=None, flips=None):
    """The documented result, an image at a time, with NumPy's slices."""
    offset = (np.asarray(mean, np.float64) * max_value).astype(np.float32)
    gain = (1 / (np.asarray(std, np.float64) * max_value)).astype(np.float32)
    colour = offset if isinstance(fill, str) else np.asarray(fill, np.float32)
    values = images.astype(np.float32)
    _, height, width, channels = images.shape
    for n, image in enumerate(values):
        if shifts is not None:
            pad = np.abs(shifts[n]).max()
            padded = np.full((height + 2 * pad, width + 2 * pad, channels), colour, np.float32)
            padded[pad : pad + height, pad : pad + width] = image
            top, left = pad + shifts[n]
            image[:] = padded[top : top + height, left : left + width]
        if flips is not None and flips[n]:
            image[:] = image[:, ::-1].copy()
        if boxes is not None:
            top, left, bottom, right = np.maximum(boxes[n], 0)
            image[top:bottom, left:right] = colour
    return torch.from_numpy((values - offset) * gain).permute(0, 3, 1, 2)


def random_case(seed):
    rng = np.random.default_rng(seed)
    count, height = rng.integers(1, 4), rng.integers(1, 12)
    width = rng.choice([1, 3, 7, 8, 9, 15, 16, 17, 28, 31, 32, 33, 64, 84])
    channels = rng.choice([1, 2, 3, 3, 4, 9])
    shape = (count, height, width, channels)
    images = [
        lambda: random_images(*shape, seed=seed),
        lambda: random_images(count, channels, height, width, seed=seed).transpose(0, 2, 3, 1),
        lambda: random_images(count, height + 2, width + 3, channels, seed=seed)[:, 1:-1, 2:-1],
        lambda: random_images(count, height, width, channels + 1, seed=seed)[..., :-1],
        lambda: np.flip(random_images(*shape, seed=seed), rng.integers(4)),
        lambda: np.asfortranarray(random_images(*shape, seed=seed)),
        lambda: np.broadcast_to(random_images(1, height, width, 1, seed=seed), shape),
    ][rng.choice(7, p=[0.3, 0.2, 0.1, 0.1, 0.1, 0.1, 0.1])]()
    options = {
        "mean": rng.random(channels),
        "std": rng.random(channels) + 0.1,
        "max_value": rng.choice([1.0, 255.0, 256.0]),
        "fill": [0, 127.5, "mean", rng.integers(0, 256, channels)][rng.integers(4)],
    }
    augmentations = {
        "boxes": rng.integers(-3, np.array([height, width, height + 4, width + 4]), (count, 4)),
        "shifts": rng.integers(-5, 6, (count, 2)),
        "flips": rng.random(count) < 0.5,
    }
    return images, options | {k: v for k, v in augmentations.items() if rng.random() < 0.6}


def on_device(images, device):
    """With their strides and their offset from an aligned address, as far as torch allows."""
    if min(images.strides) < 0:
        return torch.tensor(images.copy(), device=device)
    span = 1 + sum((n - 1) * stride for n, stride in zip(images.shape, images.strides, strict=True))
    offset = images.ctypes.data % 16
    memory = np.lib.stride_tricks.as_strided(images, (span,), (1,))
    padded = torch.tensor(np.concatenate([np.zeros(offset, np.uint8), memory]), device=device)
    return padded.as_strided(images.shape, images.strides, offset)


def check_random_cases(backend, device, seeds):
    for seed in seeds:
        images, options = random_case(seed)
        dtype, memory_format = DTYPES[seed % 3], MEMORY_FORMATS[seed % 2]
        result = preprocess(
            on_device(images, device),
            dtype=dtype,
            memory_format=memory_format,
            backend=backend,
            **options,
        )
        assert result.is_contiguous(memory_format=memory_format), seed
        assert_same_bits(result.cpu(), by_slicing(images, **options).to(dtype))


def check_rounding(backend, device, dtype):
    """From subnormal results to infinite ones."""
    images = np.arange(256, dtype=np.uint8).reshape(1, 4, 64, 1)
    for std in [*2.0 ** np.arange(-125, 134, 3), *np.geomspace(1e-4, 1e10, 100)]:
        with np.errstate(over="ignore"):
            expected = by_slicing(images, 100.25, std, 1.0, 0).to(dtype)
            result = preprocess(
                on_device(images, device), 100.25, std, 1, dtype=dtype, backend=backend
            )
        assert_same_bits(result.cpu(), expected)


def check_extremes(backend, device):
    low, high = -(2**63), 2**63 - 1
    images = torch.full((3, 4, 32, 3), 255, dtype=torch.uint8, device=device)
    boxes = [[low, low, high, high], [high, high, low, low], [0, 0, 0, 0]]
    shifts = [[0, 0], [0, 0], [high, low]]
    result = preprocess(images, boxes=boxes, shifts=shifts, backend=backend)
    assert [image.unique().tolist() for image in result] == [[0], [1], [0]]
