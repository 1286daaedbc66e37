"""The CPU's encoder: precisions, the self-check and `compile`."""

from functools import partial

import numpy as np
import pytest
import torch
from helpers import (
    EXAMPLES,
    example_latents,
    relative_error,
    snapshot,
    torch_settings,
    write_episodes,
)
from torch._subclasses import FakeTensorMode

from pylatent import PylatentError, extract, load_model, open_dataset, preprocess
from pylatent.extraction.encoders.cpu import CpuEncoder
from pylatent.models import InputSpec, Model
from pylatent.models.inference.prepare import prepare_network
from pylatent.models.inference.scaling import from_frames

ROLLOUTS = EXAMPLES / "rollouts"


def test_bf16_is_recorded_with_its_error_and_never_mixed_with_fp32(tmp_path, vae):
    store = extract(ROLLOUTS, vae, tmp_path, devices="cpu", precision="bf16")
    actual = relative_error(store["mu"][:], example_latents(open_dataset(ROLLOUTS)[:])["mu"])
    assert 1e-4 < actual < 2e-2
    assert actual / 3 < store.manifest["runs"][0]["error_from_float32"] < actual * 3
    assert (store["mu"].dtype, store.manifest["recipe"]["precision"]) == (np.float32, "bf16")
    with pytest.raises(PylatentError, match="made with precision bf16, not fp32"):
        extract(ROLLOUTS, vae, tmp_path)


@pytest.mark.parametrize("lengths", [[9], [5, 1, 3], [2, 1, 3, 1, 2]])
def test_a_native_batch_may_span_episodes(tmp_path, vae, lengths):
    episodes = write_episodes(tmp_path / "in", lengths, "zhoubin")
    options = {"fields": "logvar", "channel_order": "bgr"}
    store = extract(tmp_path / "in", vae, tmp_path / "out", devices="cpu", **options)
    frames = np.concatenate([episode["sx"] for episode in episodes.values()])
    expected = example_latents(frames[..., ::-1])["logvar"]
    assert list(store.manifest["fields"]) == ["logvar"]
    assert relative_error(store["logvar"][:], expected) < 1e-5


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
    folded = prepare_network(model, torch.float32).run
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in folded.modules())
    store = extract(ROLLOUTS, model, tmp_path)
    assert (model.training, model.norm.num_batches_tracked) == (True, 0)
    expected = model.eval()(preprocess(open_dataset(ROLLOUTS)[:], 0.5, 0.5))["features"].detach()
    assert relative_error(store["features"][:], expected) < 1e-5


def test_compile_runs_one_compiled_graph_for_every_batch(tmp_path, monkeypatch):
    graphs, real, model = [], torch.compile, WithBatchNorm().eval()

    def counting(graph, inputs):
        graphs.append(graph.code)
        return torch._inductor.compile(graph, inputs)

    monkeypatch.setattr(torch, "compile", lambda f, **options: real(f, backend=counting, **options))
    before = torch_settings()
    store = extract(ROLLOUTS, model, tmp_path, compile=True, batch_size=100)
    assert torch_settings() == before
    run = store.manifest["runs"][0]
    assert (run["encoder"], run["encoder_fallbacks"]) == ("fused torch graph, torch.compile", [])
    assert ["pylatent.preprocess" in code and "conv2d" in code for code in graphs] == [True]
    frames = torch.from_numpy(open_dataset(ROLLOUTS)[:]).permute(0, 3, 1, 2)
    assert (
        relative_error(store["features"][:], model(frames / 127.5 - 1)["features"].detach()) < 1e-5
    )


def no_compiler(graph, inputs):
    raise RuntimeError("No working C++ compiler found")


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        (no_compiler, "No working C++ compiler"),
        (lambda graph, _: lambda *x: [1.001 * y for y in graph(*x)], "mu differs from the plain"),
    ],
)
def test_a_compiler_that_fails_is_named_and_not_used(tmp_path, monkeypatch, vae, backend, reason):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    store = extract(ROLLOUTS, vae, tmp_path, compile=True)
    run = store.manifest["runs"][0]
    assert "compile" not in run["encoder"]
    assert run["encoder_fallbacks"][0].startswith('The "torch.compile" encoder was not used')
    assert reason in run["encoder_fallbacks"][0]
    assert relative_error(store["mu"][:], example_latents(open_dataset(ROLLOUTS)[:])["mu"]) < 1e-5


def test_each_of_many_models_is_compiled_with_the_triton_kernel_in_its_graph(monkeypatch):
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph.code)
        return lambda *inputs: [None]

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=keep))
    for side in range(8, 18):  # more than torch compiles of one function
        with FakeTensorMode():
            frames = torch.zeros(2, side, side, 3, dtype=torch.uint8, device="cuda")
        spec = InputSpec(side, side, 3, mean=(0.4, 0.5, 0.6), std=0.2)
        scaling = spec, 255.0, torch.bfloat16, torch.channels_last
        from_frames(lambda x: {"y": x + 1}, *scaling, compiled=True)(frames)
    assert ["pylatent.preprocess_triton" in code for code in graphs] == [True] * 10
