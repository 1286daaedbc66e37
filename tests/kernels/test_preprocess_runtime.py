"""The kernel among threads, processes and torch's tracers."""

import platform
import sys
import threading

import numpy as np
import pytest
import torch
from helpers import assert_same_bits, random_images, run_python
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from pylatent import Preprocess, _cpu, cutout_boxes, preprocess

linux_only = pytest.mark.skipif(platform.system() != "Linux", reason="relies on fork and /proc")
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def batch(count=4):
    return torch.from_numpy(random_images(count, 32, 32, 3, seed=count))


def test_the_gil_is_released():
    images, out = batch(1).expand(4000, -1, -1, -1), torch.zeros(4000, 3, 32, 32)
    preprocess(images, out=out)
    calling, seen_calling = [False], threading.Event()
    start = threading.Event()

    def watch():
        start.wait()
        if calling[0]:
            seen_calling.set()

    def profile(frame, event, function):
        if function is _cpu.preprocess:
            calling[0] = event == "c_call"
            start.set()

    # With no forced switches, the watcher runs during the call only if the call lets go of the GIL.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        for _ in range(100):
            start.clear()
            watcher = threading.Thread(target=watch)
            watcher.start()
            sys.setprofile(profile)
            preprocess(images, out=out)
            sys.setprofile(None)
            watcher.join()
            if seen_calling.is_set():
                break
    finally:
        sys.setswitchinterval(interval)
    assert seen_calling.is_set()


@linux_only
def test_it_starts_as_many_threads_as_torch_is_set_to():
    printed = run_python("""
        import os, numpy, torch, pylatent
        images = numpy.zeros((256, 64, 64, 3), numpy.uint8)
        for threads in 1, 5:
            torch.set_num_threads(threads)
            before = len(os.listdir("/proc/self/task"))
            pylatent.preprocess(images)
            print(len(os.listdir("/proc/self/task")) - before)
    """)
    assert printed.split() == ["0", "4"]


@linux_only
@pytest.mark.parametrize("imported", ["before the fork", "after the fork"])
def test_forked_workers_finish_after_the_parent_used_its_threads(imported):
    printed = run_python(
        """
        import multiprocessing, sys, numpy, torch
        torch.set_num_threads(2)

        def work(value):
            import pylatent
            images = numpy.full((128, 64, 64, 3), value, numpy.uint8)
            return int(pylatent.preprocess(images, max_value=1).numpy().min())

        torch.ones(1 << 22).sum()
        if sys.argv[1] == "before the fork":
            work(0)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map_async(work, [1, 2, 3]).get(60))
        print(list(torch.utils.data.DataLoader(
            [4, 5], None, collate_fn=work, num_workers=2, multiprocessing_context="fork", timeout=60
        )))
        """,
        imported,
    )
    assert printed.splitlines() == ["[1, 2, 3]", "[4, 5]"]


def test_large_results_cross_from_loader_workers_intact():
    def collate(value):
        return preprocess(torch.full((100, 64, 64, 3), value, dtype=torch.uint8), max_value=1)

    collate(0)  # leaves a block of memory for the workers to inherit
    loader = torch.utils.data.DataLoader(range(6), None, collate_fn=collate, num_workers=2)
    assert [x.unique().tolist() for x in list(loader)] == [[value] for value in range(6)]


def test_the_extension_loads_without_torch():
    code = """
        import importlib.util, sys
        spec = importlib.util.spec_from_file_location("_cpu", sys.argv[1])
        print(importlib.util.module_from_spec(spec).__name__, "torch" in sys.modules)
    """
    assert run_python(code, _cpu.__file__).split() == ["_cpu", "False"]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("single", [False, True])
def test_the_operator_passes_opcheck(channels_last, single):
    images = batch(1)[0] if single else batch(1)
    augmentation = torch.tensor([[1, 2, 9, 9]]), torch.tensor([[1, -1]]), torch.tensor([True])
    arguments = (images, torch.tensor(MEAN), torch.tensor(STD), 255.0, None, *augmentation)
    results = torch.library.opcheck(
        torch.ops.pylatent.preprocess.default, (*arguments, torch.float16, channels_last, "auto")
    )
    assert set(results.values()) == {"SUCCESS"}


def test_the_draw_operator_passes_opcheck():
    arguments = (torch.arange(5), 32, 32, torch.tensor(3), 0, 16, 0.5, False, 4)
    results = torch.library.opcheck(torch.ops.pylatent.draw.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("mean", [MEAN, 0.3, torch.tensor(MEAN)], ids=type)
def test_it_compiles_to_one_graph(mean):
    def step(images, ids, epoch, out):
        boxes = cutout_boxes(ids, 32, 32, epoch=epoch)
        preprocess(images, mean, STD, shifts=boxes[:, :2], flips=ids > 1, fill="mean", out=out)
        return 2 * preprocess(images, mean, STD, boxes=boxes, memory_format=torch.channels_last)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True)
    for epoch, count in enumerate([4, 7, 9]):
        outs = torch.empty(2, count, 3, 32, 32)
        arguments = batch(count), torch.arange(count), epoch
        assert_same_bits(compiled(*arguments, outs[0]), step(*arguments, outs[1]))
        assert_same_bits(*outs)


def test_the_module_compiles_to_one_graph_and_still_draws_afresh():
    transform = Preprocess(MEAN, STD, cutout=16, crop_padding=4, mirror=True)
    compiled, images, ids = torch.compile(transform, fullgraph=True), batch(), torch.arange(4)
    assert_same_bits(compiled(images, ids=ids, epoch=3), transform(images, ids=ids, epoch=3))
    assert not torch.equal(compiled(images), compiled(images))


def test_the_compiled_module_takes_numpy_ids_and_epochs_and_any_seed():
    transform, images = Preprocess(cutout=16, seed=2**64 - 1), batch()
    torch.compiler.reset()
    compiled = torch.compile(transform, fullgraph=True, backend="aot_eager")
    for epoch in [*np.arange(12), *range(12)]:
        ids = np.arange(4) + epoch
        assert_same_bits(compiled(images, ids, epoch), transform(images, ids, epoch))


def test_other_tracers_see_the_operators():
    transform, ids = Preprocess(MEAN, STD, cutout=16), torch.arange(4)
    graph = make_fx(lambda images, ids: transform(images, ids, 3))(batch() * 0, ids * 0)
    assert_same_bits(graph(batch(), ids), transform(batch(), ids, 3))
    with FakeTensorMode():
        assert transform(torch.zeros(2, 8, 8, 3, dtype=torch.uint8)).shape == (2, 3, 8, 8)


def test_an_exported_program_holds_the_operation_and_not_its_first_result():
    transform = Preprocess(MEAN, STD).eval()
    program = torch.export.export(transform, (torch.zeros_like(batch()),))
    assert_same_bits(program.module()(batch()), transform(batch()))
