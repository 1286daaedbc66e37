import contextlib

import numpy as np
import pytest
import torch
from helpers import (
    EXAMPLES,
    REFERENCE,
    assert_store_holds,
    example_latents,
    random_images,
    relative_error,
    torch_settings,
    write_episode,
)
from reference.weights import stand_in_state
from torch import nn

from pylatent import extract, load_model, open_dataset, verify, wrap_module
from pylatent.extraction import plan
from pylatent.kernels.backends import cuda, resolve_backend
from pylatent.models.inference import reference

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = f"cuda:{torch.cuda.device_count() - 1}"
ROLLOUTS = EXAMPLES / "rollouts"


@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_each_frame_is_stored_once_in_order(tmp_path, monkeypatch, vae, backend):
    monkeypatch.setattr(plan, "UNIT_ROWS", 500)
    if backend == "triton":
        monkeypatch.setattr(cuda, "problem", lambda device: "switched off")
    lengths = [300, 1, 0, 1200, 13, 450, 64]
    episodes = {
        f"{n}.npz": write_episode(tmp_path / f"in/{n}.npz", t, n) for n, t in enumerate(lengths)
    }
    store = extract(tmp_path / "in", vae, tmp_path / "out", devices=DEVICE, batch_size=32)
    assert resolve_backend("auto", torch.device(DEVICE)) == backend
    assert store.manifest["runs"][0]["encoder_fallbacks"] == []
    assert_store_holds(store, episodes)


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-5), ("tf32", 1e-2), ("fp16", 1e-2), ("bf16", 5e-2)]
)
def test_each_precision_is_within_its_tolerance_and_leaves_settings_alone(
    tmp_path, vae, precision, tolerance
):
    before = torch_settings()
    store = extract(ROLLOUTS, vae, tmp_path, precision=precision)
    assert torch_settings() == before
    run = store.manifest["runs"][0]
    assert run["settings"]["devices"][0].startswith("cuda")
    assert run["error_from_float32"] < tolerance
    for field, expected in example_latents(open_dataset(ROLLOUTS)[:]).items():
        assert relative_error(store[field][:], expected) < tolerance


def test_a_model_on_the_gpu_encodes_and_extracts_in_true_float32(tmp_path):
    torch.save(stand_in_state(REFERENCE / "world_models_zhoubin.json"), tmp_path / "model.pt")
    frames, model = open_dataset(ROLLOUTS)[:], load_model(tmp_path, device=DEVICE)
    expected = load_model(tmp_path).encode(frames)["mu"]
    assert relative_error(model.encode(frames)["mu"].cpu(), expected) < 1e-5
    assert relative_error(extract(ROLLOUTS, model, tmp_path / "out")["mu"][:], expected) < 1e-5


@contextlib.contextmanager
def only_more_memory(size):
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(DEVICE).total_memory
    allowed = torch.cuda.memory_reserved(DEVICE) + size
    torch.cuda.set_per_process_memory_fraction(allowed / total, DEVICE)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, DEVICE)


def test_running_out_of_memory_halves_the_batch(tmp_path, vae):
    episodes = {"a.npz": write_episode(tmp_path / "in/a.npz", 4096)}
    with only_more_memory(500 << 20):  # 4,096 frames need over 700 MiB
        store = extract(tmp_path / "in", vae, tmp_path / "out", devices=DEVICE, batch_size=4096)
    assert store.manifest["runs"][0]["batch_size_used"] < 4096
    assert_store_holds(store, episodes)


def test_two_workers_on_one_card_share_the_units(tmp_path, monkeypatch, vae):
    monkeypatch.setattr(plan, "UNIT_ROWS", 100)
    episodes = {f"{n}.npz": write_episode(tmp_path / f"in/{n}.npz", 150, n) for n in range(8)}
    store = extract(tmp_path / "in", vae, tmp_path / "out", devices=[DEVICE, DEVICE])
    assert_store_holds(store, episodes)


FRAMES = random_images(300, 32, 32, 3)


class Network(nn.Module):
    def __init__(self, twist=lambda x, y: y):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 16, 8, 8), nn.BatchNorm2d(16), nn.Flatten())
        self.twist = twist

    def forward(self, x):
        return self.twist(x, self.layers(x))


def plain(network, frames=FRAMES):
    return network.eval()(torch.from_numpy(frames).permute(0, 3, 1, 2) / 255).detach()


WAITS = {
    "item": lambda x, y: y * bool(x.sum() >= 0),
    "index list": lambda x, y: y + 0 * x[:, [2, 1, 0]].mean(),
    "download": lambda x, y: y.cpu().to(y.device),
    "upload": lambda x, y: y + torch.tensor([0.0], device=y.device),
}


@pytest.mark.parametrize("wait", [None, *WAITS])
def test_a_graph_is_raced_unless_the_module_waits_for_the_gpu(tmp_path, wait):
    network, waits = Network(WAITS[wait]) if wait else Network(), wait is not None
    store = extract(FRAMES, wrap_module(network, 32, capturable=True), tmp_path, devices=DEVICE)
    run = store.manifest["runs"][0]
    (graph,) = [trial for trial in run["tuning"] if "CUDA graph" in trial["encoder"]]
    assert ("waits for the GPU" in graph.get("failure", "")) == waits == ("failure" in graph)
    assert relative_error(store["features"][:], plain(network)) < 1e-5
    assert torch.rand(1, device=DEVICE).item() < 1  # which a spoilt capture would break


def test_a_module_that_runs_only_on_a_gpu_and_sets_cudnns_flags(tmp_path):
    def on_the_gpu(x, y):
        with torch.backends.cudnn.flags(enabled=False):
            return y + torch.zeros_like(y, device=DEVICE)

    expected = plain(network := Network())
    network.twist = on_the_gpu
    model = wrap_module(network.to(DEVICE), 32)
    store = extract(FRAMES, model, tmp_path)
    assert relative_error(store["features"][:], expected) < 1e-5
    assert verify(store, FRAMES, model)[-1].startswith("Sample: 32 rows encoded again")


def test_a_large_model_in_bf16_needs_about_its_own_size(tmp_path, monkeypatch):
    layers = [nn.Linear(3072, 3072) for _ in range(28)]  # 504 MiB in bf16
    for layer in layers:
        layer.weight.data = torch.eye(3072) + layer.weight.data / 20
    network = nn.Sequential(nn.Flatten(), *layers)
    monkeypatch.setattr(reference, "_LARGE", 0)
    with only_more_memory(700 << 20):
        store = extract(
            FRAMES, wrap_module(network, 32), tmp_path, devices=DEVICE, precision="bf16"
        )
    assert relative_error(store["features"][:16], plain(network, FRAMES[:16])) < 5e-2


def test_rows_that_overflow_in_fp16_are_encoded_again(tmp_path):
    frames, bright = FRAMES.copy(), [0, 77, 299]
    frames[bright] |= 0xE0
    network = Network(lambda x, y: y * (x.mean((1, 2, 3))[:, None] * 300) ** 2 / 1e4)
    network.layers[0].weight.data /= 4  # so that only the square overflows
    store = extract(frames, wrap_module(network, 32), tmp_path, devices=DEVICE, precision="fp16")
    assert store.manifest["runs"][0]["rows_redone_in_float32"] == 3
    found = np.asarray(store["features"][:])
    assert relative_error(found[bright], plain(network, frames)[bright]) < 1e-5


def test_compile_passes_the_self_check(tmp_path):
    network, before = Network(), torch_settings()
    model = wrap_module(network, 32, capturable=True)
    store = extract(FRAMES, model, tmp_path, devices=DEVICE, batch_size=64, compile=True)
    run = store.manifest["runs"][0]
    assert ("torch.compile" in run["encoder"], run["encoder_fallbacks"]) == (True, [])
    assert relative_error(store["features"][:], plain(network)) < 1e-5
    assert torch_settings() == before


def test_a_slow_module_passes_its_self_check_at_once_and_keeps_the_card_busy(tmp_path):
    def slow(x, y):
        if torch.is_tensor(x) and x.is_cuda:
            torch.cuda._sleep(50_000_000)  # clock cycles
            torch.full_like(x, 7, dtype=torch.uint8)  # memory that a slot's frames may get next
        return y

    network = Network(slow)
    network.layers[1] = nn.Identity()
    for out in "ab":  # the second finds pinned memory in torch's cache, so nothing else waits
        model = wrap_module(network, 32)
        store = extract(FRAMES, model, tmp_path / out, devices=DEVICE, batch_size=32)
        run = store.manifest["runs"][0]
        assert (run["encoder_fallbacks"], run["gpu_busy"] > 0) == ([], True)
        assert relative_error(store["features"][:], plain(network)) < 1e-5
