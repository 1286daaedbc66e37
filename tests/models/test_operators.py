"""The native operators, and graphs that fuse them, against torch in float64."""

import copy
import gc
import weakref

import numpy as np
import pytest
import timm
import torch
from helpers import random_images, relative_error
from torch import nn

from pylatent import _cpu, load_model
from pylatent.models import FCN5, TaskonomyEncoder, wrap_module
from pylatent.models.inference.native import INSTRUCTION_SETS
from pylatent.models.inference.operators import functions, memory
from pylatent.models.inference.operators.convolution import Convolution, Linear, _Kernel
from pylatent.models.inference.operators.fusion import takes_bytes
from pylatent.models.inference.operators.group_norm import GroupNorm
from pylatent.models.inference.operators.pooling import MaxPool
from pylatent.models.inference.operators.values import Activation, Operator
from pylatent.models.inference.prepare import FUSED, prepare_for_cpu, prepare_network

pytestmark = pytest.mark.skipif(not INSTRUCTION_SETS, reason="needs AVX2, AVX-512 or NEON")
FRAMES = random_images(3, 30, 44, 3)


@pytest.fixture(params=range(len(INSTRUCTION_SETS)), ids=INSTRUCTION_SETS, autouse=True)
def instruction_set(request, monkeypatch):
    monkeypatch.setattr(Operator, "instruction_set", request.param)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def in_float64(layer, x):
    return copy.deepcopy(layer).double().eval()(x.double().contiguous())


def images(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("size", [(1, 1, 1), (5, 7, 7), (2, 13, 18), (1, 50, 47), (1, 3, 600)])
@pytest.mark.parametrize(
    "layer",
    [
        (32, 48, 3, 1, 1),
        (64, 17, 3, 2, 1),
        (15, 32, 3, 1, 1),
        (16, 16, 3, 1, 2, 2),
        (3, 64, 7, 2, 3),
        (1, 8, (1, 5), (3, 2), (0, 4)),
        (600, 96, 1, 2),
    ],
)
def test_a_convolution_of_any_size_equals_torchs(layer, size):
    layer = nn.Conv2d(*layer)
    x = torch.randn(size[0], layer.in_channels, *size[1:])
    native, expected = Convolution(layer), in_float64(layer, x)
    assert relative_error(native(x), expected) < 2e-6
    native.relu, shortcut = True, torch.randn(expected.shape)
    assert relative_error(native(x, shortcut), (expected + shortcut).relu()) < 2e-6


def test_what_the_kernel_does_not_take_is_torchs_to_run_or_refuse():
    layer = nn.Conv2d(16, 16, 3)
    native, x = Convolution(layer), torch.randn(16, 5, 5)
    assert native(x).equal(layer(x))
    assert native(torch.empty(0, 16, 5, 5)).shape == (0, 16, 3, 3)
    for wrong in images(1, 15, 5, 5), images(1, 16, 2, 5), images(1, 16, 5, 5).double():
        with pytest.raises(RuntimeError):
            native(wrong)


@pytest.mark.parametrize("shape", [(40,), (7, 40), (2, 3, 197, 40)])
@pytest.mark.parametrize("outputs", [1, 48])
def test_a_linear_layer_equals_torchs(shape, outputs):
    layer, x = nn.Linear(40, outputs, bias=outputs > 1), torch.randn(*shape, 2)[..., 0]
    assert relative_error(Linear(layer)(x), in_float64(layer, x)) < 1e-6


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize(
    "window", [(3, 2, 1), (3, 2, 0), (1, 2, 0), (2, 3, 1), ((2, 4), 1, (1, 0))]
)
def test_a_max_pool_equals_torchs_with_its_nans(window, ceil_mode):
    layer = nn.MaxPool2d(*window, ceil_mode=ceil_mode)
    for side in range(4, 10):
        x = images(2, 16, side, side + 1)
        x[0, 3, 2, 2], x[1, 5] = torch.nan, -torch.inf
        torch.testing.assert_close(MaxPool(layer)(x), layer(x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("channels", [12, 48])
def test_group_norm_keeps_its_digits_on_a_flat_image_with_a_large_mean(channels):
    layer = nn.GroupNorm(4, channels)
    layer.weight.normal_(), layer.bias.normal_()
    x = 100 + images(2, channels, 96, 65)
    for shaped in x, x.flatten(2):
        assert relative_error(GroupNorm(layer)(shaped), in_float64(layer, shaped)) < 2e-5


def test_silu_is_right_to_a_few_bits_at_any_magnitude():
    layer = nn.GroupNorm(1, 4096)
    layer.weight.zero_()
    layer.bias[:] = torch.cat(
        [torch.linspace(-20, 20, 4090), torch.tensor([80, 200, 1e30]).repeat(2)]
    )
    layer.bias[-3:] *= -1
    native = GroupNorm(layer)
    native.activation = Activation.SILU
    found, expected = native(images(1, 4096, 2, 2))[0, :, 0, 0], nn.SiLU()(layer.bias.double())
    torch.testing.assert_close(found.double(), expected, rtol=2e-6, atol=2e-8)


@pytest.mark.parametrize("size", [1, 3])
def test_a_nan_reaches_the_output_through_a_relu(size):
    native, x = Convolution(nn.Conv2d(16, 16, size, padding=size // 2)), images(2, 16, 8, 8)
    native.relu, x[0, 0, 4, 4] = True, torch.nan
    y = native(x)
    assert (y[0, :, 4, 4].isnan().all(), y[1].isfinite().all()) == (True, True)


class Network(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.first = run, nn.Conv2d(3, 32, 3, padding=1)
        self.a, self.b = (nn.Conv2d(32, 32, 3, padding=1) for _ in range(2))
        self.half_, self.pad = nn.Conv2d(32, 16, 3, 2), nn.ZeroPad2d((0, 1, 0, 1))
        self.norm, self.silu, self.drop = nn.GroupNorm(4, 32), nn.SiLU(), nn.Dropout()
        self.norm.weight.normal_(), self.norm.bias.normal_()

    def block(self, x):
        y = self.a(self.silu(self.norm(x)))
        return (x + self.b(self.drop(self.silu(self.norm(y))))) / 1.0

    def forward(self, x):
        return self.run(self, self.first(x))


def changed_after_the_norm(net, x):
    normalised = net.norm(x)
    x.mul_(2)
    return net.a(normalised), x


def changed_before_the_norm(net, x):
    x[:, :4].mul_(3)
    return net.a(net.norm(x))


def norm_read_after_the_sum(net, x):
    normalised = net.norm(x)
    return net.b(net.a(normalised)) + x, net.a(normalised)


FORWARDS = {
    "diffusion": lambda net, x: net.half_(net.pad(net.block(net.block(x)))),
    "norm of the shortcut": lambda net, x: net.a(net.norm(x)) + x,
    "norm as the shortcut": lambda net, x: net.a(y := net.norm(x)) + y,
    "norm used twice": lambda net, x: (net.a(y := net.norm(x).relu()), y),
    "sum with a factor": lambda net, x: torch.add(net.b(net.a(x)), x, alpha=2) / 2,
    "sum with itself": lambda net, x: (y := net.a(x)) + y,
    "sum with a number": lambda net, x: (net.a(x) + 1).relu(),
    "padding used twice": lambda net, x: (net.half_(y := net.pad(x)), y),
    "changed after the norm": changed_after_the_norm,
    "changed before the norm": changed_before_the_norm,
    "norm read after the sum": norm_read_after_the_sum,
}


def assert_fused_rightly(model, frames, tolerance=5e-6):
    prepared, spec = prepare_for_cpu(model), model.input
    assert prepared[1:] == (FUSED, ())
    x = (torch.tensor(frames) / 255 - spec.mean) / spec.std
    expected = in_float64(model, x.permute(0, 3, 1, 2))
    for given, max_value in (frames, 255), (frames / np.float32(255), 1):
        for name, values in prepared.run(given, max_value).items():
            assert relative_error(values, expected[name]) < tolerance


@pytest.mark.parametrize("forward", FORWARDS)
def test_fusing_changes_no_result(forward):
    assert_fused_rightly(
        wrap_module(Network(FORWARDS[forward]), (30, 44), mean=0.4, std=0.3), FRAMES
    )


def test_a_diffusion_network_becomes_convolutions_that_do_all_the_rest():
    model = wrap_module(Network(FORWARDS["diffusion"]), (30, 44))
    network = prepare_network(model, torch.float32).run
    layers = [network.get_submodule(x.target) for x in network.graph.nodes if x.op == "call_module"]
    convolutions = [x for x in layers if isinstance(x, Convolution)]
    assert takes_bytes(network)
    assert [x.is_deferred for x in layers if x not in convolutions] == [True] * 4
    assert [x.gives_moments for x in convolutions] == [True] * 4 + [False] * 2
    assert [x.overwrites_shortcut for x in convolutions] == [False, False, True, False, True, False]


MODELS = {
    "FCN5": lambda: FCN5(residual=True).fitted((72, 100)),
    "Taskonomy": lambda: TaskonomyEncoder().fitted(64),
    "ResNet": lambda: wrap_module(timm.create_model("resnet10t", zero_init_last=False), 64),
}


@pytest.mark.parametrize("name", MODELS)
def test_an_images_bits_depend_on_neither_its_batch_nor_the_threads(name, set_threads):
    model = MODELS[name]()
    frames, encode = random_images(3, *model.input.shape), prepare_for_cpu(model).run
    set_threads(1)
    together = encode(frames, 255)["features"]
    x = (torch.tensor(frames) / 255 - model.input.mean) / model.input.std
    assert relative_error(together, in_float64(model, x.permute(0, 3, 1, 2))["features"]) < 1e-5
    for threads in 1, 3:
        set_threads(threads)
        assert encode(frames[2:], 255)["features"].equal(together[2:])


@pytest.mark.parametrize("name", ["test_efficientnet", "test_efficientnet_gn"])
def test_timms_norms_with_an_activation_are_split_and_fused(tmp_path, name):
    network = timm.create_model(name)
    for norm in (x for x in network.modules() if isinstance(x, nn.BatchNorm2d | nn.GroupNorm)):
        norm.weight.uniform_(0.5, 2), norm.bias.normal_()
    timm.models.save_for_hf(network, tmp_path, safe_serialization=True)
    model = load_model(f"timm:{tmp_path}")
    x = images(2, 3, 64, 64)
    fused = prepare_network(model, torch.float32).run
    assert "batch_norm" not in fused.code
    assert "group_norm" not in fused.code
    assert relative_error(fused(x)["features"], in_float64(model, x)["features"]) < 5e-6


@pytest.mark.parametrize("fields", ["features", "features,patches"])
@pytest.mark.parametrize("name", ["test_vit", "test_vit2", "test_vit3"])
def test_a_vit_gives_the_same_latents_with_any_pooling(tmp_path, name, fields):
    timm.models.save_for_hf(timm.create_model(name), tmp_path, safe_serialization=True)
    model = load_model(f"timm:{tmp_path}", fields=fields)
    x = images(2, 3, *model.input.shape[:2])
    expected = in_float64(model, x)
    for field, values in prepare_network(model, torch.float32).run(x).items():
        assert relative_error(values, expected[field]) < 5e-6


@pytest.mark.parametrize(("queries", "keys", "width"), [(1, 1, 16), (197, 197, 64), (5, 600, 80)])
@pytest.mark.parametrize("scale", [None, -0.3, 2])
def test_attention_equals_torchs(queries, keys, width, scale):
    query = torch.randn(2, queries, 3, width).transpose(1, 2)
    key, value = torch.randn(2, 2, 1, keys, width).expand(-1, -1, 3, -1, -1)
    exact = (x.double() for x in (query, key, value))
    expected = nn.functional.scaled_dot_product_attention(*exact, scale=scale)
    assert relative_error(functions.attention(query, key, value, scale=scale), expected) < 5e-6
    for row in 0, -1:
        (broken := key.clone())[0, 1, row, 3] = torch.nan
        is_nan = functions.attention(query, broken, value, scale=scale).isnan()
        assert (is_nan[0, 1].all(), is_nan.sum()) == (True, queries * width)


def test_gelu_is_within_a_rounding_at_any_magnitude():
    x = torch.cat([torch.linspace(-9, 9, 16_000), 10.0 ** torch.arange(-20, 12)])
    x = torch.cat([x, -x])
    torch.testing.assert_close(
        functions.gelu(x).double(), nn.GELU()(x.double()), rtol=2e-7, atol=2e-7
    )
    assert functions.gelu(torch.full((16,), torch.nan)).isnan().all()


def test_other_forms_of_attention_and_gelu_stay_with_torch():
    attend, gelu = nn.functional.scaled_dot_product_attention, nn.functional.gelu
    x, mask = torch.randn(2, 5, 4, 16).transpose(1, 2), torch.randn(5, 5)

    def results():
        with torch.autocast("cpu"):
            lower = attend(x, x, x)
        with torch.enable_grad():
            leaf = x.contiguous().requires_grad_()
            (gradient,) = torch.autograd.grad((leaf + gelu(leaf)).sum(), leaf)
        return [
            *(lower, gradient, attend(x.contiguous(), x, x).view(2, 20, 16)),
            *(attend(x, x, x, mask), attend(x, x, x, is_causal=True), attend(x[0], x[0], x[0])),
            *(attend(x, x[:, :2], x[:, :2], enable_gqa=True), attend(x, x[:1], x[:1])),
            *(attend(x, x, x[..., :8]), attend(*[x[..., :8]] * 3), attend(*[x.double()] * 3)),
            *(gelu(x.contiguous(), approximate="tanh"), gelu(x), gelu(mask), gelu(x[0, 0, 0, 0])),
        ]

    with functions.NativeFunctions():
        found = results()
    torch.testing.assert_close(found, results(), rtol=0, atol=0)


def test_a_transformer_gets_native_attention_and_gelu(tmp_path, monkeypatch):
    timm.models.save_for_hf(timm.create_model("test_vit"), tmp_path, safe_serialization=True)
    model, calls = load_model(f"timm:{tmp_path}"), []
    frames, encode = random_images(2, *model.input.shape), prepare_for_cpu(model).run
    for name in "attend", "gelu":
        real = getattr(_cpu, name)
        monkeypatch.setattr(_cpu, name, lambda *all, n=name, f=real: (calls.append(n), f(*all)))
    x = (torch.tensor(frames).permute(0, 3, 1, 2) / 255 - 0.5) / 0.5
    assert relative_error(encode(frames, 255)["features"], in_float64(model, x)["features"]) < 5e-6
    assert calls == ["attend", "gelu"] * 6


def test_torchs_own_attention_layers_keep_their_path():
    layer = nn.TransformerEncoderLayer(16, 1, 16, batch_first=True)
    assert functions.suits_native_functions(nn.Sequential(nn.LayerNorm(16)))
    assert not functions.suits_native_functions(nn.Sequential(layer))


def test_memory_is_used_again_only_when_its_last_view_has_gone(monkeypatch):
    monkeypatch.setattr(memory._pool, "blocks", [])
    first = memory.new_images(2, 16, 8, 8)
    address, view = first.data_ptr(), first[1, 3]
    del first
    assert memory.new_images(2, 16, 8, 8).data_ptr() != address
    del view
    assert memory.new_rows(100).data_ptr() == address
    for rows in range(3000, 3100):  # as buckets bring
        memory.new_rows(rows)
    assert len(memory._pool.blocks) == 2


def test_a_window_may_be_given_by_one_number_of_any_type():
    layers = nn.Conv2d(3, 16, 3, padding=(2,)), nn.MaxPool2d(np.int64(2))
    layers[0].stride = layers[0].dilation = 2
    assert_fused_rightly(wrap_module(nn.Sequential(*layers), (30, 44)), FRAMES)


def fitted_to_the_input(net, x):
    if x.shape[-1] % 2:
        net.a.padding = 0, 0
    return net.a(x)


def weighted_for_the_input(net, x):
    if x.shape[-1] % 2:
        net.a.weight.abs_()
    return net.a(x)


@pytest.mark.parametrize("forward", [fitted_to_the_input, weighted_for_the_input])
def test_a_layer_that_the_forward_changes_is_followed(forward):
    model, frames = wrap_module(Network(forward), (30, 44)), random_images(1, 9, 9, 3)
    expected = in_float64(model, torch.tensor(frames).permute(0, 3, 1, 2) / 255)["features"]
    found = prepare_for_cpu(model).run(frames, 255)["features"]
    assert found.shape == expected.shape
    assert relative_error(found, expected) < 5e-6


@pytest.mark.parametrize("forward", [FORWARDS["diffusion"], fitted_to_the_input])
def test_packed_weights_go_with_their_encoder_without_a_collection(forward, monkeypatch):
    kernels, build = weakref.WeakSet(), _Kernel.__init__
    monkeypatch.setattr(_Kernel, "__init__", lambda *all: (kernels.add(all[0]), build(*all))[1])
    gc.disable()
    try:
        prepared = prepare_for_cpu(wrap_module(Network(forward), (30, 44)))
        assert kernels
        del prepared
        assert not kernels
    finally:
        gc.enable()
