"""Precisions, the self-check, and the GPU encoder's logic on a simulated device."""

import numpy as np
import pytest
import torch
from helpers import (
    EXAMPLES,
    assert_store_holds,
    example_latents,
    relative_error,
    snapshot,
    torch_settings,
    write_episode,
)
from simulated_gpu import simulate

from pylatent import PylatentError, extract, load_model, open_dataset, preprocess
from pylatent.extraction import plan
from pylatent.extraction.encoders import CpuEncoder
from pylatent.models import InputSpec, Model
from pylatent.models.inference.precision import precision_context
from pylatent.models.inference.prepare import prepare_network

ROLLOUTS = EXAMPLES / "rollouts"


@pytest.fixture
def episodes(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "UNIT_ROWS", 50)
    lengths = [30, 1, 0, 77, 13, 45]
    return {
        f"{n}.npz": write_episode(tmp_path / f"in/{n}.npz", t, n) for n, t in enumerate(lengths)
    }


@pytest.mark.parametrize("batch_size", [1, 8, 1024])
def test_the_gpu_encoder_waits_for_all_that_it_depends_on(
    tmp_path, monkeypatch, vae, episodes, batch_size
):
    simulate(monkeypatch)
    with torch.inference_mode(batch_size == 8):
        store = extract(
            tmp_path / "in", vae, tmp_path / "out", devices="cpu", batch_size=batch_size
        )
    assert_store_holds(store, episodes)


@pytest.mark.parametrize("error", [None, RuntimeError("FIND was unable to find an engine")])
def test_running_out_of_memory_halves_the_batch(tmp_path, monkeypatch, vae, episodes, error):
    tried = simulate(monkeypatch, largest_batch=20, error=error)
    store = extract(tmp_path / "in", vae, tmp_path / "out", devices="cpu", batch_size=48)
    assert (tried, store.manifest["runs"][0]["batch_size_used"]) == ([48, 24, 12], 12)
    assert_store_holds(store, episodes)


def test_no_memory_for_one_frame_is_an_error_and_leaves_settings_alone(tmp_path, monkeypatch, vae):
    before = torch_settings()
    simulate(monkeypatch, largest_batch=0)
    with pytest.raises(PylatentError, match=r"even one frame \(CUDA out of memory"):
        extract(ROLLOUTS, vae, tmp_path, devices="cpu")
    assert torch_settings() == before


def test_bf16_is_recorded_with_its_error_and_never_mixed_with_fp32(tmp_path, vae):
    store = extract(ROLLOUTS, vae, tmp_path, devices="cpu", precision="bf16")
    actual = relative_error(store["mu"][:], example_latents(open_dataset(ROLLOUTS)[:])["mu"])
    assert 1e-4 < actual < 2e-2
    assert actual / 3 < store.manifest["runs"][0]["error_from_float32"] < actual * 3
    assert (store["mu"].dtype, store.manifest["recipe"]["precision"]) == (np.float32, "bf16")
    with pytest.raises(PylatentError, match="made with precision bf16, not fp32"):
        extract(ROLLOUTS, vae, tmp_path)


def test_a_model_that_is_not_float32_is_refused(tmp_path):
    with pytest.raises(PylatentError, match=r"weights are torch\.float16"):
        extract(ROLLOUTS, load_model(EXAMPLES / "vae").half(), tmp_path)


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_a_wrong_encoder_is_stopped_before_the_store_is_touched(tmp_path, monkeypatch, vae, factor):
    extract(ROLLOUTS, vae, tmp_path)
    before, encode = snapshot(tmp_path), CpuEncoder.encode
    monkeypatch.setattr(
        CpuEncoder, "encode", lambda *call: {k: v * factor for k, v in encode(*call).items()}
    )
    with pytest.raises(
        PylatentError, match=r"mu differs .* by (1.0e-03|nan), where 1e-04 is allowed"
    ):
        extract(ROLLOUTS, vae, tmp_path, devices="cpu", overwrite=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("matmul", ["highest", "medium"])
def test_float32_means_float32_and_torchs_settings_come_back(device, matmul):
    torch.set_float32_matmul_precision(matmul)
    try:
        before = torch_settings()
        with precision_context(torch.device(device), tune=True):
            during = torch_settings()
        assert {during[device, "conv"], during[device, "matmul"]} <= {"ieee", "none"}
        assert torch_settings() == before
    finally:
        torch.set_float32_matmul_precision("highest")


class WithBatchNorm(Model):
    architecture = "with-batch-norm"

    def __init__(self):
        super().__init__()
        self.input = InputSpec(64, 64, 3, mean=0.5, std=0.5)
        self.convolution, self.norm = torch.nn.Conv2d(3, 4, 16, 16), torch.nn.BatchNorm2d(4)
        for statistic in self.norm.running_mean, self.norm.running_var, self.norm.weight.data:
            statistic.uniform_(0.5, 2)

    def forward(self, x):
        return {"features": self.norm(self.convolution(x))}


def test_batch_norm_is_folded_and_the_users_model_is_untouched(tmp_path):
    model = WithBatchNorm()
    folded = prepare_network(model, torch.device("cpu"), torch.float32).run
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in folded.modules())
    store = extract(ROLLOUTS, model, tmp_path)
    assert (model.training, model.norm.num_batches_tracked) == (True, 0)
    expected = model.eval()(preprocess(open_dataset(ROLLOUTS)[:], 0.5, 0.5))["features"].detach()
    assert relative_error(store["features"][:], expected) < 1e-5
