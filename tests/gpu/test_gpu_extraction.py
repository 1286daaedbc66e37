import pytest
import torch
from helpers import (
    EXAMPLES,
    REFERENCE,
    assert_store_holds,
    example_latents,
    relative_error,
    torch_settings,
    write_episode,
)
from reference.weights import stand_in_state

from pylatent import extract, load_model, open_dataset, wrap_module
from pylatent.extraction import plan
from pylatent.kernels.backends import cuda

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
    assert store.manifest["runs"][0]["backend"] == backend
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


def test_running_out_of_memory_halves_the_batch(tmp_path, vae):
    episodes = {"a.npz": write_episode(tmp_path / "in/a.npz", 4096)}
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved(DEVICE) + (500 << 20)  # 4,096 frames need over 700 MiB
    total = torch.cuda.get_device_properties(DEVICE).total_memory
    torch.cuda.set_per_process_memory_fraction(allowed / total, DEVICE)
    try:
        store = extract(tmp_path / "in", vae, tmp_path / "out", devices=DEVICE, batch_size=4096)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, DEVICE)
    assert store.manifest["runs"][0]["batch_size_used"] < 4096
    assert_store_holds(store, episodes)


def test_two_workers_share_the_units(tmp_path, monkeypatch, vae):
    monkeypatch.setattr(plan, "UNIT_ROWS", 100)
    episodes = {f"{n}.npz": write_episode(tmp_path / f"in/{n}.npz", 150, n) for n in range(8)}
    store = extract(tmp_path / "in", vae, tmp_path / "out", devices=["cuda:0", DEVICE])
    assert_store_holds(store, episodes)


def test_a_module_that_allows_no_graph_is_called_plainly(tmp_path):
    module = torch.nn.Conv2d(3, 4, 16, 16)
    store = extract(ROLLOUTS, wrap_module(module, 64), tmp_path, devices=DEVICE, batch_size=100)
    x = torch.from_numpy(open_dataset(ROLLOUTS)[:]).permute(0, 3, 1, 2) / 255
    assert relative_error(store["features"][:], module(x).detach()) < 1e-5
