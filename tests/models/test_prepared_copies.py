"""The fast forms of a model: right for any module, and never stale."""

import copy
import gc
import pickle
import re
import weakref

import cloudpickle
import numpy as np
import pytest
import torch
from helpers import random_images, relative_error
from torch import nn

from pylatent import PylatentError, extract
from pylatent.models import FCN5, BurgessVAE, WorldModelsVAE, wrap_module
from pylatent.models.inference import cache
from pylatent.models.inference.prepare import prepare_for_cpu, prepare_network

FRAMES = random_images(3, 64, 64, 3)


def in_float64(model, frames):
    spec = model.input
    x = (torch.tensor(frames).permute(0, 3, 1, 2).double() / 255 - spec.mean) / spec.std
    with torch.no_grad():
        return copy.deepcopy(model).double().eval()(x.contiguous())


def assert_right(latents, model, frames=FRAMES):
    expected = in_float64(model, frames)
    assert list(latents) == list(expected)
    for name, values in latents.items():
        assert relative_error(values, expected[name]) < 2e-5


def first_convolution(model):
    return next(layer for layer in model.modules() if isinstance(layer, nn.Conv2d))


def optimiser_step(model):
    sum(
        x.square().sum() + x[0].flatten()[0] for x in model(torch.ones(1, 3, 64, 64)).values()
    ).backward()
    torch.optim.Adam(model.parameters(), 0.01).step()


def replace_layer(model):
    name = next(name for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d))
    layer = copy.deepcopy(first_convolution(model))
    layer.reset_parameters()
    model.set_submodule(name, layer)


def edit_shared_memory(model):
    first_convolution(model.share_memory()).weight.data[0].neg_()


def transpose_weight(model):
    weight = first_convolution(model).weight
    weight.data = weight.data.transpose(2, 3)


CHANGES = {
    "optimiser": optimiser_step,
    "state": lambda model: model.load_state_dict(type(model)().state_dict()),
    "to": lambda model: model.bfloat16().float(),
    "layer": replace_layer,
    "option": lambda model: setattr(first_convolution(model), "padding_mode", "reflect"),
    "data": lambda model: first_convolution(model).weight.data[0, 0, 1, 1].add_(1),
    "shared": edit_shared_memory,
    "strides": transpose_weight,
    "hook": lambda model: first_convolution(model).register_forward_hook(lambda _, x, y: -y),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", [BurgessVAE, FCN5])
def test_encode_follows_every_change(kind, change):
    torch.manual_seed(0)
    model = kind().fitted(64)
    before = model.encode(FRAMES)
    CHANGES[change](model)
    after = model.encode(FRAMES)
    assert_right(after, model)
    assert any(relative_error(before[name], after[name]) > 5e-5 for name in after)


def test_a_store_tells_a_changed_built_in_model_from_the_one_of_its_weights(tmp_path):
    class Squared(FCN5):
        def unnormalized(self, x):
            return super().unnormalized(x).square()

    stock = FCN5().fitted(32)
    models = [stock, Squared().fitted(32), *(copy.deepcopy(stock) for _ in range(4))]
    models[1].load_state_dict(stock.state_dict())
    models[2].conv1[2], models[3].conv1[2], models[4].conv1[1].eps = nn.Tanh(), nn.GELU(), 0.1
    CHANGES["hook"](models[5])
    extract(FRAMES, stock, tmp_path)
    extract(FRAMES, cloudpickle.loads(cloudpickle.dumps(stock)).freeze(), tmp_path)
    for model in models[1:]:
        with pytest.raises(PylatentError, match="another model of the same weights"):
            extract(FRAMES, model, tmp_path)


def test_encode_follows_an_old_numpy_view_and_the_models_own_options():
    model = FCN5().fitted(64)
    view = model.skip[1].bias.detach().numpy()
    model.encode(FRAMES)
    view[3] = 5
    assert_right(model.encode(FRAMES), model)
    model.group_norm = False
    assert model.encode(FRAMES)["features"].min() >= 0


def test_the_copy_is_made_once_stays_behind_and_dies_with_its_model(monkeypatch):
    made = []
    monkeypatch.setattr(cache, "prepare_for_cpu", lambda *x: made.append(1) or prepare_for_cpu(*x))
    model = WorldModelsVAE()
    size = len(pickle.dumps(model))
    first, second = model.encode(FRAMES)["mu"], model.encode(FRAMES)["mu"]
    assert len(made) == 1
    assert first.data_ptr() != second.data_ptr()
    assert len(pickle.dumps(model)) < size + 1000
    for twin in copy.deepcopy(model), cloudpickle.loads(cloudpickle.dumps(model)):
        twin.mu.bias.data += 1
        assert relative_error(twin.encode(FRAMES)["mu"], first + 1) < 1e-6
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("threads", [1, 2])
def test_batches_come_back_in_order_and_the_thread_count_is_kept(set_threads, threads):
    set_threads(threads)
    model, frames = FCN5().fitted(32), random_images(11, 32, 32, 3)
    assert_right(model.encode(frames, batch_size=2), model, frames)
    assert torch.get_num_threads() == threads


def test_floats_reach_the_same_latents_as_bytes():
    model = BurgessVAE()
    assert_right(model.encode(FRAMES / np.float32(255), max_value=1), model)


def test_fitted_shares_the_weights_and_refuses_what_the_network_cannot_take(vae):
    swapped = vae.fitted(64, "crop", "bgr")
    assert (vae.input.fit, vae.input.channel_order) == ("squash", "rgb")
    assert next(swapped.parameters()) is next(vae.parameters())
    wide = random_images(2, 64, 100, 3)
    assert_right(swapped.encode(wide), vae, wide[:, :, 18:82, ::-1].copy())
    assert FCN5().fitted("84x128").encode(wide)["features"].shape == (2, 8, 6, 8)
    for model, size in (vae, 128), (FCN5(), 8), (FCN5(), "large"), (FCN5(), (1, 2, 3)):
        with pytest.raises(PylatentError, match=r"^`size="):
            model.fitted(size)


class Network(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run = run
        self.a, self.b = nn.Conv2d(3, 16, 3, 2, 1), nn.Conv2d(16, 16, 3, 1, 1)
        self.norm, self.drop = nn.BatchNorm2d(16), nn.Dropout()
        self.gain = nn.Parameter(torch.randn(16, 1, 1))
        self.norm.running_mean.normal_()

    def forward(self, x):
        return self.run(self, self.a(x))


def kept_view(net, x):
    view = x[:, :4]
    return (net.b(net.b(x)) + x).relu(), view


def summed_in_place(net, x):
    other = x
    x += net.b(x)
    return other


FORWARDS = {
    "residual": lambda net, x: (net.norm(net.b(net.b(x).relu())) + x).relu(),
    "shortcut used later": lambda net, x: (net.b(net.b(x)) + x) * x,
    "view of the shortcut": kept_view,
    "sum in place": summed_in_place,
    "broadcast shortcut": lambda net, x: (net.b(x) + net.gain).relu(),
    "shared layer": lambda net, x: net.norm(net.b(x)) * net.b(x),
    "both sides of a norm": lambda net, x: (x, net.drop(net.norm(x))),
    "branch on values": lambda net, x: net.norm(x) if x.sum() > -1e9 else x,
    "branch on type": lambda net, x: net.norm(x) if isinstance(x, torch.Tensor) else x,
    "view": lambda net, x: net.b(x).view(x.size(0), -1),
    "view after a branch": lambda net, x: x.view(len(x), -1),
    "reads a weight": lambda net, x: net.b(x) * net.b.weight.sum(),
}


@pytest.mark.parametrize("forward", FORWARDS)
def test_any_forward_survives_being_made_fast(forward):
    torch.manual_seed(0)
    module = Network(FORWARDS[forward])
    model, before = wrap_module(module, 64), copy.deepcopy(module.state_dict())
    assert_right(prepare_for_cpu(model).run(FRAMES, 255), model)
    assert_right(model.encode(FRAMES), model)
    assert all(layer.training for layer in module.modules())
    assert all(weight.requires_grad for weight in module.parameters())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_a_residual_block_becomes_three_calls():
    model = wrap_module(Network(FORWARDS["residual"]), 64)
    layers = list(prepare_network(model, torch.float32).run.children())
    assert [(layer.relu, layer.overwrites_shortcut) for layer in layers] == [
        (False, False),
        (True, False),
        (True, True),
    ]


def test_a_network_that_fuses_has_no_fallbacks():
    assert prepare_for_cpu(FCN5().fitted(32))[1:] == ("fused torch graph", ())


@pytest.mark.parametrize(
    ("forward", "name", "causes"),
    [
        ("branch on values", "torch layer by layer", ["control flow"]),
        ("branch on type", "torch layer by layer", ["latents differ from the module's"]),
        ("view after a branch", "plain module", ["len", "view size is not compatible"]),
    ],
)
def test_each_faster_form_that_failed_is_named_with_its_cause(forward, name, causes):
    prepared = prepare_for_cpu(wrap_module(Network(FORWARDS[forward]), 64))
    assert prepared.name == name
    *forms, serial = prepared.fallbacks
    assert serial.startswith("Batches run one at a time")
    for sentence, form, cause in zip(forms, ["fused", "layer by"], causes, strict=False):
        assert re.fullmatch(f"The .*{form}.* was not used: .*{cause}.*\\.", sentence)
    assert len(forms) == len(causes)


def test_a_hook_leaves_the_plain_module_and_says_so():
    model = BurgessVAE()
    CHANGES["hook"](model)
    prepared = prepare_for_cpu(model)
    assert prepared.name == "plain module"
    assert prepared.fallbacks[0].startswith("The native encoder was not used")
    assert "forward hook" in prepared.fallbacks[1]


def test_encode_logs_a_fallback_once(caplog):
    model = BurgessVAE()
    with caplog.at_level("INFO", "pylatent"):
        for _ in range(2):
            model.encode(FRAMES / np.float32(255), max_value=1)
    (message,) = caplog.messages
    assert "The native encoder was not used: it takes uint8" in message
