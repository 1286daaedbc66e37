"""Extraction on a simulated GPU. tests/gpu has the same on a real one."""

import gc
import threading
import time

import numpy as np
import pytest
import torch
from helpers import (
    EXAMPLES,
    assert_store_holds,
    random_images,
    relative_error,
    snapshot,
    torch_settings,
    write_episodes,
)
from PIL import Image
from simulated_gpu import Event, Stream, is_capturing, is_on_the_card, simulate
from torch import nn

from pylatent import PylatentError, extract, verify, wrap_module
from pylatent.extraction import pipeline, plan, run_record
from pylatent.extraction.encoders import ring, runner
from pylatent.models.inference import reference
from pylatent.models.inference.copies import converted, private_copy
from pylatent.models.inference.reference import streamed
from pylatent.store.summary import describe_run

FRAMES = random_images(40, 16, 16, 3)


@pytest.fixture
def episodes(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "UNIT_ROWS", 50)
    return write_episodes(tmp_path / "in", [30, 1, 0, 77, 13, 45])


class Network(nn.Module):
    """`twist(x, y)` changes the output y. It is not traced, since there is no batch norm."""

    def __init__(self, twist=lambda x, y: y):
        super().__init__()
        self.convolution, self.twist = nn.Conv2d(3, 4, 8, 8), twist

    def forward(self, x):
        return self.twist(x, self.convolution(x).flatten(1))


def plain(network, frames=FRAMES):
    return network.eval()(torch.from_numpy(frames).permute(0, 3, 1, 2) / 255).detach()


def last_run(store):
    return store.manifest["runs"][-1]


def summary(store):
    return "\n".join(describe_run(store, "out", last_run(store)))


@pytest.mark.parametrize("batch_size", [1, 8, None])
@pytest.mark.parametrize("graph", [False, True])
def test_the_encoder_waits_for_all_that_it_depends_on(
    tmp_path, monkeypatch, vae, episodes, batch_size, graph
):
    simulate(monkeypatch)
    monkeypatch.setattr(vae, "capturable", graph)
    prefer(monkeypatch, graph=graph)
    with torch.inference_mode(batch_size == 8):
        store = extract(tmp_path / "in", vae, tmp_path / "out", batch_size=batch_size)
    assert ("CUDA graph" in last_run(store)["encoder"]) == graph
    assert last_run(store)["encoder_fallbacks"] == []
    assert_store_holds(store, episodes)


def prefer(monkeypatch, **wanted):
    """Set the card's speeds: each wanted property of a candidate halves its time."""
    timed = runner.Runner.timed

    def rigged(self, frames):
        matches = sum(getattr(self.candidate, name) == value for name, value in wanted.items())
        return timed(self, frames)[0], (len(frames) + 100) * 1e-5 / 2**matches

    monkeypatch.setattr(runner.Runner, "timed", rigged)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("search", [False, True])
def test_the_fastest_candidate_is_warmed_up_checked_and_launched_by_one_thread(
    tmp_path, monkeypatch, channels_last, search
):
    calls = []

    def note(x, y):
        if is_on_the_card():
            weight = network_on_card[0].convolution.weight
            is_last = weight.is_contiguous(memory_format=torch.channels_last)
            calls.append((threading.current_thread(), is_last, bool(x.any())))
        return y

    network_on_card, network = [None], Network(note)
    network.register_forward_pre_hook(lambda module, x: network_on_card.__setitem__(0, module))
    simulate(monkeypatch)
    prefer(monkeypatch, channels_last=channels_last, search=search)
    store = extract(FRAMES, wrap_module(network, 16), tmp_path, batch_size=8)
    # The winner's warm-up on blanks, its check, and five batches.
    assert [call[1:] for call in calls[-7:]] == [
        (channels_last, False),
        *[(channels_last, True)] * 6,
    ]
    assert len({thread for thread, *_ in calls[-7:]}) == 1
    assert (calls[0][0] is not calls[-1][0]) == search
    layout = "channels_last" if channels_last else "channels first"
    winner = f"plain module, {layout}, batch of 8" + ", cuDNN search" * search
    rates = {x["encoder"]: x["frames_per_second"] for x in last_run(store)["tuning"]}
    assert max(rates, key=rates.get) == last_run(store)["encoder"] == winner
    assert f"Encoder: {winner}\n" in summary(store)
    assert relative_error(store["features"][:], plain(network)) < 1e-6


def fail_in_capture(x, y):
    if is_capturing():
        raise RuntimeError("operation not permitted when stream is capturing")
    return y


def wrong_in_large_batches(x, y):
    return y if len(y) <= 16 else torch.cat([y[:-1], y[-1:] * 1.001])


@pytest.mark.parametrize(
    ("twist", "loser", "reason"),
    [
        (fail_in_capture, "CUDA graph", "operation not permitted"),
        (lambda x, y: y * bool(x.sum() >= 0), "CUDA graph", "the model waits for the GPU"),
        (lambda x, y: y + 0 * y[y == y].sum(), "CUDA graph", "the model waits for the GPU"),
        (wrong_in_large_batches, "batch of 32", "features differs from the plain float32 model's"),
    ],
)
def test_a_candidate_that_fails_is_named_and_not_used(tmp_path, monkeypatch, twist, loser, reason):
    simulate(monkeypatch)
    prefer(monkeypatch, graph=True)
    network = Network(twist)
    store = extract(FRAMES, wrap_module(network, 16, capturable=True), tmp_path)
    (failed,) = [x for x in last_run(store)["tuning"] if "failure" in x]
    assert loser in failed["encoder"]
    assert loser not in last_run(store)["encoder"]
    assert f'"{failed["encoder"]}" encoder was not used: {reason}' in summary(store)
    expected = torch.cat([plain(network, frames) for frames in np.split(FRAMES, 5)])
    assert relative_error(store["features"][:], expected) < 1e-6


class WithNorm(nn.Module):
    def __init__(self, branches):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.Flatten())
        self.layers[1].running_var.uniform_(0.5, 2)
        self.branches = branches

    def forward(self, x):
        return self.layers(x) * (1.01 if self.branches and not torch.is_tensor(x) else 1)


@pytest.mark.parametrize(
    ("branches", "form"), [(False, "fused torch graph"), (True, "plain module")]
)
def test_batch_norms_are_folded_only_if_that_is_exact_in_float32(
    tmp_path, monkeypatch, branches, form
):
    simulate(monkeypatch)
    network = WithNorm(branches)
    store = extract(FRAMES, wrap_module(network, 16), tmp_path, precision="bf16", batch_size=8)
    assert last_run(store)["encoder"].startswith(form)
    assert 1e-4 < relative_error(store["features"][:], plain(network)) < 8e-3


def test_a_card_that_gives_wrong_values_leaves_the_store_as_it_was(tmp_path, monkeypatch):
    model = wrap_module(Network(lambda x, y: y * (1.001 if is_on_the_card() else 1)), 16)
    extract(FRAMES, model, tmp_path)
    before = snapshot(tmp_path)
    simulate(monkeypatch)
    with pytest.raises(PylatentError, match=r"cuda:0: .*differs .*devices='cpu'"):
        extract(FRAMES, model, tmp_path, overwrite=True)
    assert snapshot(tmp_path) == before


class Heavy(nn.Module):
    """17 MB of weights in 16 layers. A frame's activations take 1 MB."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 512, 16), nn.BatchNorm2d(512), nn.Flatten())
        self.layers = nn.ModuleList(nn.Linear(512, 512) for _ in range(15))

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = x + nn.functional.linear(x, layer.weight) / 4
        return x[..., None].repeat(1, 1, 512).mean(2)


HEAVY_BYTES = 4 * sum(weight.numel() for weight in Heavy().parameters())


@pytest.mark.parametrize(
    "message",
    [
        None,
        "FIND was unable to find an engine",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    ],
)
def test_running_out_of_memory_halves_the_batch_and_leaks_nothing(tmp_path, monkeypatch, message):
    errors = {"error": lambda: RuntimeError(message)} if message else {}
    network = Heavy()
    card = simulate(monkeypatch, HEAVY_BYTES + (7 << 20), **errors)
    gc.disable()
    try:
        store = extract(FRAMES, wrap_module(network, 16), tmp_path, batch_size=40)
        assert card.allocated == 0
    finally:
        gc.enable()
    assert (last_run(store)["batch_size_used"], last_run(store)["encoder"][:5]) == (5, "fused")
    assert relative_error(store["features"][:], plain(network)) < 1e-5


@pytest.mark.parametrize("room", [3 << 20, 0])
def test_memory_that_runs_out_during_the_run_halves_the_batch_too(tmp_path, monkeypatch, room):
    monkeypatch.setattr(plan, "UNIT_ROWS", 16)
    network, card, encode = Heavy(), simulate(monkeypatch), pipeline._encode

    def shrinking(encoder, batch):
        if batch.unit.number == 1:
            card.memory = HEAVY_BYTES + room
        return encode(encoder, batch)

    monkeypatch.setattr(pipeline, "_encode", shrinking)
    model = wrap_module(network, 16)
    if not room:
        with pytest.raises(PylatentError, match=r"cuda:0: stopped encoding \(CUDA out of memory"):
            extract(FRAMES, model, tmp_path, batch_size=8)
        monkeypatch.setattr(pipeline, "_encode", encode)
        card.memory = HEAVY_BYTES + (3 << 20)
    store = extract(FRAMES, model, tmp_path, batch_size=8)
    assert last_run(store)["batch_size_used"] == 2
    assert relative_error(store["features"][:], plain(network)) < 1e-5


def test_no_memory_for_one_frame_is_an_error_and_leaves_settings_alone(tmp_path, monkeypatch, vae):
    before = torch_settings()
    simulate(monkeypatch, memory=1000)
    with pytest.raises(PylatentError, match=r"even one frame \(CUDA out of memory"):
        extract(EXAMPLES / "rollouts", vae, tmp_path)
    assert torch_settings() == before


def test_a_large_model_in_bf16_needs_about_its_own_size_and_no_cpu_reference(tmp_path, monkeypatch):
    network, places = Heavy(), []
    network.first[1] = nn.Identity()
    model, expected = wrap_module(network, 16), plain(network)
    monkeypatch.setattr(reference, "_LARGE", 0)
    in_batches = reference._in_batches
    monkeypatch.setattr(
        reference, "_in_batches", lambda *call: places.append(is_on_the_card()) or in_batches(*call)
    )
    monkeypatch.setattr(model, "cpu_batch_pixels", 1, raising=False)
    card = simulate(monkeypatch)
    store = extract(FRAMES, model, tmp_path, precision="bf16", batch_size=2)
    assert card.peak < 1.2 * HEAVY_BYTES / 2
    assert places == [True]
    assert relative_error(store["features"][:], expected) < 2e-2


def test_a_module_that_runs_only_on_a_gpu_is_extracted_resumed_and_verified(tmp_path, monkeypatch):
    def needs_a_card(x, y):
        if is_refusing.is_set() and not is_on_the_card():
            raise NotImplementedError("No operator found for memory_efficient_attention_forward")
        return y

    is_refusing, network = threading.Event(), Network(lambda x, y: needs_a_card(x, y))
    model, expected = wrap_module(network, 16), plain(network)
    # Its weights would be on the GPU, where this check would run.
    monkeypatch.setattr("pylatent.extraction.api.check_copies_stand_alone", lambda model: None)
    is_refusing.set()
    (tmp_path / "in").mkdir()
    np.save(tmp_path / "in/a.npy", FRAMES[:30])
    with pytest.raises(PylatentError, match=r"fails in float32 on the CPU \(No op.*needs a GPU"):
        extract(tmp_path / "in", model, tmp_path / "out")
    simulate(monkeypatch)
    extract(tmp_path / "in", model, tmp_path / "out")
    np.save(tmp_path / "in/b.npy", FRAMES[30:])
    store = extract(tmp_path / "in", model, tmp_path / "out")
    assert relative_error(store["features"][:], expected) < 1e-6
    assert verify(store, model=model)[-1].startswith("Sample: 32 rows encoded again")


def overflows_if_bright(x, y):
    return y * (x.mean((1, 2, 3))[:, None] * 300) ** 2 / 1e4  # from a mean of 0.85


@pytest.mark.parametrize("bright", [[3, 17, 39], [0, 5, 10], list(range(40))])
def test_rows_that_overflow_in_fp16_are_encoded_again_and_counted(
    tmp_path, monkeypatch, caplog, bright
):
    frames, network = FRAMES.copy(), Network(overflows_if_bright)
    frames[bright] |= 0xE0
    simulate(monkeypatch)
    store = extract(frames, wrap_module(network, 16), tmp_path, precision="fp16", views="mirror")
    expected, dark = plain(network, frames), np.setdiff1d(range(40), bright)
    assert relative_error(store["features"][:][bright, 0], expected[bright]) < 1e-6
    if len(dark):
        assert 1e-5 < relative_error(store["features"][:][dark, 0], expected[dark]) < 1e-2
    assert last_run(store)["rows_redone_in_float32"] == len(bright)
    for text in summary(store), caplog.text:
        assert f"{len(bright)} rows overflowed in fp16" in text


@pytest.mark.parametrize(("precision", "is_exact"), [("fp16", True), ("bf16", False)])
def test_force_upcast_runs_fp16_as_float32(tmp_path, monkeypatch, precision, is_exact):
    simulate(monkeypatch)
    model = wrap_module(network := Network(), 16)
    model.force_upcast = True
    store = extract(FRAMES, model, tmp_path, precision=precision)
    assert (relative_error(store["features"][:], plain(network)) < 1e-6) == is_exact
    assert ("sets force_upcast" in summary(store)) == is_exact


def test_the_self_check_sees_several_photos_of_a_large_model(tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    for number, frame in enumerate(FRAMES[:8]):
        Image.fromarray(frame if number < 7 else frame | 0xE0).save(tmp_path / f"in/{number}.png")

    def wrong_if_bright(x, y):
        return y * (1 + is_on_the_card() * (x.mean((1, 2, 3))[:, None] > 0.9))

    model = wrap_module(Network(wrong_if_bright), 16)
    model.cpu_batch_pixels = 1
    simulate(monkeypatch)
    with pytest.raises(PylatentError, match="differs from the plain float32 model's"):
        extract(tmp_path / "in", model, tmp_path / "out", precision="bf16", batch_size=1)


@pytest.mark.parametrize(
    ("capability", "precision", "is_said"),
    [((8, 0), "fp32", True), ((7, 5), "fp32", False), ((9, 0), "bf16", False)],
)
def test_the_summary_mentions_bf16_where_the_card_has_it(
    tmp_path, monkeypatch, capability, precision, is_said
):
    simulate(monkeypatch, capability=capability)
    store = extract(FRAMES, wrap_module(Network(), 16), tmp_path, precision=precision)
    assert ("`precision='bf16'`" in summary(store)) == is_said


@pytest.mark.parametrize(
    ("slow", "advice"), [("_decode", "cpus-per-task"), ("write_unit", "Writing was the limit")]
)
def test_the_summary_says_what_kept_the_gpu_waiting(tmp_path, monkeypatch, slow, advice):
    stage = getattr(pipeline, slow)
    monkeypatch.setattr(pipeline, slow, lambda *call: time.sleep(0.5) or stage(*call))
    monkeypatch.setattr(run_record, "_SHORT_SECONDS", 0)
    monkeypatch.setattr(plan, "UNIT_ROWS", 10)
    simulate(monkeypatch)
    store = extract(FRAMES, wrap_module(Network(), 16), tmp_path, batch_size=10)
    assert 0 < last_run(store)["gpu_busy"] < 0.8
    assert advice in summary(store)


@pytest.mark.parametrize("factor", [1, 1.001])
def test_a_compiled_model_is_used_only_if_it_passes_the_self_check(tmp_path, monkeypatch, factor):
    used = []

    def compiler(function, dynamic):
        def compiled(frames):
            used.append(compiled)
            return {name: values * factor for name, values in function(frames).items()}

        return compiled

    monkeypatch.setattr(torch, "compile", compiler)
    simulate(monkeypatch)
    prefer(monkeypatch, graph=True)
    model = wrap_module(network := Network(), 16, capturable=True)
    store = extract(FRAMES, model, tmp_path, compile=True)
    assert len(set(used)) == 1
    assert last_run(store)["encoder"].endswith("torch.compile, CUDA graph") == (factor == 1)
    assert ('torch.compile" encoder was not used' in summary(store)) == (factor != 1)
    assert relative_error(store["features"][:], plain(network)) < 1e-6


def test_a_new_slot_does_not_upload_before_the_warm_up_has_run(tmp_path, monkeypatch):
    """The allocator may give a slot the very memory that the queued warm-up will write to."""
    create = ring.Slot.__init__

    def in_used_memory(slot, *arguments):
        torch.cuda.current_stream().queue.append(lambda: slot._frames._device.fill_(7))
        with monkeypatch.context() as patch:  # allocating launches nothing
            patch.setattr(Stream, "synchronize", lambda stream: None)
            create(slot, *arguments)

    def upload_first(slot, runner):
        with torch.cuda.stream(slot.stream):
            frames = slot._frames.on_device(slot._filled.shape).copy_(slot._filled)
        slot.stream.synchronize()
        with monkeypatch.context() as patch:
            patch.setattr(slot, "_filled", frames)
            enqueue(slot, runner)

    enqueue = ring.Slot.enqueue
    simulate(monkeypatch)
    monkeypatch.setattr(ring.Slot, "__init__", in_used_memory)
    monkeypatch.setattr(ring.Slot, "enqueue", upload_first)
    store = extract(FRAMES, wrap_module(network := Network(), 16), tmp_path, batch_size=8)
    assert last_run(store)["encoder_fallbacks"] == []
    assert relative_error(store["features"][:], plain(network)) < 1e-6


def test_one_image_with_tiny_latents_does_not_refuse_the_card(tmp_path, monkeypatch):
    frames = FRAMES[:16].copy()
    frames[0] = 0
    network = Network(lambda x, y: y * x.mean((1, 2, 3))[:, None] + 1e-7 * (1 + is_on_the_card()))
    simulate(monkeypatch)
    store = extract(frames, wrap_module(network, 16), tmp_path)
    assert last_run(store)["encoder_fallbacks"] == []
    assert relative_error(store["features"][:], plain(network, frames)) < 1e-5


def test_a_sample_that_gives_only_nan_does_not_let_a_wrong_card_pass(tmp_path, monkeypatch):
    frames = np.concatenate([np.zeros((128, 16, 16, 3), np.uint8), FRAMES])
    network = Network(lambda x, y: y / x.amax((1, 2, 3))[:, None] * (1 + is_on_the_card()))
    simulate(monkeypatch)
    with pytest.raises(PylatentError, match=r"differs from the plain float32 model's by 1\.0e"):
        extract(frames, wrap_module(network, 16), tmp_path, allow_skips=True)


@pytest.mark.parametrize("is_set_up", [False, True])
def test_a_fault_on_the_card_is_a_clear_error(tmp_path, monkeypatch, is_set_up):
    def fault(*arguments):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def break_the_card(*arguments):
        monkeypatch.setattr(Event, "synchronize", fault)
        monkeypatch.setattr(torch.cuda, "empty_cache", fault)
        monkeypatch.setattr(Stream, "synchronize", fault)
        return regroup(*arguments) if is_set_up else fault()

    regroup = pipeline.regroup
    simulate(monkeypatch)
    step = (pipeline, "regroup") if is_set_up else (runner.Runner, "timed")
    monkeypatch.setattr(*step, break_the_card)
    with pytest.raises(PylatentError, match=r"cuda:0: .*stopped .*illegal memory access"):
        extract(FRAMES, wrap_module(Network(), 16), tmp_path)


@pytest.mark.parametrize(
    "copy", [streamed, lambda x, to: converted(private_copy(x), to, torch.float32)]
)
def test_a_tensor_that_a_module_has_cached_follows_it_to_the_device(copy):
    class Caching(Network):
        def forward(self, x):
            self.table = vars(self).get("table", torch.ones(16, device=x.device))
            return super().forward(x) + self.table

    network, meta = Caching(), torch.device("meta")
    plain(network)
    assert copy(network, meta)(torch.zeros(2, 3, 16, 16, device=meta)).shape == (2, 16)
    assert (network.table.is_cpu, network.convolution.weight.is_cpu) == (True, True)
