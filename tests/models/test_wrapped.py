"""Users' own modules."""

import copy
import time
from typing import NamedTuple

import cloudpickle
import numpy as np
import pytest
import torch
from helpers import EXAMPLES, random_images, relative_error
from torch import nn

from pylatent import PylatentError, extract, open_dataset
from pylatent.models import wrap_module
from pylatent.models.inference.prepare import prepare_for_cpu
from pylatent.models.summary import describe

FRAMES = random_images(3, 8, 8, 3)
MEANS = FRAMES.mean((1, 2)) / 255


class Pair(NamedTuple):
    mu: torch.Tensor
    sigma: torch.Tensor


class Means(nn.Module):
    def __init__(self, pack=lambda x: x, factor=1):
        super().__init__()
        self.pack, self.factor = pack, factor

    def forward(self, x):
        return self.pack(x.view(len(x), 3, -1).mean(2) * self.factor)


@pytest.mark.parametrize(
    ("pack", "fields", "expected"),
    [
        (lambda x: x, None, {"features": 1}),
        (lambda x: (x, -x), None, {"output0": 1, "output1": -1}),
        (lambda x: [x, -x], ["mu", "logvar"], {"mu": 1, "logvar": -1}),
        (lambda x: (torch.rand_like(x), -x), [None, "mu"], {"mu": -1}),
        (lambda x: Pair(x, -x), None, {"mu": 1, "sigma": -1}),
        (lambda x: {"a": x, "b": -x}, None, {"a": 1, "b": -1}),
        (lambda x: {"loss": x.sum(), "z": -x}, ["z"], {"z": -1}),
    ],
)
def test_outputs_are_named(pack, fields, expected):
    model = cloudpickle.loads(cloudpickle.dumps(wrap_module(Means(pack), 8, fields=fields)))
    for latents in model.encode(FRAMES), prepare_for_cpu(model).run(FRAMES, 255):
        assert list(latents) == list(expected)
        for name, sign in expected.items():
            assert relative_error(latents[name], sign * MEANS) < 1e-6


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Means(lambda x: x.sum(0)), "not a tensor with a row for each image"),
        (Means(lambda x: (x, None)), "output1 is not a tensor"),
        (Means(torch.rand_like), "features is random"),
        (nn.BatchNorm2d(3, track_running_stats=False), "depends on the rest of the batch"),
        (nn.Conv2d(1, 1, 1), "1 channels"),
        (nn.LazyConv2d(1, 1), "lazy layers"),
    ],
)
def test_a_module_that_does_not_encode_such_images_is_refused(module, message):
    with pytest.raises(PylatentError, match=message):
        wrap_module(module, 8)


def test_a_squeeze_does_not_lose_a_single_images_row():
    model = wrap_module(Means(torch.squeeze), 8)
    for latents in model.encode(FRAMES[:1]), prepare_for_cpu(model).run(FRAMES[:1], 255):
        assert relative_error(latents["features"], MEANS[:1]) < 1e-6


def test_encode_follows_state_outside_the_module():
    state = {"factor": 1}
    model = wrap_module(Means(lambda x: x * state["factor"]), 8)
    model.encode(FRAMES)
    state["factor"] = 3
    assert relative_error(model.encode(FRAMES)["features"], 3 * MEANS) < 1e-6


@pytest.mark.parametrize(
    "prepare", [lambda m: m, lambda m: nn.utils.weight_norm(m[0]) and m, torch.jit.script]
)
def test_a_module_in_training_is_extracted_in_eval_mode_and_left_alone(tmp_path, prepare):
    module = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten())
    reference, module = copy.deepcopy(module).eval(), prepare(module)
    model = wrap_module(module, 64, mean=[0.1, 0.2, 0.3], std=0.5)
    store = extract(EXAMPLES / "rollouts/0000.npz", model, tmp_path)
    frames = open_dataset(EXAMPLES / "rollouts/0000.npz")[:]
    x = torch.tensor((frames / 255 - [0.1, 0.2, 0.3]) / 0.5).permute(0, 3, 1, 2).float()
    assert relative_error(store["features"][:], reference(x).detach()) < 1e-5
    assert relative_error(model.encode(frames)["features"], reference(x).detach()) < 1e-5
    assert all(layer.training for layer in module.modules())
    assert module.state_dict()["1.num_batches_tracked"] == 0


class Tapped(nn.Module):
    """Takes an inner layer's output by a hook, as feature extractors do."""

    def __init__(self, hook):
        super().__init__()
        self.layers, self.kept = nn.Sequential(nn.PReLU(), Means(), nn.Dropout()), {}
        hooks = {
            "method": self.keep,
            "closure": lambda *call: self.keep(*call),
            "default": lambda *call, owner=self: owner.keep(*call),
        }
        self.layers[1].register_forward_hook(hooks[hook])

    def keep(self, layer, inputs, output):
        self.kept["means"] = output

    def forward(self, x):
        self.layers(x)
        time.sleep(0.005)  # lets another thread in
        return self.kept["means"]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("hook", ["method", "closure"])
def test_what_a_hook_keeps_reaches_its_own_rows(tmp_path, set_threads, hook, training):
    set_threads(2)
    module, frames = Tapped(hook).train(training), random_images(32, 8, 8, 3)
    module(torch.rand(5, 3, 8, 8))
    model = wrap_module(module, 8)
    for _ in range(2):  # and it is no part of the recipe
        store = extract(frames, model, tmp_path, batch_size=4, devices="cpu")
        assert relative_error(store["features"][:], frames.mean((1, 2)) / 255) < 1e-6
        module(torch.rand(5, 3, 8, 8))
    assert torch.get_num_threads() == 2


def test_a_hook_that_no_copy_can_take_along_is_refused(tmp_path):
    with pytest.raises(PylatentError, match="a copy of the module gives other outputs"):
        extract(FRAMES[:2], wrap_module(Tapped("default").eval(), 8), tmp_path)


def test_a_layers_extra_state_is_part_of_its_weights():
    class Versioned(nn.Flatten):
        def get_extra_state(self):
            return {"version": version}

    model, version = wrap_module(Versioned(), 8), 1
    first, version = model.weights_hash(), 2
    assert model.weights_hash() != first


def test_a_store_tells_apart_modules_with_the_same_weights(tmp_path):
    modules = [
        *(Means(), Means(factor=2), Means(factor=torch.ones(3)), Means(factor=torch.zeros(3))),
        *(Means(lambda x: x + 1), Means(lambda x: x + 2), Means(torch.tanh), Means(torch.relu)),
        *(nn.MaxPool2d(2), nn.AvgPool2d(2), nn.AvgPool2d(4)),
    ]
    for number, module in enumerate(modules):
        out = tmp_path / str(number)
        for same in module, cloudpickle.loads(cloudpickle.dumps(module)):
            extract(FRAMES, wrap_module(same, 8), out)
        # relu changes no pixel, and neither does a factor of one.
        others = [m for n, m in enumerate(modules) if n != number and not {n, number} < {0, 2, 7}]
        for other in others:
            with pytest.raises(PylatentError, match="was made with"):
                extract(FRAMES, wrap_module(other, 8), out)


def test_the_summary_counts_parameters():
    lines = describe(wrap_module(nn.Conv2d(3, 5, 2), (8, 6), mean=np.float32(0.5)))
    assert {"Parameters: 65", "Input: 8x6x3 rgb", "Latents: features (5, 7, 5)"} < set(lines)
