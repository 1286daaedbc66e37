import os

import pytest
import torch
from cases import (
    DTYPES,
    MEMORY_FORMATS,
    by_slicing,
    check_extremes,
    check_random_cases,
    check_rounding,
)
from helpers import assert_same_bits, random_images, run_python

from pylatent import Preprocess, cutout_boxes, preprocess
from pylatent.kernels.backends import resolve_backend

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
# The last one, which where there are several is not the current one.
DEVICE = f"cuda:{torch.cuda.device_count() - 1}"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IMAGES, BOXES = random_images(300, 64, 64, 3), cutout_boxes(range(300), 64, 64, epoch=0)
EXPECTED = by_slicing(IMAGES, MEAN, STD, 255, 0, BOXES.numpy())


@pytest.fixture(params=["cuda", "triton"])
def backend(request):
    return request.param


def test_auto_is_cuda():
    assert resolve_backend("auto", torch.device(DEVICE)) == "cuda"


@pytest.mark.parametrize(("compiler", "chosen"), [({}, "triton"), ({"CC": "false"}, "reference")])
def test_without_the_cuda_kernel_auto_takes_triton_only_if_it_runs(tmp_path, compiler, chosen):
    code = f"""
        import torch
        from pylatent import preprocess
        from pylatent.kernels.backends import cuda, resolve_backend
        cuda.problem = lambda device: "switched off"
        images = torch.arange(192).byte().view(1, 8, 8, 3)
        result = preprocess(images.to("{DEVICE}"))
        print(resolve_backend("auto", result.device), result.cpu().equal(preprocess(images)))
    """
    environment = os.environ | compiler | {"TRITON_CACHE_DIR": str(tmp_path)}
    assert run_python(code, env=environment).splitlines()[-1] == f"{chosen} True"


def test_random_cases_give_the_documented_bits(backend):
    # Triton compiles anew for nearly every case.
    check_random_cases(backend, DEVICE, range(2000 if backend == "cuda" else 80))
    check_extremes(backend, DEVICE)


@pytest.mark.parametrize("dtype", DTYPES)
def test_rounding_holds_from_subnormals_to_overflow(backend, dtype):
    check_rounding(backend, DEVICE, dtype)


@pytest.mark.parametrize("memory_format", MEMORY_FORMATS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_fast_paths_give_the_documented_bits(backend, dtype, memory_format):
    packed = torch.tensor(IMAGES, device=DEVICE)
    for images in packed, packed.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1):
        result = preprocess(
            images,
            MEAN,
            STD,
            boxes=BOXES,
            dtype=dtype,
            memory_format=memory_format,
            backend=backend,
        )
        assert result.device == images.device
        assert_same_bits(result.cpu(), EXPECTED.to(dtype))


def test_offsets_pass_two_to_the_31(backend):
    last = random_images(1, 512, 512, 3)
    images = torch.zeros(2732, 512, 512, 3, dtype=torch.uint8, device=DEVICE)
    images[-1:] = torch.from_numpy(last)
    result = preprocess(images, dtype=torch.float16, backend=backend)
    assert_same_bits(result[-1:].cpu(), by_slicing(last, 0, 1, 255, 0).half())


@pytest.mark.parametrize("backend", ["cuda", "triton", "reference"])
@pytest.mark.parametrize("compiled", [False, True])
def test_it_queues_on_the_current_stream_and_the_host_does_not_wait(backend, compiled):
    def step(images, boxes):
        return preprocess(images, MEAN, STD, boxes=boxes, backend=backend)

    run = torch.compile(step, fullgraph=True) if compiled else step
    source = torch.tensor(IMAGES, device=DEVICE)
    images, stream = torch.zeros_like(source), torch.cuda.Stream(DEVICE)
    torch.cuda.synchronize(DEVICE)
    with torch.cuda.stream(stream):
        run(images, BOXES)  # compiles, loads, allocates
        stream.synchronize()
        torch.cuda._sleep(2_000_000_000)  # clock cycles
        images.copy_(source)
        result = run(images, BOXES)
        assert not stream.query()
        assert_same_bits(result.cpu(), EXPECTED)


@pytest.mark.parametrize("backend", ["cuda", "triton", "reference"])
def test_a_cuda_graph_replays_on_new_pixels_and_boxes(backend):
    images = torch.zeros(IMAGES.shape, dtype=torch.uint8, device=DEVICE)
    boxes, graph = torch.zeros_like(BOXES, device=DEVICE), torch.cuda.CUDAGraph()
    preprocess(images, MEAN, STD, boxes=boxes, backend=backend)
    with torch.cuda.device(DEVICE):
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            result = preprocess(images, MEAN, STD, boxes=boxes, backend=backend)
            with pytest.raises(ValueError, match="inside a CUDA graph, boxes, shifts and"):
                preprocess(images, boxes=BOXES, backend=backend)
        images.copy_(torch.from_numpy(IMAGES))
        boxes.copy_(BOXES)
        graph.replay()
    assert_same_bits(result.cpu(), EXPECTED)


def test_it_compiles_to_one_graph(backend):
    options = {"cutout": 16, "crop_padding": 4, "mirror": True}
    torch.compiler.reset()
    compiled = torch.compile(Preprocess(MEAN, STD, **options, backend=backend), fullgraph=True)
    for count in 300, 7:
        ids = torch.arange(count)
        result = compiled(torch.tensor(IMAGES[:count], device=DEVICE), ids, 3)
        assert_same_bits(result.cpu(), Preprocess(MEAN, STD, **options)(IMAGES[:count], ids, 3))
