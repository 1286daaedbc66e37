"""What `auto` means on a GPU, with CPU tensors in the place of the GPU's."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from pylatent import Preprocess
from pylatent.kernels import backends
from pylatent.kernels.backends import cuda, resolve_backend

pytest.importorskip("triton")

from pylatent.kernels.backends import triton_backend

FIRST, SECOND = torch.device("cuda:0"), torch.device("cuda:1")


@pytest.fixture
def gpu(monkeypatch):
    """A machine without the CUDA kernel. Triton's launches are recorded, and raise `error`."""
    state = SimpleNamespace(launches=[], error=None, capturing=False)
    zeros = torch.zeros

    def launch(call, out):
        state.launches.append(type(out))
        if state.error:
            raise state.error

    monkeypatch.setattr(backends, "_triton_launched", {})
    monkeypatch.setattr(cuda, "problem", lambda device: "it was not built")
    monkeypatch.setattr(cuda, "gpu_problem", lambda: None)
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.capturing)
    monkeypatch.setattr(torch, "zeros", lambda *a, device=None, **k: zeros(*a, **k))
    monkeypatch.setattr(triton_backend, "run", launch)
    return state


def test_the_cuda_kernel_comes_first(gpu, monkeypatch):
    monkeypatch.setattr(cuda, "problem", lambda device: None)
    assert (resolve_backend("auto", FIRST), gpu.launches) == ("cuda", [])


def test_without_triton_it_is_the_reference(gpu, monkeypatch):
    monkeypatch.setattr(backends, "triton_problem", lambda: "it does not import")
    assert (resolve_backend("auto", FIRST), gpu.launches) == ("reference", [])


def test_triton_is_tried_once_on_each_device(gpu):
    assert resolve_backend("auto", FIRST) == "triton"
    gpu.error = RuntimeError("Failed to find C compiler")
    chosen = [resolve_backend("auto", device) for device in (SECOND, FIRST, SECOND)]
    assert (chosen, len(gpu.launches)) == (["reference", "triton", "reference"], 2)
    assert resolve_backend("triton", SECOND) == "triton"  # so that its own error is raised


def test_a_full_card_is_not_held_against_triton(gpu):
    gpu.error = torch.OutOfMemoryError("CUDA out of memory.")
    with pytest.raises(torch.OutOfMemoryError):
        resolve_backend("auto", FIRST)
    gpu.error = None
    assert resolve_backend("auto", FIRST) == "triton"


def test_the_trial_stays_out_of_a_cuda_graph(gpu):
    chosen = []
    for gpu.capturing in True, False, True:
        chosen.append((resolve_backend("auto", FIRST), len(gpu.launches)))
    assert chosen == [("reference", 0), ("triton", 1), ("triton", 1)]


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("error", "operator"),
    [(None, "preprocess_triton"), (RuntimeError("no compiler"), "preprocess")],
)
def test_under_a_tracer_the_trial_is_real_and_is_not_recorded(gpu, strict, error, operator):
    gpu.error = error
    with FakeTensorMode():
        images = torch.empty(2, 8, 8, 3, dtype=torch.uint8, device=FIRST)
    graph = torch.export.export(Preprocess(0.5, 0.2), (images,), strict=strict).graph
    assert gpu.launches == [torch.Tensor]
    assert f"pylatent.{operator}.default" in [str(node.target) for node in graph.nodes]
    assert "zeros" not in str(graph)
