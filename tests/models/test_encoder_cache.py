"""When `encode` may use its optimised copy, and how it calls it."""

import numpy as np
import pytest
import torch
from helpers import EXAMPLES, random_images, relative_error
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from pylatent import _cpu, load_model
from pylatent.models import FCN5, BurgessVAE
from pylatent.models.inference import cache

FRAMES = random_images(3, 64, 64, 3)
every_kind = pytest.mark.parametrize("kind", [BurgessVAE, FCN5])


def values(latents):
    return next(iter(latents.values()))


@every_kind
@pytest.mark.parametrize("register", ["forward_hook", "forward_pre_hook"])
def test_a_global_hook_added_later_sees_the_models_own_layers(kind, register):
    model, seen = kind().fitted(64).eval(), []
    before = values(model.encode(FRAMES))
    with getattr(nn.modules.module, f"register_module_{register}")(lambda *x: seen.append(x[0])):
        assert relative_error(values(model.encode(FRAMES)), before) < 1e-5
    assert next(layer for layer in model.modules() if isinstance(layer, nn.Conv2d)) in seen
    assert torch.equal(values(model.encode(FRAMES)), before)


def test_a_dispatch_mode_sees_the_convolutions():
    model = BurgessVAE()
    model.encode(FRAMES)
    with FlopCounterMode(display=False) as counter:
        model.encode(torch.tensor(FRAMES))
    assert counter.get_total_flops() > 2 * 7e6 * len(FRAMES)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", ["jit", "export"])
def test_a_trace_of_encode_follows_its_input(trace):
    model, frames = BurgessVAE().freeze(), torch.tensor(FRAMES)
    expected = model.encode(255 - frames)["mu"]

    class Agent(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, images):
            return self.model.encode(images)["mu"]

    if trace == "jit":
        traced = torch.jit.trace(Agent(), frames)
    else:
        traced = torch.export.export(Agent(), (frames,)).module()
    assert relative_error(traced(255 - frames), expected) < 1e-5


def test_a_layer_whose_class_was_swapped_is_noticed():
    class Negated(nn.Linear):
        def forward(self, x):
            return -super().forward(x)

    model = BurgessVAE()
    before = model.encode(FRAMES)["mu"]
    model.encoder["mu_logvar_gen"].__class__ = Negated
    assert relative_error(model.encode(FRAMES)["mu"], -before) < 1e-5


def test_many_native_steps_come_back_in_order(monkeypatch, set_threads):
    set_threads(2)
    model, frames = BurgessVAE(), random_images(9, 64, 64, 3)
    whole = model.encode(frames)["mu"]
    monkeypatch.setattr(cache, "_NATIVE_FRAMES_PER_CORE", 2)
    assert torch.equal(model.encode(frames)["mu"], whole)
    assert relative_error(model.encode(frames / np.float32(255), max_value=1)["mu"], whole) < 1e-5


def test_members_are_compared_by_identity_order_and_count():
    a, b = [], []
    assert _cpu.yield_same([[a], {0: b}.values()], [a, b])
    for other in [b, a], [a], [a, b, b], [a, []]:
        assert not _cpu.yield_same([[a], {0: b}.values()], other)


@pytest.mark.parametrize("rows", [0, slice(1)])
def test_one_frame_follows_edits_hooks_and_options_as_a_batch_does(rows):
    model, frames = load_model(EXAMPLES / "vae"), random_images(2, 64, 64, 3)

    def check(model, max_value=255):
        x = torch.tensor(model.input.fitting.apply(frames).copy())
        expected = model(x.permute(0, 3, 1, 2) / max_value)["mu"][rows]
        for _ in range(2):  # the second call finds an encoder
            found = model.encode(frames[rows], max_value=max_value)["mu"]
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)

    check(model)
    check(model, max_value=510)
    check(model.fitted(channel_order="bgr"))
    next(model.parameters()).data.mul_(2)
    check(model)
    with nn.modules.module.register_module_forward_hook(
        lambda layer, _, y: y * 2 if type(layer) is nn.Conv2d else y
    ):
        check(model)


@pytest.mark.skipif(not _cpu.encoder_sets(), reason="this CPU has no native encoder")
def test_one_frame_skips_the_general_path_once_there_is_an_encoder(monkeypatch):
    model = load_model(EXAMPLES / "vae")
    expected = model.encode(FRAMES)["mu"][1]
    monkeypatch.delattr(cache, "_in_batches")
    assert torch.equal(model.encode(FRAMES[1])["mu"], expected)
