"""A network that runs from a record of its calls gives the bits that its own code gives."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
from helpers import random_images, relative_error
from torch import nn

from pylatent import load_model
from pylatent.models import wrap_module
from pylatent.models.inference.native import INSTRUCTION_SETS
from pylatent.models.inference.operators import replay
from pylatent.models.inference.operators.functions import NativeFunctions
from pylatent.models.inference.operators.layers import replace_layers
from pylatent.models.inference.operators.replay import Replaying

pytestmark = pytest.mark.skipif(not INSTRUCTION_SETS, reason="needs AVX2, AVX-512 or NEON")


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Network(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.runs = function, 0
        self.linear, self.offset = nn.Linear(16, 16), nn.Parameter(torch.randn(16))
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        self.runs += 1
        return {"features": self.function(self, x)}


def prepared(function):
    torch.manual_seed(0)
    network = Network(function).requires_grad_(False)
    replace_layers(network)
    return network


def runs_on_changing_input(function):
    """Compare with the network's own code, and return how often the replaying one ran it."""
    network, twin = prepared(function), prepared(function)
    replaying = Replaying(network)
    for seed, (rows, mean) in enumerate([(3, 1), (3, -1), (5, 1), (3, 0), (5, -1)]):
        x = (torch.randn(rows, 16) + mean).round(decimals=1)
        torch.manual_seed(seed)
        found = replaying(x.clone())
        torch.manual_seed(seed)
        with NativeFunctions():
            torch.testing.assert_close(found, twin(x), rtol=0, atol=0)
    return network.runs


def unseen(x):
    with torch._C.DisableTorchFunction():  # as TorchScript and extensions run
        return x * 2


def written_into_a_constant(net, x):
    y = torch.zeros(x.shape)
    y[1:] = x[1:]
    return y


def constant_changed_after_use(net, x):
    y = x + (step := torch.ones(16))
    return y + step.mul_(2)


def list_changed_after_use(net, x):
    y = x.roll(shifts := [1, 1], (0, 1))
    shifts[0] = -1
    return y + x.roll(shifts, (0, 1))


def constant_changed_through_numpy(net, x):
    y = x + (step := torch.ones(16))
    step.numpy()[0] = 2
    return y + step


def buffer_changed_for_one_shape(net, x):
    if len(x) == 5:
        net.scale += 1
    return x * (net.scale + 1)


def in_lower_precision(net, x):
    with torch.autocast("cpu"):
        return x @ x.mT


RECORDED = {
    "layers and weights": lambda net, x: x + nn.functional.gelu(net.linear(x + net.offset)),
    "a branch on the shape": lambda net, x: x.sin() if len(x) > 3 else x.cos(),
    "constants of the shape": lambda net, x: x * torch.arange(x.shape[0])[:, None].exp(),
    "a layer on a constant": lambda net, x: x + net.linear(net.offset * 2),
    "a branch on a weight": lambda net, x: x + 1 if net.offset.sum() > 0 else x - 1,
    "lists and keywords": lambda net, x: torch.cat(tensors=[*x.chunk(2), net.offset[None], x]),
    "calls that do nothing": lambda net, x: nn.functional.dropout(x.float(), 0.5, False) * 2,
    "a result that is used again": lambda net, x: [y := net.linear(x), net.linear(y + 1)][0],
    "a list that changes": list_changed_after_use,
    "the input itself": lambda net, x: x,
}
NOT_RECORDED = {
    "a branch on the values": lambda net, x: x + 1 if x.mean() > 0 else x - 1,
    "a number from the values": lambda net, x: x * x.max().item(),
    "NumPy": lambda net, x: torch.from_numpy(x.numpy() * 2),
    "a mask": lambda net, x: x * len(x[x > 0]),
    "distinct values": lambda net, x: x * len(x.unique()),
    "an unseen result": lambda net, x: unseen(x),
    "an unseen operand": lambda net, x: x + unseen(x),
    "noise": lambda net, x: x + torch.randn(16),
    "an activation in place": lambda net, x: nn.functional.relu(x, inplace=True) + 1,
    "a sum into a constant": lambda net, x: torch.ones(x.shape).add_(x),
    "a write into a constant": written_into_a_constant,
    "a constant that changes": constant_changed_after_use,
    "a constant that NumPy changes": constant_changed_through_numpy,
    "autocast": in_lower_precision,
}


@pytest.mark.parametrize("function", RECORDED.values(), ids=RECORDED)
def test_the_forward_runs_once_for_each_shape(function):
    assert runs_on_changing_input(function) == 2


@pytest.mark.parametrize("function", NOT_RECORDED.values(), ids=NOT_RECORDED)
def test_a_forward_that_a_record_cannot_stand_for_runs_every_time(function):
    assert runs_on_changing_input(function) == 5


def test_a_write_while_one_shape_runs_ends_the_records_of_the_others():
    assert runs_on_changing_input(buffer_changed_for_one_shape) == 4


def test_large_constants_are_not_kept(monkeypatch):
    monkeypatch.setattr(replay, "_MOST_CONSTANT_BYTES", 3 * 16 * 4 - 1)
    assert runs_on_changing_input(lambda net, x: x + torch.ones(x.shape)) == 5
    assert runs_on_changing_input(lambda net, x: x + torch.ones(48)[:16]) == 5
    assert runs_on_changing_input(lambda net, x: x + torch.ones(16).expand(x.shape)) == 2
    assert runs_on_changing_input(lambda net, x: x + net.linear.weight[0]) == 2


def test_activations_are_freed_as_the_record_runs():
    made, alive = [], []

    def doubled(x):
        if torch.overrides.has_torch_function_unary(x):
            return torch.overrides.handle_torch_function(doubled, (x,), x)
        alive.append(sum(y() is not None for y in made))
        made.append(weakref.ref(y := x * 2))
        return y

    replaying = Replaying(prepared(lambda net, x: doubled(doubled(doubled(doubled(x))))))
    for _ in range(2):
        replaying(torch.ones(16))
    assert alive[4:] == [0, 1, 1, 1]


@pytest.mark.parametrize("name", ["test_vit", "test_vit3", "test_convnext"])
def test_threads_share_a_transformers_record(tmp_path, monkeypatch, name):
    network = timm.create_model(name, pretrained_cfg_overlay={"crop_pct": 1.0})
    timm.models.save_for_hf(network, tmp_path, safe_serialization=True)
    model = load_model(f"timm:{tmp_path}", fields="features,patches")
    frames, spec = random_images(8, *model.input.shape), model.input
    x = (torch.tensor(frames) / 255 - torch.tensor(spec.mean)) / torch.tensor(spec.std)
    expected = model(x.permute(0, 3, 1, 2))
    first = model.encode(frames[0])
    monkeypatch.setattr(type(model.network), "forward_features", None)
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(model.encode, frames))
    torch.testing.assert_close(found[0], first, rtol=0, atol=0)
    for field, values in expected.items():
        assert relative_error(torch.stack([latents[field] for latents in found]), values) < 1e-5


def test_a_traced_network_with_layer_norms_still_takes_bytes():
    layers = nn.Conv2d(3, 16, 3), nn.LayerNorm(6), nn.GELU()
    model, frames = wrap_module(nn.Sequential(*layers), 8), random_images(2, 8, 8, 3)
    expected = model(torch.tensor(frames).permute(0, 3, 1, 2) / 255)["features"]
    assert relative_error(model.encode(frames)["features"], expected) < 1e-5
