import numpy as np
import pytest
import torch
from cases import DTYPES, MEMORY_FORMATS, by_slicing, check_extremes, check_rounding, random_case
from helpers import assert_same_bits, random_images
from torchvision.transforms.v2 import functional as torchvision

from pylatent import preprocess
from pylatent.kernels.backends import BACKENDS

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@pytest.fixture(params=["reference", "cpu:avx512", "cpu:avx2", "cpu:neon", "cpu:portable"])
def backend(request):
    if request.param not in BACKENDS:
        pytest.skip(f"this CPU does not run {request.param}")
    return request.param


@pytest.mark.parametrize("memory_format", MEMORY_FORMATS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_random_cases_give_the_documented_bits(backend, dtype, memory_format):
    for seed in range(250):
        images, options = random_case(seed)
        result = preprocess(
            images, dtype=dtype, memory_format=memory_format, backend=backend, **options
        )
        assert result.is_contiguous(memory_format=memory_format), seed
        assert_same_bits(result, by_slicing(images, **options).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_rounding_holds_from_subnormals_to_overflow(backend, dtype):
    check_rounding(backend, "cpu", dtype)


def test_matches_torchvision():
    images = torch.from_numpy(random_images(1, 40, 50, 3))
    padded = torchvision.pad(images.permute(0, 3, 1, 2), [4])
    mirrored = torchvision.horizontal_flip(torchvision.crop(padded, 7, 2, 40, 50))
    erased = torchvision.erase(mirrored, 5, 6, 10, 12, torch.tensor(0))
    expected = torchvision.normalize(torchvision.to_dtype(erased, scale=True), MEAN, STD)
    result = preprocess(images, MEAN, STD, boxes=[[5, 6, 15, 18]], shifts=[[3, -2]], flips=[True])
    torch.testing.assert_close(result, expected, atol=1e-6, rtol=0)


def test_black_and_white_map_to_exactly_minus_one_and_one():
    images = np.array([0, 255] * 16, np.uint8).reshape(1, 32, 1)
    assert preprocess(images, 0.5, 0.5).flatten().tolist() == [-1, 1] * 16


@pytest.mark.parametrize("memory_format", MEMORY_FORMATS)
def test_one_image_takes_unbatched_arguments(backend, memory_format):
    images = random_images(1, 9, 33, 3)
    options = {"boxes": np.array([[1, 2, 5, 20]]), "shifts": np.array([[1, -2]]), "flips": [True]}
    unbatched = {name: value[0] for name, value in options.items()}
    expected = by_slicing(images, MEAN, STD, 255, 0, **options)[0]
    for given in options, unbatched:
        result = preprocess(
            images[0], MEAN, STD, memory_format=memory_format, backend=backend, **given
        )
        assert_same_bits(result, expected)
        assert result[None].is_contiguous(memory_format=memory_format)


@pytest.mark.parametrize("shape", [(0, 8, 8, 3), (2, 0, 8, 3), (2, 8, 0, 3)])
def test_empty_images_give_an_empty_result(backend, shape):
    shifts = np.ones((shape[0], 2), int)
    result = preprocess(np.zeros(shape, np.uint8), shifts=shifts, backend=backend)
    assert result.shape == (shape[0], 3, *shape[1:3])


def test_extreme_boxes_and_shifts_are_clipped(backend):
    check_extremes(backend, "cpu")


def test_a_read_only_memory_map_works_without_a_warning(backend, tmp_path):
    images = random_images(2, 8, 32, 3)
    np.save(tmp_path / "images.npy", images)
    mapped = np.load(tmp_path / "images.npy", mmap_mode="r")
    expected = by_slicing(images[:, ::-1], 0, 1, 255, 0)
    assert_same_bits(preprocess(mapped[:, ::-1], backend=backend), expected)


def test_a_mean_that_is_changed_in_place_is_not_served_stale():
    images, mean = random_images(1, 4, 8, 3), torch.zeros(3, 1, 1)
    preprocess(images, mean)
    mean += 0.5
    assert_same_bits(preprocess(images, mean), by_slicing(images, 0.5, 1, 255, 0))


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_a_large_batch_is_right_on_any_number_of_threads(set_threads, threads):
    set_threads(threads)
    images = random_images(130, 256, 256, 3)  # large enough for streaming stores
    boxes = np.array([[n, 2 * n, n + 60, 2 * n + 60] for n in range(130)])
    expected = by_slicing(images, MEAN, STD, 255, 0, boxes)
    assert_same_bits(preprocess(images, MEAN, STD, boxes=boxes), expected)
    out = torch.empty(130, 3, 256, 256)
    assert preprocess(images, MEAN, STD, boxes=boxes, out=out) is out
    assert_same_bits(out, expected)


def test_out_may_be_an_unaligned_slice_and_its_neighbours_are_untouched(backend):
    images, memory = random_images(2, 4, 32, 3), torch.full((770,), 9.0)
    preprocess(images, out=memory[1:-1].view(2, 3, 4, 32), backend=backend)
    assert memory.tolist() == [9, *by_slicing(images, 0, 1, 255, 0).flatten().tolist(), 9]


def test_autograd_notices_that_out_was_overwritten():
    out = preprocess(random_images(1, 4, 4, 3))
    loss = (out * torch.ones((), requires_grad=True)).sum()
    preprocess(random_images(1, 4, 4, 3, seed=1), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "hold", [lambda x: x[3], lambda x: x.numpy(), lambda x: torch.from_dlpack(x.detach())]
)
def test_a_large_results_memory_is_reused_only_once_nothing_refers_to_it(hold):
    black, white = (np.full((101, 64, 64, 3), value, np.uint8) for value in (0, 255))
    result = preprocess(black)
    address, held = result.data_ptr(), hold(result)
    del result
    others = [preprocess(white) for _ in range(4)]
    assert held.max() == 0
    assert address not in [other.data_ptr() for other in others]
    del held
    assert preprocess(white).data_ptr() == address


def test_offsets_pass_two_to_the_31():
    images = np.zeros((2732, 512, 512, 3), np.uint8)  # untouched pages take no memory
    images[-1] = random_images(512, 512, 3)
    assert images[:-1].size > 2**31
    result = preprocess(images, dtype=torch.bfloat16)
    assert_same_bits(result[-1:], by_slicing(images[-1:], 0, 1, 255, 0).bfloat16())


IMAGES = torch.zeros(2, 4, 6, 3, dtype=torch.uint8)
SHARED = torch.zeros(2, 3, 4, 6)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"images": IMAGES.float()}, TypeError, "must be uint8.*float32"),
        ({"images": IMAGES.numpy().astype(np.int8)}, TypeError, "must be uint8.*int8"),
        ({"images": [[[1]]]}, TypeError, "got list"),
        ({"images": IMAGES.to_sparse()}, TypeError, "dense"),
        ({"images": IMAGES[0, 0]}, ValueError, r"\(N, H, W, C\).*\(6, 3\)"),
        ({"images": IMAGES[0, :1, :1].expand(1, 2**30, 3)}, ValueError, "at most"),
        ({"images": IMAGES.permute(0, 3, 1, 2), "mean": MEAN}, ValueError, r"\(2, 3, 4, 6\).*W, C"),
        ({"images": IMAGES.to("meta"), "backend": "cpu"}, ValueError, "on meta"),
        ({"std": 0}, ValueError, "std must be non-zero"),
        ({"std": (1, 0, 1)}, ValueError, "std must be non-zero"),
        ({"std": 1e-60}, ValueError, "std must be non-zero"),
        ({"std": float("inf")}, ValueError, "std must be non-zero and finite"),
        ({"mean": float("nan")}, ValueError, "mean must be finite"),
        ({"mean": None}, TypeError, "must each be a number"),
        ({"max_value": 0}, ValueError, "max_value must be positive"),
        ({"fill": "grey"}, ValueError, "fill must be numbers"),
        ({"fill": (1, 2)}, ValueError, "fill has 2 values"),
        ({"boxes": [[0, 0, 1, 1]]}, ValueError, r"boxes must have shape \(2, 4\)"),
        ({"boxes": torch.zeros(2, 4)}, TypeError, "boxes must be integers"),
        ({"shifts": [1, 1]}, ValueError, r"shifts must have shape \(2, 2\)"),
        ({"flips": [True]}, ValueError, r"flips must have shape \(2,\)"),
        ({"dtype": torch.float64}, TypeError, "dtype must be one of"),
        ({"memory_format": torch.preserve_format}, ValueError, "memory_format must be"),
        ({"backend": "cpu:mmx"}, ValueError, "'cpu:mmx' is not available"),
        ({"out": SHARED.numpy()}, TypeError, "out must be a dense torch tensor"),
        ({"out": SHARED.half()}, TypeError, "out is torch.float16"),
        ({"out": SHARED[:1]}, ValueError, r"out must have shape \(2, 3, 4, 6\)"),
        ({"out": SHARED[:1].expand(2, 3, 4, 6)}, ValueError, "out has strides"),
        ({"out": SHARED, "memory_format": torch.channels_last}, ValueError, "out has strides"),
        ({"out": SHARED.to("meta")}, ValueError, "out is on meta"),
        ({"out": SHARED.clone().requires_grad_()}, ValueError, "must not require grad"),
        (
            {"out": SHARED, "images": SHARED.view(torch.uint8).flatten()[-144:].view(2, 4, 6, 3)},
            ValueError,
            "shares memory",
        ),
    ],
)
def test_wrong_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        preprocess(**{"images": IMAGES} | arguments)


@pytest.mark.parametrize("memory_format", MEMORY_FORMATS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_one_small_frame_gives_the_references_bits_and_layout(dtype, memory_format):
    frame = torch.as_tensor(random_images(40, 33, 3))[::2, 1:].transpose(0, 1)
    options = {"dtype": dtype, "memory_format": memory_format}
    found = preprocess(frame, MEAN, STD, **options)
    expected = preprocess(frame, MEAN, STD, backend="reference", **options)
    assert_same_bits(found, expected)
    assert found.stride() == expected.stride()
